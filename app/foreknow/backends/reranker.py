"""A `Reranker` that runs a cross-encoder on the CPU."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

from foreknow.errors import ModelError
from foreknow.models.checkpoint import resolve_model_directory
from foreknow.models.device import pack_weights
from foreknow.models.quantization import quantize_model, supports_int8
from foreknow.protocol.schemas import Source
from foreknow.retrieval.base import RankedPassage
from foreknow.text.passages import join_title_and_text

_MAX_PAIR_TOKENS = 320
_MAX_TEXT_CHARACTERS = 4000  # The tokenizer truncates only after it has processed the whole text.
_CALIBRATION_PAIR = (
    "How do I change the port that the server listens on?",
    "Configuration: Network\nThe server listens on port 8080 by default. To use another one, set `listen_port = 9000` "
    "in /etc/server.conf, or pass --port, and restart it. Ports below 1024 require root privileges (since version 2.1, "
    "released in March 2019).",
)


class CrossEncoderReranker:
    """Loads `model`, a Hugging Face Hub ID or a directory, and runs it on one worker thread. Thread-safe.

    It stays on the CPU, because a CUDA call from a second thread would abort the engine's graph capture.

    Raises:
        ModelError: The model can't be loaded, or is not a cross-encoder with one output.
    """

    def __init__(self, model: str) -> None:
        # Each thread that computes gets its own OpenMP thread pool, so the model is also loaded on the worker.
        self._executor = ThreadPoolExecutor(1, "foreknow-reranker")
        try:
            self._executor.submit(self._load_model, model).result()
        except Exception as error:
            self._executor.shutdown()
            raise ModelError(
                f"Can't load the reranker {model}: {str(error).rstrip('.')}. Set --reranker to a cross-encoder's "
                "Hugging Face ID or directory, or to `none`",
                "reranker",
            ) from error

    async def rank_passages(self, query: str, passages: Sequence[Source]) -> list[RankedPassage]:
        """Score one passage per forward pass.

        A passage has enough tokens to saturate the CPU, so a batch would only add padding. A score is also independent
        of the other passages, concurrent requests alternate, and cancellation takes effect after one passage.
        """
        loop = asyncio.get_running_loop()
        ranked_passages = [
            RankedPassage(passage, await loop.run_in_executor(self._executor, self._compute_relevance, query, passage))
            for passage in passages
        ]
        return sorted(ranked_passages, key=attrgetter("relevance"), reverse=True)

    def _load_model(self, model: str) -> None:
        directory = resolve_model_directory(model)
        # With `split_special_tokens`, a "[SEP]" in a query or a passage is tokenized as text.
        self._tokenizer = AutoTokenizer.from_pretrained(directory, split_special_tokens=True, trust_remote_code=False)
        self._model, loading_info = AutoModelForSequenceClassification.from_pretrained(
            directory, dtype=torch.float32, trust_remote_code=False, use_kernels=False, output_loading_info=True
        )
        if missing_names := loading_info["missing_keys"]:  # transformers would initialize them randomly
            raise ValueError(f"the checkpoint is missing tensors, such as {min(missing_names)}")
        if self._model.config.num_labels != 1:
            raise ValueError(f"it has {self._model.config.num_labels} outputs, and a reranker has one")
        self._model.eval().requires_grad_(False)
        if supports_int8(self._model.device):
            quantize_model(self._model, self._encode_pair(*_CALIBRATION_PAIR).input_ids[0].tolist())
        pack_weights(self._model)
        query, text = _CALIBRATION_PAIR
        self._compute_relevance(query, Source(text=text))  # compiles the kernels before the first request

    def _encode_pair(self, query: str, text: str) -> BatchEncoding:
        encoding: BatchEncoding = self._tokenizer(
            [query[:_MAX_TEXT_CHARACTERS]],
            [text[:_MAX_TEXT_CHARACTERS]],
            truncation="longest_first",
            max_length=min(_MAX_PAIR_TOKENS, self._tokenizer.model_max_length),
            return_attention_mask=False,
            return_tensors="pt",
        )
        return encoding

    @torch.inference_mode()
    def _compute_relevance(self, query: str, passage: Source) -> float:
        logits = self._model(**self._encode_pair(query, join_title_and_text(passage))).logits
        return float(logits.double().sigmoid())
