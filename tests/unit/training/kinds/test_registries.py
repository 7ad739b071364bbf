"""Tests that every probe kind is registered, and that only the two `kinds` packages branch on a kind's name."""

import ast
import re
from typing import get_args

import pytest

from foreknow.config import ProbeKind
from foreknow.probe.kinds import SERVING_KINDS
from foreknow_training.kinds import TRAINING_KINDS
from tests.support.paths import REPOSITORY

KIND_NAMES = get_args(ProbeKind)
SOURCE_DIRECTORIES = (REPOSITORY / "app" / "foreknow", REPOSITORY / "training" / "foreknow_training")
QUOTED_KIND_NAME = re.compile(rf"""["']({"|".join(KIND_NAMES)})["']""")
# "knows" is also a verdict and a grade's label.
HOMONYM_OPERAND = re.compile(r"(verdict|label)$")


def has_kind_literal(node):
    """Return whether `node` is a kind's name, or a tuple, list or set that contains one."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(has_kind_literal, node.elts))
    return isinstance(node, ast.Constant) and node.value in KIND_NAMES


def is_kind_comparison(node):
    """Return whether `node` is a comparison or a `case` pattern with a kind literal."""
    if isinstance(node, ast.Compare):
        has_literal = any(map(has_kind_literal, [node.left, *node.comparators]))
        return has_literal and not HOMONYM_OPERAND.search(ast.unparse(node.left))
    return isinstance(node, ast.MatchValue) and has_kind_literal(node.value)


def find_kind_comparisons(source):
    """Return the line numbers of the kind comparisons in `source`."""
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_kind_comparison(node)]


@pytest.mark.parametrize("registry", [SERVING_KINDS, TRAINING_KINDS], ids=["serving", "training"])
def test_registry_covers_every_kind_with_its_own_module(registry):
    assert {name: type(kind).__module__.rpartition(".")[2] for name, kind in registry.items()} == {
        name: name.removeprefix("chat-") for name in KIND_NAMES
    }


@pytest.mark.parametrize("kind", TRAINING_KINDS.values(), ids=TRAINING_KINDS)
def test_training_kind_sets_every_attribute_without_a_default(kind):
    declared_names = [name for cls in type(kind).__mro__[:-1] for name in cls.__annotations__]
    assert [name for name in declared_names if not hasattr(kind, name)] == []


@pytest.mark.parametrize(
    ("source", "expected_line_numbers"),
    [
        ('kind == "truth"', [1]),
        ('"grounded" != probe.header.kind', [1]),
        ('kind not in ("fact", other)', [1]),
        ('(name, kind) == ("p_true", "truth")', [1]),
        ('match kind:\n    case "scope" | "other": pass', [2]),
        ('registry.select_probe(name, "truth")', []),
        ('result.verdict == "knows"', []),
    ],
)
def test_find_kind_comparisons_detects_only_branches_on_a_kind(source, expected_line_numbers):
    assert find_kind_comparisons(source) == expected_line_numbers


def test_source_compares_no_kind_literal_outside_the_kinds_packages():
    locations = []
    for path in (path for directory in SOURCE_DIRECTORIES for path in directory.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        if path.parent.name != "kinds" and QUOTED_KIND_NAME.search(source):
            locations += [f"{path.relative_to(REPOSITORY)}:{number}" for number in find_kind_comparisons(source)]
    assert locations == []


def test_report_templates_contain_no_kind_literal():
    templates = list((REPOSITORY / "training" / "foreknow_training" / "templates").glob("*.html"))
    assert templates
    assert [path.name for path in templates if QUOTED_KIND_NAME.search(path.read_text(encoding="utf-8"))] == []
