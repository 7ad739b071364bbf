"""The wrappers that applications add around a request: personas, templates, greetings and other turns."""

from functools import cache

from pydantic import BaseModel, TypeAdapter

from foreknow.core.messages import Message
from foreknow.datafiles.questions import Question
from foreknow_training.chat_scope.requests import allows_wrapper, get_previous_turn
from foreknow_training.datasets.generation.famous_facts import DATA_DIRECTORY
from foreknow_training.datasets.keys import compute_digest, is_held_out

_PLACEHOLDER = "{request}"
_BARE_FRACTION = 0.25
_HELD_OUT_WRAPPER_FRACTION = 0.5  # of the test set


class Wrapper(BaseModel, frozen=True):
    """One entry of chat_wrappers.json.

    Attributes:
        held_out: Whether the wrapper is only applied to requests of the test set.
        messages: A chat in which one message contains `_PLACEHOLDER`.
    """

    name: str
    held_out: bool = False
    messages: tuple[Message, ...]

    def wrap_text(self, text: str) -> list[Message]:
        return [Message(message.role, message.content.replace(_PLACEHOLDER, text)) for message in self.messages]


NO_WRAPPER = Wrapper(name="none", messages=(Message("user", _PLACEHOLDER),))


@cache
def load_wrappers() -> tuple[Wrapper, ...]:
    return TypeAdapter(tuple[Wrapper, ...]).validate_json((DATA_DIRECTORY / "chat_wrappers.json").read_bytes())


def select_wrapper(request: Question) -> Wrapper:
    """Select a wrapper by the hash of the request's text, so that it is independent of the label and of other rows."""
    draw, wrapper_hash = (int(compute_digest(request.text, salt), 16) for salt in ("wrapper group", "wrapper"))
    fraction = draw / 16**16
    if fraction < _BARE_FRACTION or not allows_wrapper(request):
        return NO_WRAPPER
    uses_held_out_wrapper = is_held_out(request) and fraction >= 1 - _HELD_OUT_WRAPPER_FRACTION
    wrappers = [wrapper for wrapper in load_wrappers() if wrapper.held_out == uses_held_out_wrapper]
    return wrappers[wrapper_hash % len(wrappers)]


def build_chat(request: Question) -> list[Message]:
    """Build the messages of `request`: its wrapper, with any previous turn after the system messages."""
    messages = select_wrapper(request).wrap_text(request.text)
    if turn := get_previous_turn(request):
        index = next(index for index, message in enumerate(messages) if message.role != "system")
        messages[index:index] = [Message("user", turn.question), Message("assistant", turn.answer)]
    return messages
