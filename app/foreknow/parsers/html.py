"""Conversion of HTML to blocks: the main content, without navigation or hidden elements."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from textwrap import dedent
from typing import TYPE_CHECKING
from urllib.parse import quote

from foreknow.datafiles.text_files import decode_text
from foreknow.errors import DataError
from foreknow.text.chunking.blocks import Block, build_list_item, collapse_whitespace, convert_bold_paragraph
from foreknow.text.chunking.plain_text import is_prose, parse_plain_text
from foreknow.text.chunking.tables import Cell, convert_table

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser, LexborNode

_HEADING_TAGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_HEADING_SELECTOR = ",".join(_HEADING_TAGS)
_BLOCK_TAGS = frozenset(
    {*_HEADING_TAGS, "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div"}
    | {"dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hgroup", "hr", "li", "main", "ol"}
    | {"p", "pre", "section", "summary", "table", "tbody", "td", "tfoot", "th", "thead", "tr", "ul"}
)
_BLOCK_SELECTOR = ",".join(sorted(_BLOCK_TAGS))
_HIDDEN_SELECTOR = (
    "script, style, noscript, template, svg, iframe, object, select, textarea, dialog,"
    '[hidden]:not([hidden="until-found"], [role=tabpanel]), [aria-hidden=true]:not([role=tabpanel]),'
    "[role=menu], [role=tooltip], .dropdown-menu,"
    ".sr-only, .visually-hidden, .headerlink, .copiable-link, .copiable-anchor, .hash-link, .linenos, .viewcode-link"
)
_HIDDEN_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_NAVIGATION_SELECTOR = (
    "nav, aside:not(main *, article *, [role=main] *), footer:not(blockquote *), body > header:has(nav),"
    "[role=navigation], [role=banner], [role=contentinfo], [role=search], [role=complementary],"
    ".nav, .navbar, .navigation, .navheader, .navfooter, .nav-panel, .mainmenu, .breadcrumb, .breadcrumbs,"
    ".sphinxsidebar, .toc, .toctree-wrapper, .footer, .nosearch, .skip-link, #toc, #sidebar, #footer, #nav,"
    ".sidebar:not(main *, article *, [role=main] *, .section *), p:has(> a[accesskey][rel])"
)
_CALLOUT_CLASSES = frozenset({"admonition", "alert", "caution", "example", "important", "note", "tip", "warning"})
_INLINE_MARKERS = {"sup": ("^", ""), "del": ("~~", "~~"), "s": ("~~", "~~"), "strike": ("~~", "~~"), "q": ('"', '"')}
_DECLARED_ENCODING = re.compile(rb"<meta[^>]+charset", re.IGNORECASE)
_XML_DECLARATION = re.compile(rb"""\s*<\?xml\s[^>]*?encoding\s*=\s*["']([\w.:-]+)""")
_ENCODING_PRESCAN_BYTES = 1024
# The HTML parser ignores the slash of an XHTML empty-element tag, so these elements would contain the rest of the page.
_EMPTY_ELEMENT_TAG = re.compile(rb"<(script|style|title|textarea|iframe|noscript|template|object|select)\b([^<>]*)/>")
_LINE_BREAK = "\0"  # The HTML parser never emits it.
_MIN_PREFORMATTED_PROSE_CHARACTERS = 120
_MIN_PREFORMATTED_WORD_RATIO = 0.8
_MIN_NAVIGATION_LINK_COUNT = 3
_MIN_NAVIGATION_LINK_RATIO = 0.85


def parse_html(data: bytes, path: Path) -> Iterator[Block]:
    """Yield the `<title>` as a heading, and then the blocks of the main content of the page `data`.

    Raises:
        DataError: If `data` cannot be decoded, or its body has no text.
    """
    is_xhtml = path.suffix.lower() == ".xhtml"
    if is_xhtml:
        data = _EMPTY_ELEMENT_TAG.sub(rb"<\1\2></\1>", data)
    is_declared = _DECLARED_ENCODING.search(data, 0, _ENCODING_PRESCAN_BYTES)
    xml_text = _decode_xml(data) if is_xhtml or not is_declared else None  # In HTML, `<meta>` takes precedence.
    tree = _parse_tree(xml_text or (data if is_declared else decode_text(data, path)))
    root = next((node for node in [*tree.css("main, [role=main]"), tree.body] if node and node.text().strip()), None)
    if not root:
        raise DataError(f"{path}: the document has no text")
    if title := tree.css_first("head > title"):
        yield Block("heading", title.text(), 1, is_metadata=True)
    for node in reversed(root.css(_NAVIGATION_SELECTOR)):
        if node.mem_id != root.mem_id and not node.css_first("h1"):  # `==` would serialize both subtrees.
            node.decompose()
    yield from _convert_children(root, 0)


