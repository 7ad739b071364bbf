"""Tests of HTML parsing."""

import pytest

from foreknow.errors import DataError
from foreknow.parsers.documents import read_passages
from tests.support.parsers.chunks import read_chunks, write_and_read_chunks


def read_texts(directory, markup):
    return [text for _, text in write_and_read_chunks(directory, markup, "a.html")]


def test_title_is_the_heading_path_and_url_has_the_anchor(tmp_path):
    path = tmp_path / "a.html"
    path.write_text(
        '<title>Guide</title><p>Intro.<section id="setup"><h2>2. Setup<a class="headerlink">#</a></h2><p>Install it.'
        '<div class="note"><h3>Note</h3>Restart.</div><a name="ports"></a><h3>Ports</h3>Use <b>22</b>22.</section>'
    )
    assert [(chunk.title, chunk.text, chunk.url) for chunk in read_passages(path)] == [
        ("Guide", "Intro.", "a.html"),
        ("Guide: Setup", "Install it.\n\nNote\n\nRestart.", "a.html#setup"),
        ("Guide: Setup: Ports", "Use 2222.", "a.html#ports"),
    ]


@pytest.mark.parametrize(
    "markup",
    [
        "<nav>x</nav><aside>x</aside><p>Kept.</p><footer>x</footer>",
        "<div>x</div><main>Kept.</main>",
        "<script>x</script><style>x</style><!-- x --><template>x</template>Kept.",
        '<p hidden>x</p><p style="DISPLAY: none">x</p><p>Kept<span aria-hidden="true">x</span>.</p>',
        '<ul><li><a href="a">x</a><li><a href="#b">x</a><li><a href="c">x</a></ul><a href="d"><p>Kept.</p></a>',
        '<table><tr><td><div class="toc">x</div></td><td><h1>Title</h1>Kept.</td></tr></table>',
    ],
)
def test_navigation_and_hidden_elements_are_dropped(tmp_path, markup):
    assert read_texts(tmp_path, markup) == ["Kept."]


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<p>Run:<pre>if a &lt; b:\n  <b>c</b>()</pre>", "Run:\n\n```\nif a < b:\n  c()\n```"),
        ("<ol start=3><li><p>a<ul><li>b</ul><li>c</ol>", "3. a\n  - b\n4. c"),
        ("<dl><dt>-a<dt>--all<dd>Lists all.</dl>", "-a\n--all\nLists all."),
        ("<p>10<sup>3</sup> <del>old</del>\nnew<br>line", "10^3 ~~old~~ new\nline"),
        ("<table><tr><th>Port<td>22<tr><th>Host<td>a</table>", "Port: 22\nHost: a"),
        ("<table><tr><td>a<td>1<td>2<tr><td>b<td>3<td>4</table>", "a | 1 | 2\nb | 3 | 4"),
        ('<table><tr><th>Plan<th>SSO<tr><td>Pro<td><img alt="yes"></table>', "Plan: Pro | SSO: yes"),
        (
            "<table><caption>Prices</caption><tr><th rowspan=2>Plan<th colspan=2>Price<tr><th>EUR<th>USD"
            "<tr><td rowspan=2>Pro<td>5<td>6<tr><td colspan=2>free</table>",
            "Prices\nPlan: Pro | Price EUR: 5 | Price USD: 6\nPlan: Pro | Price EUR, Price USD: free",
        ),
        ("<table><tr><th>A<th>B<tr><td colspan=2>Group<tr><td>1<td>2</table>", "Group\nA: 1 | B: 2"),
        ("<table><tr><th>A<th>B<tr><td>1<td colspan=999999999 rowspan=x>2</table>", "A: 1 | B: 2"),
    ],
)
def test_structure_is_preserved(tmp_path, markup, expected):
    assert read_texts(tmp_path, markup) == [expected]


@pytest.mark.parametrize(
    ("declaration", "encoding", "text"),
    [('<meta charset="koi8-r">', "koi8-r", "Привет"), ("", "utf-16", "Привет"), ("", "cp1252", "Un café très chaud")],
)
def test_declared_or_detected_encoding_is_used(tmp_path, declaration, encoding, text):
    (tmp_path / "a.html").write_bytes(f"{declaration}<p>{text}".encode(encoding))
    assert read_chunks(tmp_path / "a.html") == [("a", text)]


