"""Progress reporting on stderr: a progress bar in a terminal, and a periodic status line otherwise."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import NamedTuple, override

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn, Task
from rich.text import Text

_LOG_INTERVAL_SECONDS = 30


class _Step(NamedTuple):
    label: str
    estimate_later_seconds: Callable[[], float | None]


_current_step: ContextVar[_Step | None] = ContextVar("current_step", default=None)


@contextmanager
def report_step(label: str, estimate_later_seconds: Callable[[], float | None]) -> Iterator[None]:
    """Print `label`, and add it and the time left for the whole run to the progress reports in the block.

    Args:
        estimate_later_seconds: Returns the duration of the steps after this one, or None if it is unknown.
    """
    Console(stderr=True).print(Text(label, "bold"))
    with _current_step.set(_Step(label, estimate_later_seconds)):
        yield


def track_progress[Item](items: Iterable[Item], description: str, total: int, completed: int = 0) -> Iterator[Item]:
    """Yield `items` and report progress. `total` includes the `completed` items of an earlier run."""
    console, step = Console(stderr=True), _current_step.get()
    run_column = _RunTimeColumn(step)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), run_column)
    with Progress(*columns, console=console, redirect_stdout=False, speed_estimate_period=120) as progress:
        task_id = progress.add_task(description, total=total, completed=completed)
        (task,) = progress.tasks
        last_log_time = time.monotonic()
        for item in items:
            yield item
            progress.advance(task_id)
            if not console.is_terminal and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                status = f"{description} {task.completed:.0f}/{total}, {_format_seconds(task.time_remaining)} left"
                console.print(Text(f"{step.label}: {status} {run_column(task)}" if step else status), soft_wrap=True)
                last_log_time = time.monotonic()


class _RunTimeColumn(ProgressColumn):
    """The time left for a task and for all steps after `step`. Empty outside a step."""

    def __init__(self, step: _Step | None) -> None:
        super().__init__()
        self._step = step

    @override
    def render(self, task: Task) -> Text:
        if not self._step or task.finished:
            return Text()
        task_seconds, later_seconds = task.time_remaining, self._step.estimate_later_seconds()
        run_seconds = None if task_seconds is None or later_seconds is None else task_seconds + later_seconds
        return Text(f"(whole run: {_format_seconds(run_seconds)})")


def _format_seconds(seconds: float | None) -> str:
    return "-:--:--" if seconds is None else str(timedelta(seconds=round(seconds)))
