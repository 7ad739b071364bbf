"""The named datasets whose rows are converted from pinned public files."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from typing import NamedTuple

from foreknow_training.datasets.public import claim_tables, converters, files
from foreknow_training.datasets.public.converters import Row
from foreknow_training.datasets.public.downloads import PinnedFile, fetch_file


class ConvertedDataset(NamedTuple):
    """A dataset whose `convert_texts` takes the text of each of `source_files` as a positional argument."""

    source_files: tuple[PinnedFile, ...]
    convert_texts: Callable[..., Iterable[Row]]

    def load_rows(self) -> Iterable[Row]:
        """Fetch and convert the files. Some of OpenTriviaQA's are not valid UTF-8.

        Raises:
            DataError: A download failed.
        """
        return self.convert_texts(*(fetch_file(file).decode(errors="replace") for file in self.source_files))


def _define_wikidata_dataset(*entity_types: str) -> ConvertedDataset:
    return ConvertedDataset(
        tuple(files.WIKIDATA_BY_TYPE[entity_type] for entity_type in entity_types),
        lambda *texts: chain.from_iterable(map(converters.convert_wikidata, texts, entity_types, strict=True)),
    )


CONVERTED_DATASETS = {
    **{
        f"mintaka-{part}": ConvertedDataset((files.MINTAKA,), partial(converters.convert_mintaka, part=part))
        for part in ("facts", "multihop", "yes-no", "counts")
    },
    "mintaka-languages": ConvertedDataset((files.MINTAKA,), converters.convert_mintaka_translations),
    "arc": ConvertedDataset((files.ARC,), converters.convert_arc),
    "medmcqa": ConvertedDataset((files.MEDMCQA,), converters.convert_medmcqa),
    "svamp": ConvertedDataset((files.SVAMP,), converters.convert_svamp),
    "dolly": ConvertedDataset((files.DOLLY,), converters.convert_dolly),
    "wikidata-media": _define_wikidata_dataset("movie", "song", "player"),
    "wikidata-books-cities": _define_wikidata_dataset("book", "city"),
    "hotpotqa": ConvertedDataset((files.HALUEVAL,), converters.convert_hotpotqa),
    "opentriviaqa": ConvertedDataset(
        files.OPENTRIVIAQA, lambda *texts: chain.from_iterable(map(converters.convert_opentriviaqa, texts))
    ),
    "dolly-chat": ConvertedDataset((files.DOLLY,), converters.parse_json_lines),
    "claim_subjects": ConvertedDataset(
        (files.DOLLY, files.HALUEVAL, files.WIKIPEDIA_LEADS, *files.WIKIDATA_BY_TYPE.values()),
        claim_tables.build_subject_rows,
    ),
    "claim_dolly": ConvertedDataset((files.DOLLY,), claim_tables.build_request_rows),
    "claim_passages": ConvertedDataset((), claim_tables.build_passage_rows),
}
