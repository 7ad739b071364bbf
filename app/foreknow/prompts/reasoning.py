"""Detects and closes reasoning blocks, because a probe must read the position at which the answer starts."""

_REASONING_TAGS = {  # opening tag -> closing tag
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
# OpenAI's harmony format, in which the model's next tokens select a channel; `analysis` is for reasoning.
_HARMONY_PROMPT_END, _HARMONY_FINAL_CHANNEL = "<|start|>assistant", "<|channel|>final<|message|>"


def get_answer_prefix(prompt_end: str, default_prompt_end: str) -> str:
    """Return the text to append to a prompt so that its next token starts the answer; empty for most templates.

    `prompt_end` is the prompt's decoded last tokens, and `default_prompt_end` is the same for a trivial question. They
    differ if a keyword in a message, such as SmolLM3's `/think`, switches the template to reasoning.
    """
    if prompt_end.endswith(_HARMONY_PROMPT_END):
        return _HARMONY_FINAL_CHANNEL
    for opening_tag, closing_tag in _REASONING_TAGS.items():
        if prompt_end.rstrip().endswith(opening_tag):
            return f"{closing_tag}\n\n"
        if default_prompt_end.rstrip().endswith(closing_tag) and not prompt_end.rstrip().endswith(closing_tag):
            return f"{opening_tag}\n\n{closing_tag}\n"
    return ""


def starts_with_reasoning(output: str) -> bool:
    """Return whether `output`, decoded with its special tokens, starts with a reasoning block."""
    return output.lstrip().startswith((*_REASONING_TAGS, "<|channel|>analysis", "<|channel>thought"))
