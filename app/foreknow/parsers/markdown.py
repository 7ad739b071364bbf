"""Conversion of Markdown and MDX to blocks: only the content that is visible on the rendered page."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.rules_block import StateBlock, html_block, reference
from markdown_it.token import Token
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.deflist import deflist_plugin

from foreknow.parsers.comments import remove_hidden_elements, remove_markdown_comments
from foreknow.parsers.html import parse_html_fragment
from foreknow.protocol.schemas import Source
from foreknow.text.chunking.blocks import Block, BlockKind, convert_bold_paragraph
from foreknow.text.chunking.chunker import render_blocks
from foreknow.text.chunking.splitting import join_wrapped_lines
from foreknow.text.chunking.tables import Cell, convert_table, split_pipe_row

_FRONT_MATTER = re.compile(
    r"\A\s*(?:---[ \t]*\n(?!\n[^:\n]*\n)|\+\+\+[ \t]*\n)(.*?)^(?:---|\.\.\.|\+\+\+)[ \t]*$", re.S | re.M
)
_TITLE_FIELD = re.compile(r"""^title *[:=] *(?:(["'])(.*?)\1(?: +#.*)? *$|(\w.*?)(?= #|$))""", re.MULTILINE)
_LINK_COMMENT = re.compile(r"\[[^\]\n]{1,99}\]: *(?:#(?![\w-])|<>)")  # [//]: # (text)
# A MkDocs content tab, `=== "Title"`, has the syntax of an admonition except for its marker.
_CONTENT_TAB = re.compile(r'^( *)===[!+]? (?=")', re.MULTILINE)
_TAB_ADMONITION = "!!! content-tab "
_HEADING_ATTRIBUTES = re.compile(r" *\{:? *#[^{}]*\}$")
_HTML_TAG = re.compile(r"</?([A-Za-z][\w-]*)[^<>]*>")
# Without these, "10<sup>3</sup>" would become 103, and struck-through text would be indexed as a fact.
_TAG_REPLACEMENTS = {"<sup": "^", "<td": " | ", "<th": " | ", "</td": "", "</th": "", "<br": "\n", "<wbr": ""} | {
    f"<{slash}{name}": "~~" for slash in ("", "/") for name in ("del", "s", "strike")
}
_MARKUP = re.compile(r"[*`]\S|\b_\S|\][(:]|<[!/A-Za-z]|\{\s*[/%]|^(?:#+ |---|\+\+\+|~~~)|\| *:?--", re.MULTILINE)


def parse_markdown(text: str, is_mdx: bool = False) -> Iterator[Block]:
    """Yield the title of the front matter as a heading, and then the visible text of each block."""
    title, body = _split_front_matter(text)
    if title:
        yield Block("heading", title, 1, is_metadata=True)
    yield from _parse_body(body, is_mdx)


def _split_front_matter(text: str) -> tuple[str | None, str]:
    """Return the `title` of the YAML or TOML front matter, and the text after the front matter."""
    front_matter = _FRONT_MATTER.match(text)
    if not front_matter:
        return None, text
    title_match = _TITLE_FIELD.search(front_matter[1])
    title = (title_match[2] or title_match[3] or "").strip() if title_match else None
    return title, text[front_matter.end() :]


def _parse_body(text: str, is_mdx: bool = False) -> Iterator[Block]:
    def extract_code(marked_text: str) -> Iterator[str]:
        return _MarkdownDocument(marked_text, is_mdx).extract_code()

    text = _CONTENT_TAB.sub(rf"\1{_TAB_ADMONITION}", text)
    text = remove_hidden_elements(remove_markdown_comments(text, extract_code), extract_code)
    return _MarkdownDocument(text, is_mdx).convert_tokens()


def strip_markup(source: Source) -> Source:
    """Convert a passage of unknown format, from a table or a retriever, to plain text.

    A title or text without markup is returned unchanged.
    """

    def convert_markup(text: str) -> str:
        if not _MARKUP.search(text):
            return text
        return render_blocks(_parse_body(_split_front_matter(re.sub(r"\r\n?", "\n", text))[1]))

    title = source.title and re.sub(r"^#+ ", "", convert_markup(source.title))
    return Source(title=title, text=convert_markup(source.text), url=source.url)


class _MarkdownDocument:
    """A Markdown text, parsed into block tokens. Inline content is parsed on demand."""

    def __init__(self, text: str, is_mdx: bool) -> None:
        self._parser, self._is_mdx = _create_parser(is_mdx), is_mdx
        self._environment: dict[str, Any] = {}  # link reference definitions
        self._tokens = self._parser.parse(text, self._environment)
        self._lines = re.split(r"\r\n?|\n", text)
        self._closed_tags = set(re.findall(r"</([\w-]+)", text.lower()))

    def extract_code(self) -> Iterator[str]:
        """Yield the content of each code block and code span."""
        for token in self._tokens:
            if token.type in ("fence", "code_block"):
                yield token.content
                continue
            text = self._get_table_row_source(token) if token.type == "tr_open" else token.content
            if "`" in text:
                yield from (span.content for span in self._parse_inline(text) if span.type == "code_inline")

    def convert_tokens(self) -> Iterator[Block]:
        """Yield each block that has visible text."""
        depth, list_marker, previous_token = 0, "", Token("", "", 0)
        rows: list[list[Cell]] = []
        for token in self._tokens:
            blocks: Iterable[Block] = ()
            match token.type:
                case "list_item_open":
                    list_marker = f"{token.info}{token.markup}" if token.info else "-"
                case "admonition_open":  # MkDocs: !!! note "Title"
                    title = token.info.removeprefix("content-tab").replace(' "', ": ").strip('": ')
                    blocks = [Block("term", self._render_inline(title), depth)]
                case "fence" | "code_block":
                    blocks = [Block("code", token.content.rstrip().replace(_TAB_ADMONITION, "=== "), depth)]
                case "html_block":
                    blocks = parse_html_fragment(token.content, depth)
                case "tr_open":
                    cells = split_pipe_row(self._get_table_row_source(token))
                    rows.append([Cell(self._render_inline(cell), is_header=not rows) for cell in cells])
                case "table_close":
                    blocks, rows = convert_table(rows, depth), []
                case "inline" if previous_token.type in ("heading_open", "paragraph_open", "dt_open"):
                    blocks = [self._convert_inline(token, previous_token, depth)]
            for block in (block for block in blocks if block.text):
                if list_marker and block.kind == "paragraph":
                    yield Block("item", f"{list_marker} {block.text}", depth - 1)
                else:
                    yield from [Block("item", list_marker, depth - 1), block] if list_marker else [block]
                list_marker = ""
            if token.type.rpartition("_")[0] in ("list_item", "dd", "admonition"):
                depth += token.nesting
                list_marker = list_marker if token.nesting > 0 else ""
            previous_token = token

    def _convert_inline(self, token: Token, parent: Token, depth: int) -> Block:
        if parent.type == "heading_open":
            text = self._render_inline(_HEADING_ATTRIBUTES.sub("", token.content))
            # A sentence directly above `---` parses as a setext heading, but is meant as a paragraph.
            is_paragraph = parent.markup == "-" and ("\n" in text or text.endswith("."))
            if parent.level or is_paragraph:
                return Block("paragraph", text, depth)
            return Block("heading", text, int(parent.tag[1]))
        is_module_statement = self._is_mdx and not parent.level and token.content.startswith(("import ", "export "))
        kind: BlockKind = "term" if parent.type == "dt_open" else "paragraph"
        block = Block(
            kind, "" if is_module_statement else self._render_inline(join_wrapped_lines(token.content)), depth
        )
        is_bold = kind == "paragraph" and not parent.level and re.fullmatch(r"\*\*[^*\n]+\*\*", token.content)
        return convert_bold_paragraph(block) if is_bold else block

    def _get_table_row_source(self, token: Token) -> str:
        """Return the source line of a table row. The cell tokens omit the cells beyond the header's count."""
        return self._lines[token.map[0]].lstrip("> \t") if token.map else ""

    def _parse_inline(self, text: str) -> list[Token]:
        return self._parser.inline.parse(text, self._parser, self._environment, [])

    def _render_inline(self, text: str) -> str:
        lines = self._render_spans(self._parse_inline(text)).split("\n")
        return "\n".join(filter(None, (" ".join(line.split()) for line in lines)))

    def _render_spans(self, tokens: list[Token]) -> str:
        parts: list[str] = []
        intraword_stack: list[bool] = []  # for each open emphasis, whether it started inside a word
        for token in tokens:
            match token.type:
                case "softbreak" | "hardbreak":
                    text = "\n"
                case "image":
                    text = self._render_spans(token.children or [])
                case "html_inline":
                    text = self._render_tag(token.content)
                case "em_open" | "strong_open":  # 2*3*4 is arithmetic, not 234.
                    is_intraword = bool(parts) and parts[-1][-1].isascii() and parts[-1][-1].isalnum()
                    intraword_stack.append(is_intraword)
                    text = token.markup if is_intraword else ""
                case "em_close" | "strong_close":
                    text = token.markup if intraword_stack.pop() else ""
                case _:
                    text = token.content
            if text:
                parts.append(text)
        return "".join(parts)

    def _render_tag(self, tag: str) -> str:
        """Return the plain-text replacement for an inline HTML tag."""
        tag_match = _HTML_TAG.match(tag)
        if not tag_match:
            return ""
        name = tag_match[1].lower()
        if (text := _TAG_REPLACEMENTS.get(tag[: tag_match.end(1)].lower())) is not None:
            return text
        if tag_match[1] in block_names:
            return "\n"
        is_placeholder = name not in self._closed_tags and "=" not in tag and not tag.endswith("/>")
        return tag if is_placeholder else ""  # such as `--out <directory>` or `List<String>`


@cache
def _create_parser(is_mdx: bool) -> MarkdownIt:
    """Create a block-level parser. Strikethrough is not enabled, so that `~~` still marks deleted text."""
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable("table").use(admon_plugin).use(deflist_plugin)
    parser.disable(["inline", "text_join"])
    if is_mdx:  # MDX has no indented code blocks.
        parser.disable("code")
    rules: dict[str, Callable[[StateBlock, int, int, bool], bool]] = {
        "html_block": _parse_verbatim_html,
        "reference": _parse_reference_definition,
    }
    for name, rule in rules.items():
        parser.block.ruler.at(name, rule, {"alt": ["paragraph", "reference", "blockquote"]})
    return parser


def _parse_verbatim_html(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse only comments, `<pre>` and `<table>` elements as HTML blocks.

    Other HTML is parsed as paragraphs, so that Markdown inside `<details>` or a JSX element is converted.
    """
    start = state.bMarks[start_line] + state.tShift[start_line]
    if state.src.startswith(("<table>", "<table "), start) and not state.is_code_block(start_line):
        # CommonMark would end the block at the first blank line.
        end = next((line for line in range(start_line, end_line) if "</table>" in _get_line(state, line)), None)
        if end is not None and not silent:
            state.push("html_block", "", 0).content = state.getLines(start_line, end + 1, state.blkIndent, True)
            state.line = end + 1
        return end is not None
    is_verbatim = state.src.startswith(("<!--", "<pre>", "<pre "), start)
    return is_verbatim and html_block(state, start_line, end_line, silent)


def _get_line(state: StateBlock, line: int) -> str:
    return state.src[state.bMarks[line] : state.eMarks[line]]


def _parse_reference_definition(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a link reference definition, but leave a footnote to be parsed as a paragraph.

    A link comment (`[//]: # (text)`) is consumed even if it is malformed or interrupts a paragraph.
    """
    start = state.bMarks[start_line] + state.tShift[start_line]
    is_comment = bool(_LINK_COMMENT.match(state.src, start)) and not state.is_code_block(start_line)
    if silent:
        return is_comment
    if not state.src.startswith("[^", start) and reference(state, start_line, end_line, silent):
        return True
    if is_comment:
        state.line += 1
    return is_comment
