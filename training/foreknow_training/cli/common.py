"""Options and checks that several training commands share.

The CLI loads this package to print any command's help, so its modules import heavy dependencies inside functions only.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from foreknow.errors import ForeknowError

# The top-level module of each distribution that the `train` extra installs.
TRAIN_EXTRA_MODULES = {
    "countryinfo": "countryinfo",
    "joblib": "joblib",
    "openpyxl": "openpyxl",
    "polars": "polars",
    "python-dateutil": "dateutil",
    "scikit-learn": "sklearn",
    "scipy": "scipy",
    "tenacity": "tenacity",
    "threadpoolctl": "threadpoolctl",
    "xlfmt": "xlfmt",
}

OutputDirectoryOption = Annotated[Path, Option(help="Directory for the results and the cache. Reuse it to resume.")]
JudgeOption = Annotated[
    str | None, Option(help="OpenAI-compatible URL of an LLM judge. API key: FOREKNOW_JUDGE_API_KEY.")
]
JudgeModelOption = Annotated[str | None, Option(help="The judge's model name. Default: the only model at --judge.")]
SampleOption = Annotated[
    int, Option(min=0, help="Number of test rows for the prompted baselines and the layer map; 0 skips both.")
]
GapDaysOption = Annotated[int, Option(min=0, help="Exclude facts dated within this many days of --cutoff.")]


def require_train_extra() -> None:
    """Raise `ForeknowError` unless the dependencies of the `train` extra are installed."""
    if not all(map(find_spec, TRAIN_EXTRA_MODULES.values())):
        raise ForeknowError("This command requires foreknow's `train` extra. In a checkout: pip install '.[train]'")
