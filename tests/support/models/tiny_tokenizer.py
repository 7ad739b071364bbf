"""The tokenizer of the tiny models and of the fake backend."""

from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from foreknow.core.prompt import PromptConfig

SPECIAL_TOKENS = ["<pad>", "<bos>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 400


def make_tokenizer(chat_template):
    """Train a byte-level BPE tokenizer on the default prompt. With `chat_template=None` it is a base model's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    prompt = PromptConfig()
    corpus = [prompt.system, *(text for turn in prompt.examples for text in turn), "system user assistant"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<|im_end|>",
        chat_template=chat_template,
    )


def decode_prompt(token_ids):
    """Decode `token_ids`, including the special tokens."""
    return _get_base_tokenizer().decode(token_ids)


@cache
def _get_base_tokenizer():
    return make_tokenizer(None)
