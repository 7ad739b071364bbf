"""The limit on unfinished questions, `Limits.max_queue`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from foreknow.errors import OverloadedError


class QueueLimiter:
    """Counts the questions that are admitted and unfinished, up to `max_queue`. Thread-safe."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._lock = threading.Lock()
        self.question_count = 0

    @contextmanager
    def reserve_questions(self, count: int) -> Iterator[None]:
        """Count `count` more questions for the duration of the block.

        Raises:
            OverloadedError: They don't all fit; none is counted.
        """
        with self._lock:
            if self.question_count + count > self._max_queue:
                raise OverloadedError(f"The queue is full (max_queue is {self._max_queue} questions); retry later")
            self.question_count += count
        try:
            yield
        finally:
            with self._lock:
                self.question_count -= count
