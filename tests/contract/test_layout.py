"""The size limit on packages. `lint-imports` checks their layers."""

from collections import Counter

from tests.support.paths import REPOSITORY

MAX_MODULE_COUNT = 8


def test_no_package_has_more_than_eight_modules():
    module_counts = Counter(
        str(path.parent.relative_to(REPOSITORY))
        for root in ("app", "training", "benchmarks", "tests")
        for path in (REPOSITORY / root).rglob("*.py")
        if path.name != "__init__.py"
    )
    assert module_counts["app/foreknow"] > 0
    assert {package: count for package, count in module_counts.items() if count > MAX_MODULE_COUNT} == {}
