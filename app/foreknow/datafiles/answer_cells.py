"""Parsing of a cell in the `answer` or `answers` column into a list of reference answers."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_REPR = re.compile(rf"\[\s*(?:(?:{_STRING_LITERAL})[\s,]*)*\]")
_STRUCTURE_REPR_PREFIX = re.compile(rf"\[?\s*\{{\s*(?:{_STRING_LITERAL})\s*:|array\(\[|\[np\.str_\(")
_ANSWER_KEYS = ("text", "value", "aliases")  # the keys that SQuAD and TriviaQA use
_ANSWER_KEY = re.compile(rf"""["'](?:{"|".join(_ANSWER_KEYS)})["']\s*:""")
# Python's parser raises MemoryError on deep nesting.
_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def parse_answers(cell: Any, is_list_column: bool) -> list[Any]:
    """Return the reference answers in `cell`.

    Args:
        cell: A scalar, a list or an object. A list or an object may be serialized as JSON, or as its Python or NumPy
            `repr`.
        is_list_column: Whether `|` and `;` also separate answers.

    Raises:
        ValueError: If `cell` is a malformed object, or an object without an answer key.
    """
    value = _parse_text(cell.strip(), is_list_column) if isinstance(cell, str) else cell
    return [answer for item in _ensure_list(value) for answer in _unwrap_object(item) if answer is not None]


def _parse_text(text: str, is_list_column: bool) -> Any:
    """Deserialize `text` if it is a list or an object, and otherwise treat it as plain text."""
    if _STRUCTURE_REPR_PREFIX.match(text):
        if text.startswith("{") and not is_list_column and not _ANSWER_KEY.search(text):
            return text  # The answer itself may be JSON.
        with suppress(*_PARSE_ERRORS):
            return json.loads(text)
        try:
            # NumPy prints no comma between the objects of an array.
            return ast.literal_eval(_CallRemover().visit(ast.parse(re.sub(r"\}\s+\{", "}, {", text), mode="eval")))
        except _PARSE_ERRORS as error:
            raise ValueError("starts like an object or an array, but is neither JSON nor a Python literal") from error
    if text.startswith("["):
        with suppress(*_PARSE_ERRORS):
            return json.loads(text)
        if _LIST_REPR.fullmatch(text):
            with suppress(*_PARSE_ERRORS):
                return [ast.literal_eval(item) for item in re.findall(_STRING_LITERAL, text)]
    return re.split("[|;]", text) if is_list_column else text


class _CallRemover(ast.NodeTransformer):
    """An AST transformer that replaces `array([...], dtype=object)` and `np.str_(...)` with their first argument."""

    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if node.args else node


def _unwrap_object(item: Any) -> list[Any]:
    if not isinstance(item, dict):
        return [item]
    if not item.keys() & _ANSWER_KEYS:
        raise ValueError(f"contains an object with none of the keys {', '.join(_ANSWER_KEYS)}")
    return [answer for key in _ANSWER_KEYS for answer in _ensure_list(item.get(key))]


def _ensure_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
