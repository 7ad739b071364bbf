"""The prompt tokens that admitted requests have yet to prefill."""

import threading
from bisect import bisect_left

# Upper bounds in tokens. The scheduler serves these classes in turn, and the last class is unbounded.
_CLASS_LIMITS = 256, 1024
LENGTH_CLASSES = range(len(_CLASS_LIMITS) + 1)


def get_length_class(token_count: int) -> int:
    """Return the index of the length class of a prompt with `token_count` tokens to prefill."""
    return bisect_left(_CLASS_LIMITS, token_count)


class Backlog:
    """Counts the remaining prefill tokens of each request, by length class. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: dict[str, tuple[int, int]] = {}  # request ID -> length class and remaining tokens
        self._class_totals = [0 for _ in LENGTH_CLASSES]

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def add_request(self, request_id: str, token_count: int) -> None:
        """Count a prompt of `token_count` tokens, unless `request_id` is counted already."""
        length_class = get_length_class(token_count)
        with self._lock:
            if request_id not in self._requests:
                self._requests[request_id] = length_class, token_count
                self._class_totals[length_class] += token_count

    def update_request(self, request_id: str, remaining_tokens: int) -> None:
        """Lower the count of a request, and remove it at 0. An unknown `request_id` is ignored."""
        with self._lock:
            if request_id in self._requests:
                length_class, counted_tokens = self._requests.pop(request_id)
                self._class_totals[length_class] += remaining_tokens - counted_tokens
                if remaining_tokens:
                    self._requests[request_id] = length_class, remaining_tokens

    def remove_request(self, request_id: str) -> None:
        """Stop counting a request. An unknown `request_id` is ignored."""
        self.update_request(request_id, 0)

    def count_tokens_ahead(self, token_count: int) -> int:
        """Return the number of tokens that are prefilled before a new prompt of `token_count` tokens starts.

        Classes take turns, so another class delays it by no more than its own does. About one step's worth counts as
        none, so that no error in the estimated throughput can make a nearly idle engine refuse a request.
        """
        class_total = self._class_totals[get_length_class(token_count)]
        if class_total <= _CLASS_LIMITS[0]:
            return 0
        return sum(min(total, class_total) for total in self._class_totals)
