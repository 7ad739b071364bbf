"""Open-ended chat prompts that people wrote."""

import gzip
from pathlib import Path

from foreknow_training.datasets.public.converters import parse_json_lines

_MAX_PROMPT_CHARACTERS = 300
_WRITING_VERBS = ("write", "compose", "draft", "create", "tell me a story", "please write")


def load_dolly_prompts(data_directory: Path) -> dict[str, list[str]]:
    """Return Dolly's `general` questions and `writing` tasks, from the rows that no bundled probe is trained on."""
    text = gzip.decompress((data_directory / "sources/databricks-dolly-15k.jsonl.gz").read_bytes()).decode()
    rows = [
        row
        for row in list(parse_json_lines(text))[::5]
        if not row["context"] and len(row["instruction"]) < _MAX_PROMPT_CHARACTERS
    ]
    return {
        "general": [row["instruction"] for row in rows if row["category"] == "general_qa"],
        "writing": [
            row["instruction"]
            for row in rows
            if row["category"] == "creative_writing" and row["instruction"].lower().startswith(_WRITING_VERBS)
        ],
    }
