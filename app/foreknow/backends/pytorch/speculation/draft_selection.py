"""Resolves the `draft_model` setting to a checkpoint."""

import logging

from foreknow.config import DType
from foreknow.errors import InvalidRequestError, ModelError
from foreknow.loading import open_checkpoint
from foreknow.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# By Hub ID. A draft model pays off if it has about a tenth of the parameters or fewer.
_DEFAULT_DRAFT_MODELS = {"HuggingFaceTB/SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def open_draft_checkpoint(draft_model: str, target: Checkpoint, dtype: DType) -> Checkpoint | None:
    """Open the draft model for `target`, which runs in `dtype`. `draft_model` is a model, "auto" or "none".

    A model in a local directory has no default, so that it needs no network access.

    Raises:
        InvalidRequestError: The named model can't draft for `target`.
        ModelError: The named model can't be opened.
    """
    if draft_model == "none":
        return None
    if draft_model == "auto":
        default_model = _DEFAULT_DRAFT_MODELS.get(target.name) if dtype == "int8" else None
        try:
            return open_checkpoint(default_model) if default_model else None
        except ModelError as error:
            logger.warning("Replies are slower without the draft model; --draft-model none skips it. %s", error)
            return None
    if dtype != "int8":
        raise InvalidRequestError(f"--draft-model requires dtype int8, and the model runs in {dtype}", "draft_model")
    checkpoint = open_checkpoint(draft_model)
    if checkpoint.fingerprint.tokenizer != target.fingerprint.tokenizer:
        raise InvalidRequestError(
            f"The draft model {draft_model} has another tokenizer than {target.name}", "draft_model"
        )
    return checkpoint