def parse_html_fragment(text: str, depth: int) -> Iterator[Block]:
    """Yield the blocks of HTML that is embedded in another format."""
    if body := _parse_tree(text).body:
        yield from _convert_children(body, depth)


def _decode_xml(data: bytes) -> str | None:
    """Decode `data` with the encoding of its XML declaration. Return None if that is absent, unknown or incorrect."""
    if declaration := _XML_DECLARATION.match(data, 0, _ENCODING_PRESCAN_BYTES):
        with suppress(LookupError, UnicodeError):
            encoding = codecs.lookup(declaration[1].decode()).name
            text = data.decode("cp1252" if encoding == "iso8859-1" else encoding)  # as for `<meta charset>`
            if text.startswith(declaration[0].decode()):  # False if ASCII bytes declare UTF-16.
                return text
    return None


def _parse_tree(markup: str | bytes) -> LexborHTMLParser:
    """Parse `markup`, and remove the elements that a browser does not display."""
    from selectolax.lexbor import LexborHTMLParser

    tree = LexborHTMLParser(markup, encoding=True)
    if body := tree.body:
        for node in reversed(body.css(_HIDDEN_SELECTOR)):
            if node.tag != "body":
                node.decompose()
        for node in reversed(body.css("[style]")):
            if node.tag != "body" and _HIDDEN_STYLE.search(node.attributes["style"] or ""):
                node.decompose()
        for node in reversed(body.css("button:not([aria-expanded])")):
            if not _is_heading_text(node):
                node.decompose()
        # Unwrap inline elements that contain blocks, such as a link around a heading.
        for node in body.css(_BLOCK_SELECTOR):
            while node.tag != "body" and (parent := node.parent) and parent.tag not in _BLOCK_TAGS:
                parent.unwrap()
    return tree


def _is_heading_text(button: LexborNode) -> bool:
    """Return whether `button` contains all the text of a heading, as in an accordion."""
    ancestor = button.parent
    while ancestor and ancestor.tag not in _BLOCK_TAGS:
        ancestor = ancestor.parent
    return ancestor is not None and ancestor.tag in _HEADING_TAGS and ancestor.text().strip() == button.text().strip()


def _convert_children(parent: LexborNode, depth: int) -> Iterator[Block]:
    """Yield the blocks of the block-level children, and a paragraph for each run of inline children."""
    for is_block, nodes in groupby(parent.iter(include_text=True), lambda node: node.tag in _BLOCK_TAGS):
        if is_block:
            for node in nodes:
                yield from _convert_element(node, depth)
        else:
            yield from (Block("paragraph", text, depth) for text in _render_inline(nodes).split("\n\n") if text)


def _convert_element(node: LexborNode, depth: int) -> Iterator[Block]:
    tag = node.tag or ""
    if tag in _HEADING_TAGS:
        text = collapse_whitespace(_render_inline([node]))
        # Inside a list, a definition or a callout, a heading is a label and does not start a section.
        classes = (node.parent and node.parent.attributes.get("class")) or ""
        is_label = depth or not _CALLOUT_CLASSES.isdisjoint(classes.split())
        yield Block("paragraph", text, depth) if is_label else Block("heading", text, int(tag[1]), _find_anchor(node))
    elif tag == "p" and _is_bold(node):
        yield convert_bold_paragraph(Block("paragraph", _render_inline([node]), depth))
    elif tag == "pre":
        yield from _convert_preformatted(node, depth)
    elif tag in ("ul", "ol", "dl", "table") and _is_link_list(node):
        return
    elif tag in ("ul", "ol"):
        yield from _convert_list(node, depth)
    elif tag == "dl":
        yield from _convert_definitions(node, depth)
    elif tag == "table" and not _is_layout_table(node):
        yield from _convert_table(node, depth)
    else:
        yield from _convert_children(node, depth)


def _convert_preformatted(node: LexborNode, depth: int) -> Iterator[Block]:
    """Yield code, unless the element holds a plain-text document, as in a converted manual page or RFC."""
    text = dedent(_extract_text(node).replace(_LINE_BREAK, "\n")).strip("\n").rstrip()
    is_long = len(text) > _MIN_PREFORMATTED_PROSE_CHARACTERS
    if is_long and is_prose(text, _MIN_PREFORMATTED_WORD_RATIO) and not node.css_first("code, span[class]"):
        yield from (block._replace(depth=block.depth + depth) for block in parse_plain_text(text))
    else:
        yield Block("code", text, depth)