def test_deep_nesting_and_excessive_size_raise_an_error(tmp_path):
    with pytest.raises(DataError, match=r"a\.html: the markup is nested too deeply"):
        read_texts(tmp_path, "<div>" * 1500 + "text")
    with (tmp_path / "b.html").open("wb") as file:
        file.truncate(2**25 + 1)
    with pytest.raises(DataError, match=r"b\.html: the file exceeds the limit of 32 MiB"):
        read_chunks(tmp_path / "b.html")


@pytest.mark.parametrize("tag", ['<script src="a.js"/>', "<title />"])
def test_xhtml_empty_element_does_not_contain_the_rest_of_the_page(tmp_path, tag):
    markup = f"<html><head>{tag}</head><body><p>Kept.</p></body></html>"
    assert write_and_read_chunks(tmp_path, markup, "a.XHTML") == [("a", "Kept.")]


def test_block_in_a_cell_is_separated_from_the_preceding_text(tmp_path):
    markup = "<table><tr><th>Name<th>Limit<tr><td>queue<td>5<div>10 on Linux</div></table>"
    assert read_texts(tmp_path, markup) == ["Name: queue | Limit: 5 10 on Linux"]


def test_row_header_with_empty_cells_is_not_a_column_header(tmp_path):
    markup = "<table><tr><th>Plan<th>SSO<tr><th>Free<td><tr><th>Pro<td>yes</table>"
    assert read_texts(tmp_path, markup) == ["Plan: Free\nPlan: Pro | SSO: yes"]


@pytest.mark.parametrize("markup", ["<main> </main><p>Kept.", "<main></main><p>x</p><main>Kept.</main>"])
def test_empty_main_element_is_skipped(tmp_path, markup):
    assert read_texts(tmp_path, markup) == ["Kept."]


@pytest.mark.parametrize("markup", [" ", "<main></main>", '<title>App</title><div id="app"></div><script>x</script>'])
def test_page_without_text_raises_an_error(tmp_path, markup):
    with pytest.raises(DataError, match=r"a\.html: the document has no text"):
        read_texts(tmp_path, markup)


@pytest.mark.parametrize(
    "heading",
    ["<button>Title</button>", "<span><button>Title</button></span><button>x</button>", "Title<button>x</button>"],
)
def test_button_is_kept_only_if_it_is_the_heading_text(tmp_path, heading):
    markup = f"<h3>{heading}</h3><p>Kept.</p><p><button>x</button></p>"
    assert write_and_read_chunks(tmp_path, markup, "a.html") == [("a: Title", "Kept.")]


@pytest.mark.parametrize(
    ("file_name", "declared_encoding", "head", "encoding", "text"),
    [
        ("a.xhtml", "KOI8-R", "", "koi8-r", "Привет"),
        ("a.html", "KOI8-R", "", "koi8-r", "Привет"),
        ("a.xhtml", "KOI8-R", '<meta charset="cp1251"/>', "koi8-r", "Привет"),
        ("a.html", "KOI8-R", '<meta charset="cp1251"/>', "cp1251", "Привет"),
        ("a.xhtml", "ISO-8859-1", "", "cp1252", "5 €"),
        ("a.xhtml", "UTF-8", "", "cp1251", "Привет, кодировка этой страницы указана неверно."),
        ("a.xhtml", "UTF-16", "", "utf-8", "Text."),
        ("a.xhtml", "unknown", "", "utf-8", "Привет"),
    ],
)
def test_xml_declaration_is_used_if_valid(tmp_path, file_name, declared_encoding, head, encoding, text):
    markup = f'<?xml version="1.0" encoding="{declared_encoding}"?><html><head>{head}</head><p>{text}</p></html>'
    data = markup.encode(encoding)
    (tmp_path / file_name).write_bytes(data + b" " * (len(data) % 2))  # An even length is valid UTF-16.
    assert read_chunks(tmp_path / file_name) == [("a", text)]
