"""A script that checks whether dotted Python names exist. It runs in a subprocess, since importing can hang or crash.

It reads a JSON list of names from stdin, and writes a JSON object that maps each to true, false or null (unknown).
It imports and reads attributes, and calls nothing.
"""

import json
import sys
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType

# Importing one of these submodules may run a program.
_UNSAFE_SUBMODULES = ("_", "test", "conftest", "setup", "example", "bench")


def resolve_name(name: str) -> bool | None:
    """Return whether `name` exists, or None if that can't be determined, as for a package that isn't installed."""
    root, *attributes = name.split(".")
    try:
        value: object = import_module(root)
        for attribute in attributes:
            if hasattr(value, attribute):
                value = getattr(value, attribute)
            elif not isinstance(value, ModuleType):
                return False
            elif attribute.startswith(_UNSAFE_SUBMODULES):
                return None
            elif not (value := _import_submodule(f"{value.__name__}.{attribute}")):
                return False
    except Exception, SystemExit:  # A package's import code can raise anything.
        return None
    return True


def _import_submodule(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # The submodule exists, but lacks a dependency.
            raise
        return None


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        results = {name: resolve_name(name) for name in json.load(sys.stdin)}
    print(f"\n{json.dumps(results)}")