def _convert_list(node: LexborNode, depth: int) -> Iterator[Block]:
    number = _get_integer_attribute(node, "start")
    for child in node.iter():
        if child.tag != "li":
            yield from _convert_element(child, depth + 1)
            continue
        yield from build_list_item(
            f"{number}." if node.tag == "ol" else "-", _convert_children(child, depth + 1), depth
        )
        number += 1


def _convert_definitions(node: LexborNode, depth: int) -> Iterator[Block]:
    """Yield consecutive `<dt>` elements, which share a description, as one term."""
    for is_term, children in groupby(node.iter(), lambda child: child.tag == "dt"):
        if is_term:
            yield Block("term", "\n".join(collapse_whitespace(_render_inline([child])) for child in children), depth)
            continue
        for child in children:
            if child.tag == "div" and child.css_first("dt"):
                yield from _convert_definitions(child, depth)
            else:
                yield from _convert_element(child, depth + 1)


def _convert_table(table: LexborNode, depth: int) -> Iterator[Block]:
    if caption := table.css_first("caption"):
        yield Block("paragraph", _render_inline([caption]), depth)
    rows = ([_convert_cell(cell) for cell in row.iter() if cell.tag in ("td", "th")] for row in table.css("tr"))
    yield from convert_table(rows, depth)


def _convert_cell(node: LexborNode) -> Cell:
    section = node.parent and node.parent.parent
    is_header = node.tag == "th" or bool(section and section.tag == "thead") or _is_bold(node)
    spans = _get_integer_attribute(node, "colspan"), _get_integer_attribute(node, "rowspan")
    text = _render_inline([node])
    if not text and (icon := node.css_first("img[alt]")):  # such as a check mark
        text = icon.attributes["alt"] or ""
    return Cell(text, is_header, *spans)


def _is_bold(node: LexborNode) -> bool:
    bold = node.css_first("b, strong")
    return bold is not None and bold.text().strip() == node.text().strip()


def _is_layout_table(table: LexborNode) -> bool:
    """Return whether `table` positions content, instead of relating cells."""
    if table.attributes.get("role") == "presentation" or len(table.css("table")) > 1:  # `css` includes `table` itself
        return True
    if not table.css_first("td + td, th + td, td + th"):
        return True
    return (
        not table.css_first("th + th") and table.css_first(f"pre, td[rowspan] > img, {_HEADING_SELECTOR}") is not None
    )


def _is_link_list(node: LexborNode) -> bool:
    """Return whether `node` consists of links within the site, as a menu, table of contents or index does."""
    links = node.css('a[href]:not([href*=":"])')
    if len(links) < _MIN_NAVIGATION_LINK_COUNT or node.css_first("th + th"):
        return False

    def count_letters(element: LexborNode) -> int:
        return sum(map(str.isalpha, element.text()))

    return sum(map(count_letters, links)) > _MIN_NAVIGATION_LINK_RATIO * count_letters(node)


def _find_anchor(heading: LexborNode) -> str | None:
    """Return the URL fragment of a heading: its own, an adjacent anchor's, or that of the section that it starts."""
    # The HTML parser copies an earlier self-closing anchor into the heading, so the last anchor is the heading's own.
    candidates = [heading, *reversed(heading.css("[id], a[name]"))]
    sibling = heading.prev
    while sibling and sibling.tag in ("-text", "a", "span") and not sibling.text().strip():
        candidates += [sibling] if sibling.is_element_node else []
        sibling = sibling.prev
    if not sibling and heading.parent:
        candidates.append(heading.parent)
    name = next(filter(None, (node.id or node.attributes.get("name") for node in candidates)), None)
    return name and quote(name, safe=":/")


def _get_integer_attribute(node: LexborNode, name: str) -> int:
    value = (node.attributes.get(name) or "").strip()
    return int(value) if value.isdecimal() and len(value) < 10 else 1


def _render_inline(nodes: Iterable[LexborNode]) -> str:
    lines = "".join(map(_extract_text, nodes)).split(_LINE_BREAK)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(collapse_whitespace, lines))).strip()


def _extract_text(node: LexborNode) -> str:
    if node.is_text_node:
        return node.text_content or ""
    if node.tag == "br":
        return _LINE_BREAK
    text = ""
    for child in node.iter(include_text=True):
        if child.tag in _BLOCK_TAGS and text[-1:].strip() and not text.endswith(_LINE_BREAK):
            text += "\n"
        text += _extract_text(child)
    if node.tag in _BLOCK_TAGS:
        return text if text.endswith("\n") else f"{text}\n"
    prefix, suffix = _INLINE_MARKERS.get(node.tag or "", ("", ""))
    return f"{prefix}{text}{suffix}" if text else ""
