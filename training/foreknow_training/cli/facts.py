"""The commands that generate training data from a fact table: questions and statements."""

from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from foreknow.errors import DataError
from foreknow_training.cli.common import require_train_extra

_PREVIEW_ROW_COUNT = 3

FactsArgument = Annotated[
    Path, Argument(help="A table with the columns subject, relation, answer and, optionally, date.")
]
OutputFileOption = Annotated[Path, Option(help="The JSON Lines file to write.")]
TemplateFileOption = Annotated[
    Path | None, Option(help="A table of templates, in the columns relation and wording. Default: from the relation.")
]
TemplateOption = Annotated[list[str] | None, Option(help="A template, [RELATION=]TEXT, with {subject}; repeatable.")]
PerFactOption = Annotated[int | None, Option(min=1, help="Maximum number of templates for each fact. Default: all.")]
InventedOption = Annotated[bool, Option(help="Add matching rows about invented subjects.")]


def questions(
    facts: FactsArgument,
    out: OutputFileOption,
    wordings: TemplateFileOption = None,
    wording: TemplateOption = None,
    per_fact: PerFactOption = None,
    invented: InventedOption = True,
) -> None:
    """Generate questions from a fact table, with matching ones about invented subjects."""
    _generate_dataset("question", facts, out, wordings, wording or [], per_fact, invented)


def statements(
    facts: FactsArgument,
    out: OutputFileOption,
    wordings: TemplateFileOption = None,
    wording: TemplateOption = None,
    per_fact: PerFactOption = None,
    invented: InventedOption = True,
) -> None:
    """Generate minimal pairs of statements from a fact table. Templates must also contain {answer}."""
    _generate_dataset("statement", facts, out, wordings, wording or [], per_fact, invented)


def _generate_dataset(
    row_type: Literal["question", "statement"],
    facts_path: Path,
    output_path: Path,
    templates_path: Path | None,
    inline_templates: list[str],
    templates_per_fact: int | None,
    include_synthetic: bool,
) -> None:
    """Write rows of `row_type` to `output_path`, then print their counts and the first few."""
    require_train_extra()
    from foreknow_training.datasets.generation.builders import (
        generate_questions,
        generate_statements,
        write_example_rows,
    )
    from foreknow_training.datasets.generation.facts import (
        FactTemplateSet,
        parse_template_option,
        read_facts,
        read_template_records,
    )

    if output_path.suffix.lower() != ".jsonl":
        raise DataError(f"--out: {row_type}s are written as JSON Lines; pass a file name that ends in .jsonl")
    if any(path and path.resolve() == output_path.resolve() for path in (facts_path, templates_path)):
        raise DataError(f"--out: {output_path} is one of the input files")

    facts = read_facts(facts_path)
    file_records = read_template_records(templates_path) if templates_path else ()
    templates = FactTemplateSet([*file_records, *map(parse_template_option, inline_templates)])
    templates.validate_templates(facts, for_statements=row_type == "statement")

    generate_rows = generate_questions if row_type == "question" else generate_statements
    rows = generate_rows(facts, templates, templates_per_fact, include_synthetic)
    preview_rows = list(islice(rows, _PREVIEW_ROW_COUNT))
    counts_by_invented = write_example_rows(chain(preview_rows, rows), output_path)
    print(
        f"Wrote {counts_by_invented[False]} {row_type}s about real subjects and {counts_by_invented[True]} about "
        f"invented ones to {output_path}, such as:"
    )
    for row in preview_rows:
        print(" ", row[row_type])
