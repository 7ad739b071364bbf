"""Conversion of reStructuredText to blocks, including Sphinx's directives and roles, which docutils lacks."""

import re
from collections.abc import Iterable, Iterator
from textwrap import dedent

from docutils import nodes
from docutils.frontend import get_default_settings
from docutils.parsers.rst import Parser
from docutils.utils import Reporter, new_document

from foreknow.parsers.html import parse_html_fragment
from foreknow.text.chunking.blocks import Block, build_list_item, collapse_whitespace
from foreknow.text.chunking.plain_text import parse_plain_text
from foreknow.text.chunking.tables import Cell, convert_table

_DIRECTIVE = re.compile(r"\.\. +([\w.+:-]+?) ?::(?: +|$)(.*)")
_DIRECTIVE_OPTION = re.compile(r":([\w-]+):(?: +(.*))?")
_ROLE = re.compile(r":([\w.+:-]+):`([^`]+)`")
# In docutils, `class` sets an HTML class, and `role` and `default-role` modify a process-wide registry.
_SHADOWED_DIRECTIVE = re.compile(r"^( *\.\. +)(?=(?:class|role|default-role)::)", re.MULTILINE)
_SHADOW_PREFIX = "sphinx:"
_CODE_DIRECTIVES = frozenset({"code", "code-block", "sourcecode", "doctest", "testcode", "testoutput", "prompt"})
_HIDDEN_DIRECTIVES = frozenset(
    {"comment", "meta", "toctree", "index", "include", "literalinclude", "highlight", "contents", "image"}
    | {"role", "default-role", "module", "currentmodule", "program", "tabularcolumns", "testsetup", "testcleanup"}
    | {"autosummary", "graphviz", "sectionauthor", "moduleauthor", "spelling", "default-domain", "raw", "csv-table"}
    | {"todo", "fixme"}
)
_TRANSPARENT_DIRECTIVES = frozenset({"only", "glossary", "tabs", "tab-set", "hlist", "ifconfig", "rst-class", "grid"})
_DIRECTIVE_LABELS = {
    "versionadded": "Added in version",
    "versionchanged": "Changed in version",
    "versionremoved": "Removed in version",
    "deprecated": "Deprecated since version",
    "seealso": "See also:",
}
_DESCRIPTION_NODES = (nodes.definition, nodes.field_body, nodes.description)


def parse_rst(text: str) -> Iterator[Block]:
    """Yield the visible text of each block. Other files are never included."""
    text = _SHADOWED_DIRECTIVE.sub(rf"\1{_SHADOW_PREFIX}", text)
    return _RstConverter().convert_text(text, 0)


