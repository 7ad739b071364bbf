"""Checks the Python identifiers of replies against the installed packages. Generated code is never executed."""

import json
import logging
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from foreknow_training.claims.replies import LocatedSpan, Reply
from foreknow_training.datasets.keys import compute_digest
from foreknow_training.extraction.jsonl_cache import CacheEntry, JsonlCache

logger = logging.getLogger(__name__)

# A prompt with this `set` has an import name as its `subject`.
LIBRARY_ENTITY_TYPE = "python library"

_RESOLVER_PATH = Path(__file__).with_name("name_resolver.py")
_TIMEOUT_SECONDS = 120
# Importing these opens a browser or a window, or prints.
_UNSAFE_STANDARD_MODULES = {"antigravity", "idlelib", "this", "tkinter", "turtle", "turtledemo"}
_SAFE_STANDARD_MODULES = {name for name in sys.stdlib_module_names - _UNSAFE_STANDARD_MODULES if name[0] != "_"}
_FILE_AND_DOMAIN_SUFFIXES = {"py", "txt", "js", "exe", "com", "org", "net", "dev", "md", "ini", "cfg", "log"}
_IMPORT = re.compile(r"^[ \t>]*(?:from +([\w.]+) +)?import +([\w., ]+)", re.MULTILINE)
_IMPORT_PREFIX = re.compile(r"(?:^|\n)[ \t>]*(?:from +([\w.]+) +import|from|import) +\Z")


class ResolvedName(CacheEntry):
    """One line of the cache, whose `question` is the name."""

    exists: bool | None


def _get_library_name(reply: Reply) -> str | None:
    """Return the top-level import name of the prompt's subject, if that is a Python library."""
    if reply.prompt.entity_type.replace("_", " ").casefold() != LIBRARY_ENTITY_TYPE:
        return None
    return reply.prompt.subject.replace("-", "_").partition(".")[0]


def qualify_identifier(reply: Reply, located_span: LocatedSpan) -> str | None:
    """Return the absolute name of an identifier in the subject library or the standard library, or else None."""
    library_name = _get_library_name(reply)
    name = located_span.span.text
    root, dot, attributes = name.partition(".")
    if import_match := _IMPORT_PREFIX.search(located_span.text_before):
        name = f"{import_match[1]}.{name}" if import_match[1] else name
    elif located_span.text_before.endswith(".") or re.search(rf"\b{re.escape(root)} *=(?!=)", reply.text):
        return None  # an attribute of an expression or of a variable
    elif dot and name.rpartition(".")[2] in _FILE_AND_DOMAIN_SUFFIXES and not located_span.text_after.startswith("("):
        return None
    elif imported_name := _find_imports(reply.text).get(root):
        name = imported_name + dot + attributes
    elif root != library_name:
        return None
    root = name.partition(".")[0]
    is_allowed = root in _SAFE_STANDARD_MODULES or (root == library_name and root not in _UNSAFE_STANDARD_MODULES)
    return name if is_allowed and all(map(str.isidentifier, name.split("."))) else None


def resolve_names(names: Iterable[str], cache_directory: Path) -> dict[str, bool | None]:
    """Return whether each of `names` exists, or None if that is unknown. Each package is imported in a subprocess."""
    if not (names := set(names)):
        return {}
    versions = sorted(f"{distribution.name} {distribution.version}" for distribution in distributions())
    cache = JsonlCache(cache_directory / "identifiers.jsonl", ResolvedName, compute_digest(sys.version, versions))
    names_by_package = defaultdict(list)
    for name in sorted(names - cache.entries.keys()):
        root = name.partition(".")[0]
        names_by_package["the standard library" if root in _SAFE_STANDARD_MODULES else root].append(name)
    for package, package_names in names_by_package.items():
        for name, exists in _run_resolver(package, package_names).items():
            cache.add_entry(ResolvedName(question=name, setup=cache.setup_hash, exists=exists))
    return {name: cache.entries[name].exists if name in cache.entries else None for name in names}


def _find_imports(text: str) -> dict[str, str]:
    """Map each name that an import statement in `text` binds to its absolute name."""
    imports = {}
    for module, clauses in _IMPORT.findall(text):
        for clause in clauses.split(","):
            name, _, alias = (part.strip() for part in clause.partition(" as "))
            if not module and not alias:
                name = name.partition(".")[0]
            imports[alias or name] = f"{module}.{name}" if module else name
    return imports


def _run_resolver(package: str, names: list[str]) -> dict[str, bool | None]:
    try:
        with TemporaryDirectory() as working_directory:
            process = subprocess.run(
                [sys.executable, "-P", _RESOLVER_PATH],  # -P keeps the script's directory out of `sys.path`.
                input=json.dumps(names).encode(),
                capture_output=True,
                cwd=working_directory,
                timeout=_TIMEOUT_SECONDS,
                check=True,
            )
        return dict(json.loads(process.stdout.splitlines()[-1]))
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        logger.warning("The identifiers of %s stay unlabeled, because importing it failed: %s", package, error)
        return {}
