"""The steps of a training run, and an estimate of the time that those ahead will take."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import mean
from typing import Literal

from foreknow.progress import report_step
from foreknow_training.extraction.engines import LazyEngine
from foreknow_training.extraction.token_costs import EARLY_EXIT_TOKEN_COST
from foreknow_training.workflows.common import LAYER_MAP_TRAIN_ROWS_PER_TEST_ROW
from foreknow_training.workflows.stages.kind_run import KindRun

Stage = Literal["labeling", "fitting", "baselines", "int8 check"]

_CHARACTERS_PER_TOKEN = 4
_TEMPLATE_TOKENS = 6  # after the question
_PROMPTED_BASELINE_TOKENS = 120  # for each row, over all of those baselines


class RunSchedule:
    """Estimates each step's tokens from the length of its texts, and their duration from the engine's throughput."""

    def __init__(self, runs: Sequence[KindRun], lazy_engine: LazyEngine) -> None:
        self._runs = list(runs)
        self._lazy_engine = lazy_engine
        self._fitting_seconds: list[float] = []
        self._pending_tokens: dict[tuple[KindRun, Stage], float] = {}
        seen_paragraphs: set[tuple[object, str]] = set()
        for run in runs:
            sample_size, row_count = run.options.sample_size, len(run.questions)
            layer_map_share = min(1, (1 + LAYER_MAP_TRAIN_ROWS_PER_TEST_ROW) * sample_size / row_count)
            prompted_row_count = run.kind.has_per_answer_labels * min(sample_size, row_count)
            self._pending_tokens |= {
                (run, "labeling"): _estimate_labeling_tokens(run, seen_paragraphs),
                (run, "fitting"): 0,
                (run, "baselines"): layer_map_share * _estimate_labeling_tokens(run, set())
                + prompted_row_count * _PROMPTED_BASELINE_TOKENS,
                (run, "int8 check"): run.kind.int8_check_token_count,
            }

    @contextmanager
    def track_step(self, run: KindRun, stage: Stage) -> Iterator[None]:
        """Label the progress reports in the block, which runs `stage` of `run`."""
        del self._pending_tokens[run, stage]
        start_time = time.monotonic()
        label = f"{run.kind.name} ({self._runs.index(run) + 1}/{len(self._runs)}), {stage}"
        with report_step(label, self._estimate_pending_seconds):
            yield
        if stage == "fitting":
            self._fitting_seconds.append(time.monotonic() - start_time)

    def cancel_steps(self, run: KindRun, stage: Stage | None = None) -> None:
        """Remove `stage` of `run`, or by default all its stages, from the estimate."""
        self._pending_tokens = {
            step: tokens for step, tokens in self._pending_tokens.items() if step != (run, stage or step[1])
        }

    def _estimate_pending_seconds(self) -> float | None:
        if (seconds_per_token := self._lazy_engine.seconds_per_token) is None:
            return None
        pending_tokens = self._pending_tokens.copy()  # The progress bar's thread calls this.
        fitting_count = sum(stage == "fitting" for _, stage in pending_tokens)
        return sum(pending_tokens.values()) * seconds_per_token + fitting_count * mean(self._fitting_seconds or [0])


def _estimate_labeling_tokens(run: KindRun, seen_paragraphs: set[tuple[object, str]]) -> float:
    """Estimate the tokens of the rows, and add them to `seen_paragraphs`. A shared row or passage counts once."""
    kind, token_count = run.kind, 0.0
    for question in run.questions:
        paragraphs = {(kind.prompt.system, text) for text in question.text.split("\n\n")} - seen_paragraphs
        if paragraphs:
            seen_paragraphs |= paragraphs
            prefill_tokens = sum(len(text) for _, text in paragraphs) / _CHARACTERS_PER_TOKEN + _TEMPLATE_TOKENS
            answer_tokens = kind.estimate_answer_tokens(question)
            token_cost = 1 if answer_tokens or kind.stores_first_token else EARLY_EXIT_TOKEN_COST
            token_count += token_cost * prefill_tokens + answer_tokens
    return token_count
