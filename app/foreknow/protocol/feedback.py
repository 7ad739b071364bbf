"""The request and result schemas of `/feedback` and `send_feedback`."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, Field

from foreknow.protocol.schemas import BaseRequest, NonBlankText

CHAT_COMPLETION_ID_PREFIX = "chatcmpl-"  # followed by the reply's ID

_MAX_ANSWER_COUNT = 20
_MAX_ANSWER_LENGTH = 1000


class FeedbackRequest(BaseRequest):
    """A mark on a logged reply."""

    id: str = Field(
        description="The `id` of the reply, or of its chat completion.",
        examples=["fk_l5ma6k7rphn3el3paeaab6qaabolrn7d"],
    )
    correct: bool = Field(description="Whether the reply is correct.", examples=[True])
    answers: (
        Annotated[
            list[Annotated[NonBlankText, Field(max_length=_MAX_ANSWER_LENGTH)]],
            Field(max_length=_MAX_ANSWER_COUNT, fail_fast=True),
        ]
        | None
    ) = Field(default=None, description="The correct answers to the question.")

    @classmethod
    def from_mark(cls, reply_id: str, correct: bool, answers: Sequence[str] | None) -> Self:
        """Build a request from the arguments of a `send_feedback` method."""
        answers = list(answers) if isinstance(answers, tuple) else answers
        return cls.from_dict({"id": reply_id, "correct": correct, "answers": answers})


class FeedbackResult(BaseModel):
    """The mark as it was stored."""

    id: str = Field(description="The `id` of the reply, as in the decision log.")
    correct: bool
