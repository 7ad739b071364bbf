"""Preliminary grading, which a study uses to select its training rows."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from foreknow.core.prompt import PromptConfig
from foreknow.loading import open_checkpoint
from foreknow_training.extraction.extractor import ActivationExtractor
from foreknow_training.grading.grader import Grader
from foreknow_training.model_selection.probe_dataset import ProbeDataset
from foreknow_training.workflows.common import build_graded_dataset, lock_output_directory
from foreknow_training.workflows.data_sources import load_dataset
from foreknow_training.workflows.train import TrainingOptions


@contextmanager
def open_graded_dataset(options: TrainingOptions) -> Iterator[tuple[ProbeDataset, ActivationExtractor]]:
    """Grade `options.data` with the default prompt. Yield the dataset, and the extractor for further questions."""
    input_data = load_dataset(options.data)
    checkpoint = open_checkpoint(options.model, options.trust_remote_code)
    with (
        lock_output_directory(options.out),
        closing(
            ActivationExtractor(checkpoint, PromptConfig(), options.out, options.device, options.dtype)
        ) as extractor,
    ):
        grader = Grader(options.create_judge())
        yield build_graded_dataset(extractor, input_data.questions, input_data, grader, options.out), extractor
