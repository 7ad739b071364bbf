"""Runs the training questions on the serving engine, and caches their activations and the model's answers on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, TypeAdapter

from foreknow.config import DEFAULT_MAX_TOKENS, DType, Limits
from foreknow.core.backend import ModelInfo
from foreknow.core.features import LOGIT_FEATURE_NAMES, ActivationSite, FeatureSpec
from foreknow.core.outputs import CompletionOutput, EngineOutput
from foreknow.core.prompt import PromptConfig
from foreknow.core.request import EngineRequest, SamplingParams
from foreknow.datafiles.atomic_write import write_atomically
from foreknow.datafiles.questions import Question
from foreknow.errors import DataError, ModelError, PromptTooLongError
from foreknow.models.checkpoint import Checkpoint
from foreknow.progress import track_progress
from foreknow.prompts.builder import PromptBuilder
from foreknow.prompts.reasoning import starts_with_reasoning
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.activation_store import ActivationStore, FeatureSizes, merge_feature_specs
from foreknow_training.extraction.engines import BatchEngine, LazyEngine
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache

if TYPE_CHECKING:
    from foreknow.distributed.cluster import RayCluster

# Hashed into the `setup` of answers.jsonl: changing a key or a value invalidates every cached answer.
DECODING_CONFIG: dict[str, Any] = {"samples": 5, "temperature": 0.7, "max_tokens": DEFAULT_MAX_TOKENS}
ACTIVATIONS_DIRECTORY_NAME = "activations"


class ModelAnswers(CacheEntry):
    """One line of answers.jsonl. The field names are stored JSON keys.

    Attributes:
        answers: The greedy answer, followed by any sampled ones.
        tokens: The token count of the greedy answer.
        log_probability: The sum over the greedy answer's tokens.
        entropy: The sum over the greedy answer's tokens.
    """

    answers: list[str] = Field(min_length=1)
    tokens: int
    log_probability: float
    entropy: float


@dataclass(frozen=True)
class ExtractionResult:
    """The answers and activations of a list of questions. The three sequences are parallel."""

    questions: Sequence[Question]
    answers: Sequence[ModelAnswers | None]  # None if the label is known without generating an answer
    activations: ActivationStore
    activation_keys: Sequence[str]  # record keys in `activations`
    dtype: str
    # Includes the samples that `answers` omits, by `ModelAnswers.question`.
    cached_answers: Mapping[str, ModelAnswers] = field(default_factory=dict)


def _select_all_features(model_sites: Sequence[ActivationSite]) -> FeatureSpec:
    return FeatureSpec(tuple(model_sites), uses_first_token=True)


@dataclass(frozen=True)
class ExtractionPlan:
    """What to compute and store for each row. The functions take `ModelInfo.sites`.

    Attributes:
        select_features: The features that every row needs.
        select_shared_features: Further features that other kinds need. They are stored for the rows that generate an
            answer, whose prompts run through all layers anyway.
        generates_samples: Whether a row has sampled answers after its greedy one.
    """

    select_features: Callable[[Sequence[ActivationSite]], FeatureSpec] = _select_all_features
    select_shared_features: Callable[[Sequence[ActivationSite]], FeatureSpec] | None = None
    generates_samples: bool = True


class ActivationExtractor:
    """Runs the inference for one prompt. The model is loaded on first use, and stays loaded until `close()`.

    Attributes:
        model_and_prompt: The model fingerprint and the prompt configuration, as input for cache hashes.
        cache_key: The hash that the name of every file in `cache_directory` depends on.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompt: PromptConfig,
        output_directory: Path,
        device: str,
        dtype: DType,
        cluster: RayCluster | None = None,
        *,
        plan: ExtractionPlan | None = None,
        lazy_engine: LazyEngine | None = None,
    ) -> None:
        """The default `plan` stores every site. Pass `lazy_engine` to share a model with other extractors."""
        self.checkpoint = checkpoint
        self.prompt_builder = self.create_prompt_builder(prompt)
        self.cache_directory = output_directory / ACTIVATIONS_DIRECTORY_NAME
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        self._plan = plan or ExtractionPlan()
        self._lazy_engine = lazy_engine or LazyEngine(cluster, checkpoint, device, dtype)
        self.model_and_prompt = checkpoint.fingerprint.model_dump(), prompt.model_dump()
        self.cache_key = compute_digest(self.model_and_prompt, checkpoint.architecture_hash)
        self._requested_dtype = dtype
        legacy_model_and_prompt = checkpoint.legacy_fingerprint.model_dump(), prompt.model_dump()
        # An int8 run reuses the unquantized model's answers, but never the reverse.
        quantization_tags: list[list[str]] = [["int8"], []] if dtype == "int8" else [[]]
        setup_hashes = [
            compute_digest(model_and_prompt, DECODING_CONFIG, *tags)
            for model_and_prompt in (self.model_and_prompt, legacy_model_and_prompt)
            for tags in quantization_tags
        ]
        self._answer_cache = JsonlCache(output_directory / "answers.jsonl", ModelAnswers, *setup_hashes)

    @property
    def engine(self) -> BatchEngine:
        return self._lazy_engine.get_engine()

    @cached_property
    def feature_spec(self) -> FeatureSpec:
        """The features that are stored for every row."""
        return self._plan.select_features(self.model_info.sites)

    @property
    def cached_answers(self) -> Mapping[str, ModelAnswers]:
        return self._answer_cache.entries

    @cached_property
    def model_info(self) -> ModelInfo:
        """The engine's `model_info`. With an explicit dtype it is cached, so that a refit need not load the model."""
        if self._requested_dtype == "auto":  # The result depends on the hardware.
            return self.engine.model_info
        path = self.cache_directory / f"{compute_digest(self.cache_key, self._requested_dtype)}.json"
        adapter = TypeAdapter(ModelInfo)
        with suppress(FileNotFoundError, ValueError):
            return adapter.validate_json(path.read_bytes())
        model_info = self.engine.model_info
        with write_atomically(path) as file:
            file.write(adapter.dump_json(model_info))
        return model_info

    def close(self) -> None:
        """Unload the model. The next use of `engine` loads it again."""
        self._lazy_engine.close()

    def create_prompt_builder(self, prompt: PromptConfig) -> PromptBuilder:
        """Create a builder whose prompt length limit leaves room for an answer in the model's context."""
        max_prompt_tokens = min(
            Limits.max_prompt_tokens, self.checkpoint.max_model_length - DECODING_CONFIG["max_tokens"]
        )
        return PromptBuilder(self.checkpoint.tokenizer, prompt, max_prompt_tokens)

    def open_activation_store(self, feature_spec: FeatureSpec) -> ActivationStore:
        """Open or create the store of `feature_spec` for this model, prompt and dtype."""
        model_info = self.model_info
        statistic_count = len(LOGIT_FEATURE_NAMES)
        embedding_size = model_info.first_token_feature_count - statistic_count
        sizes = FeatureSizes(model_info.hidden_size, statistic_count, embedding_size)
        path_prefix = self.cache_directory / compute_digest(self.cache_key, model_info.dtype, sizes)
        return ActivationStore(path_prefix, feature_spec, sizes, model_info.sites)

    def run_requests(
        self, requests: Iterable[EngineRequest], description: str, total: int, completed_count: int = 0
    ) -> Iterator[tuple[int, EngineOutput]]:
        """Yield the index and output of each request as it finishes, with a progress bar titled `description`."""
        if completed_count == total:
            return iter(())
        return track_progress(self.engine.run_requests(requests), description, total, completed_count)

    def extract_questions(self, questions: Sequence[Question]) -> ExtractionResult:
        """Compute the activations and answers that are not cached yet, and return those of all `questions`.

        Augmented questions that exceed the prompt length limit are dropped.

        Raises:
            DataError: An input question exceeds the prompt length limit.
            ModelError: The model starts its answers with a reasoning block.
        """
        # Check the lengths first, so that an overlong row fails immediately rather than hours into the run.
        questions = [question for question in questions if self._check_prompt_length(question)]
        keys = [compute_digest(self.prompt_builder.normalize_question(question.text)) for question in questions]
        question_by_key = dict(zip(keys, questions, strict=True))
        cached_answers = self.cached_answers
        answer_count = 1 + self._plan.generates_samples * DECODING_CONFIG["samples"]
        unanswered_keys = {
            key
            for key, question in zip(keys, questions, strict=True)
            if _needs_answers(question) and len(self._get_answer_texts(key)) < answer_count
        }
        if any(
            starts_with_reasoning(cached_answers[key].answers[0]) for key in question_by_key if key in cached_answers
        ):
            raise self._create_reasoning_error()
        activations = self.open_activation_store(self.feature_spec)
        full_pass_spec = self.feature_spec
        if self._plan.select_shared_features:
            shared_spec = self._plan.select_shared_features(self.model_info.sites)
            full_pass_spec = merge_feature_specs(full_pass_spec, shared_spec)
        # Only requests with the same `FeatureSpec` share a batch, so those of each are consecutive.
        pending_specs = {key: full_pass_spec for key in question_by_key if key in unanswered_keys}
        pending_specs |= {
            key: self.feature_spec for key in question_by_key if key not in unanswered_keys and key not in activations
        }
        pending_keys = list(pending_specs)

        requests = (
            self._build_request(question_by_key[key], feature_spec, key, answer_count if key in unanswered_keys else 0)
            for key, feature_spec in pending_specs.items()
        )
        total_count = len(question_by_key)
        for index, output in self.run_requests(requests, "Labeling", total_count, total_count - len(pending_keys)):
            key = pending_keys[index]
            if output.completions:
                self.cache_answers(key, output.completions)
            if output.features:
                activations.add_record(key, output.features, pending_specs[key])

        # Samples that another run cached are dropped, so that the results don't depend on the cache.
        answers = [
            cached_answers[key].model_copy(update={"answers": self._get_answer_texts(key)[:answer_count]})
            if _needs_answers(question)
            else None
            for key, question in zip(keys, questions, strict=True)
        ]
        return ExtractionResult(questions, answers, activations, keys, self.model_info.dtype, cached_answers)

    def _get_answer_texts(self, key: str) -> list[str]:
        return self.cached_answers[key].answers if key in self.cached_answers else []

    def _build_request(
        self, question: Question, feature_spec: FeatureSpec, key: str, answer_count: int
    ) -> EngineRequest:
        """Build a request that generates those of the first `answer_count` answers that `key` has not cached."""
        text = self.prompt_builder.normalize_question(question.text)
        sampling_params = (
            SamplingParams(),  # greedy
            *create_sampling_params(text, DECODING_CONFIG["samples"], DECODING_CONFIG["temperature"]),
        )
        return EngineRequest(
            self.prompt_builder.encode_question(text),
            feature_spec,
            sampling_params=sampling_params[len(self._get_answer_texts(key)) : answer_count],
            max_tokens=DECODING_CONFIG["max_tokens"],
        )

    def cache_answers(self, key: str, completions: Sequence[CompletionOutput]) -> None:
        """Append `completions` to the answers of `key` in answers.jsonl. The first answer is the greedy one."""
        texts = [completion.text for completion in completions]
        if entry := self.cached_answers.get(key):
            fields = {"setup": self._answer_cache.setup_hash, "answers": entry.answers + texts}
            self._answer_cache.add_entry(entry.model_copy(update=fields))
            return
        greedy = completions[0]
        if self.checkpoint.tokenizer.starts_with_reasoning(greedy.token_ids):
            raise self._create_reasoning_error()
        self._answer_cache.add_entry(
            ModelAnswers(
                question=key,
                setup=self._answer_cache.setup_hash,
                answers=texts,
                tokens=len(greedy.token_ids),
                log_probability=round(greedy.cumulative_logprob, 4),
                entropy=round(greedy.cumulative_entropy, 4),
            )
        )

    def _create_reasoning_error(self) -> ModelError:
        return ModelError(
            f"{self.checkpoint.name} starts its answers with reasoning, which would be graded as the answer. "
            "Use its non-reasoning variant, or a --system prompt that disables reasoning",
            "model",
        )

    def _check_prompt_length(self, question: Question) -> bool:
        """Return whether the prompt is within the length limit. For an input question that is not, raise DataError."""
        try:
            return bool(self.prompt_builder.encode_question(question.text))
        except PromptTooLongError as error:
            if question.style:  # Augmentation generated it, so the user can't correct it.
                return False
            raise DataError(f"{question.location}: {error}") from error


def create_sampling_params(text: str, count: int, temperature: float) -> tuple[SamplingParams, ...]:
    """Create the parameters of `count` samples.

    The seeds derive from the question's `text`, so a resumed run samples the same answers as an uninterrupted one.
    """
    return tuple(SamplingParams(temperature, int(compute_digest(text, index), 16)) for index in range(count))


def _needs_answers(question: Question) -> bool:
    """Return whether the question's label depends on grading the model's answers."""
    return not question.is_unanswerable and question.correct is None