class _RstConverter:
    def __init__(self) -> None:
        self._settings = get_default_settings(Parser)
        self._settings.report_level = self._settings.halt_level = Reporter.SEVERE_LEVEL + 1
        self._settings.file_insertion_enabled = False
        self._settings.syntax_highlight = "none"
        self._settings.line_length_limit = 10**6
        self._substitutions: dict[str, str] = {}

    def convert_text(self, text: str, depth: int) -> Iterator[Block]:
        """Yield the blocks of a document, or of the body of a directive."""
        document = new_document("", self._settings)
        Parser().parse(text, document)
        self._substitutions |= {name: node.astext() for name, node in document.substitution_defs.items()}
        return self._convert_nodes(document.children, depth, 0)

    def _convert_nodes(self, children: Iterable[nodes.Node], depth: int, level: int) -> Iterator[Block]:
        for node in children:
            if isinstance(node, nodes.Element):
                yield from self._convert_element(node, depth, level)

    def _convert_element(self, node: nodes.Element, depth: int, level: int) -> Iterator[Block]:
        match node:
            case nodes.system_message() if node.children[0].astext().endswith("line too short."):
                return  # docutils still creates the section of a title with a short underline or overline.
            case nodes.system_message():
                # The message for markup that docutils rejects contains the source of that markup.
                for source in node.findall(nodes.literal_block):
                    yield from self._convert_rejected_source(source.astext(), depth)
            case nodes.raw():
                yield from parse_html_fragment(node.astext(), depth) if node["format"] == "html" else ()
            case nodes.Invisible() | nodes.image() | nodes.meta() | nodes.label():
                return
            case nodes.topic() if "contents" in node["classes"]:
                return
            case nodes.section():
                yield from self._convert_nodes(node.children, depth, level + 1)
            case nodes.title() if isinstance(node.parent, nodes.section) and not depth:
                yield Block("heading", self._render_inline(node), level)
            case nodes.literal_block() | nodes.doctest_block() | nodes.math_block():
                yield Block("code", node.astext().replace(f".. {_SHADOW_PREFIX}", ".. "), depth)
            case nodes.bullet_list() | nodes.enumerated_list():
                for number, item in enumerate(node.children, node.get("start", 1)):
                    marker = "-" if isinstance(node, nodes.bullet_list) else f"{number}."
                    yield from build_list_item(marker, self._convert_nodes(item.children, depth + 1, level), depth)
            case nodes.tgroup():
                rows = (row for section in node.children for row in section.children)
                yield from convert_table(([self._convert_cell(cell) for cell in row.children] for row in rows), depth)
            case nodes.Admonition() if not isinstance(node, nodes.admonition):
                yield Block("term", f"{node.tagname.capitalize()}:", depth)
                yield from self._convert_nodes(node.children, depth + 1, level)
            case nodes.line_block():
                yield Block("paragraph", "\n".join(map(self._render_inline, node.findall(nodes.line))), depth)
            case nodes.field() if len(node.children[1].children) == 1 and len(node.astext()) < 120:
                yield Block("paragraph", ": ".join(map(self._render_inline, node.children)), depth)
            case nodes.option_group():
                yield Block("term", node.astext(), depth)
            case nodes.term() | nodes.field_name():
                classifiers = (child for child in node.parent.children if isinstance(child, nodes.classifier))
                yield Block("term", " : ".join(map(self._render_inline, [node, *classifiers])), depth)
            case nodes.classifier():
                return
            case nodes.TextElement():
                # A short paragraph above an indented block is a definition with a blank line after its term.
                sibling = node.next_node(descend=False, siblings=True)
                text = self._render_inline(node)
                is_term = isinstance(sibling, nodes.block_quote) and len(text) < 120 and not text.endswith((".", ":"))
                yield Block("term" if is_term else "paragraph", text, depth)
            case _:
                is_indented = isinstance(node, (*_DESCRIPTION_NODES, nodes.block_quote))
                yield from self._convert_nodes(node.children, depth + is_indented, level)

    def _convert_rejected_source(self, source: str, depth: int) -> Iterator[Block]:
        """Convert an unknown directive, one with an unknown option, or a malformed table or title."""
        first_line, _, rest = source.partition("\n")
        directive = _DIRECTIVE.match(first_line.strip())
        if not directive:
            yield from () if source.startswith("..") else parse_plain_text(source)
            return
        name = directive[1].lower().rpartition(":")[2]
        if name in _HIDDEN_DIRECTIVES:
            return
        arguments, options, body = _split_directive(directive[2], dedent(rest))
        if name in _CODE_DIRECTIVES:
            yield Block("code", dedent(body).strip("\n") or "\n".join(arguments[1:]), depth)
        elif name in _TRANSPARENT_DIRECTIVES:
            yield from self.convert_text(body, depth)
        else:
            label = _DIRECTIVE_LABELS.get(name)
            term = " ".join([label, *arguments]) if label else "\n".join(arguments)
            yield Block("term", _ROLE.sub(_render_role, term).replace("``", ""), depth)
            yield from (Block("paragraph", option, depth + 1) for option in options)
            yield from self.convert_text(body, depth + 1)

    def _convert_cell(self, entry: nodes.Node) -> Cell:
        assert isinstance(entry, nodes.entry)
        text = " ".join(block.text for block in self._convert_nodes(entry.children, 1, 0))
        is_header = isinstance(entry.parent.parent, nodes.thead)
        return Cell(text, is_header, entry.get("morecols", 0) + 1, entry.get("morerows", 0) + 1)

    def _render_inline(self, node: nodes.Node) -> str:
        return collapse_whitespace(self._extract_text(node))

    def _extract_text(self, node: nodes.Node) -> str:
        match node:
            case nodes.Text():
                return node.astext()
            case nodes.problematic():
                return _ROLE.sub(_render_role, collapse_whitespace(node.astext()))
            case nodes.substitution_reference():
                return self._substitutions.get(node["refname"], node.astext())
            case nodes.footnote_reference() | nodes.system_message():
                return ""
        prefix = "^" if isinstance(node, nodes.superscript) else ""
        return prefix + "".join(map(self._extract_text, node.children))


def _split_directive(first_argument: str, block: str) -> tuple[list[str], list[str], str]:
    """Return the argument lines of a directive, its options that have a value (as `name: value`), and its body."""
    header, _, body = f"\n{block}".partition("\n\n")
    arguments, options = [first_argument] if first_argument else [], []
    for line in filter(None, map(str.strip, header.split("\n"))):
        if not (option := _DIRECTIVE_OPTION.fullmatch(line)):
            arguments.append(line)
        elif option[2] and option[1] in ("type", "default", "value"):
            options.append(f"{option[1].capitalize()}: {option[2].replace('``', '')}")
    return arguments, options, body


def _render_role(match: re.Match[str]) -> str:
    """Return the displayed text of a role: `text` for `text <target>`, and `name` for `~module.name`."""
    text = re.sub(r"(?<=\S)\s+<[^<>]+>$", "", match[2]).removeprefix("!")
    return text.rpartition(".")[2].lstrip("~") if re.fullmatch(r"~[\w.]+", text) else text
