"""Tests of PDF parsing, on generated files."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from foreknow.errors import DataError
from foreknow.parsers.documents import read_passages
from foreknow.parsers.pdf.reader import PdfReader
from tests.support.parsers.chunks import read_chunks
from tests.support.parsers.pdf_writer import draw_lines, draw_text, write_pdf

FULL_LINE = "The server reads its configuration when it starts, and keeps all of the values in memory for"
TOPICS = ["Queues", "Workers", "Sockets", "Signals", "Timers", "Limits"]


@pytest.fixture
def write_manual(tmp_path):
    return partial(write_pdf, tmp_path / "manual.pdf")


def draw_section(topic):
    return [draw_text(topic, 72, 700, "bold", 16), draw_text(f"This section describes the {topic.lower()}.", 72, 670)]


def draw_row(cells, y, font="regular"):
    return "\n".join(draw_text(text, 72 + 120 * column, y, font) for column, text in enumerate(cells) if text)


def test_font_sizes_define_the_heading_path_and_url_names_the_page(write_manual):
    first_page = [draw_text("1 Setup", 72, 700, "bold", 18), draw_text("Install the server first.", 72, 670)]
    second_page = [draw_text("1.1 Ports", 72, 700, "bold", 14), draw_text("The default port is 2222.", 72, 670)]
    chunks = read_passages(write_manual([first_page, second_page]), "docs/manual.pdf")
    assert [(chunk.title, chunk.text, chunk.url) for chunk in chunks] == [
        ("manual: Setup", "Install the server first.", "docs/manual.pdf#page=1"),
        ("manual: Setup: Ports", "The default port is 2222.", "docs/manual.pdf#page=2"),
    ]


def test_bookmarks_define_headings_whether_or_not_they_are_printed(write_manual):
    page = [draw_text("1 Setup", 72, 700), draw_text("Install it.", 72, 680), draw_text("Use port 22.", 72, 500)]
    path = write_manual([page], bookmarks=[("Setup", 0, 710), ("Ports", 0, 520)])
    assert read_chunks(path) == [("manual: Setup", "Install it."), ("manual: Ports", "Use port 22.")]


def test_running_headers_page_numbers_and_contents_are_dropped(write_manual):
    entries = [f"{topic} . . . . . . . . {number}" for number, topic in enumerate(TOPICS, 2)]
    pages = [[draw_text("Contents", 72, 700, "bold", 16), draw_lines(entries, 72, 670)], *map(draw_section, TOPICS)]
    for number, page in enumerate(pages, 1):
        page += [draw_text("Acme Server Manual", 72, 760), draw_text(f"Revision B, page {number}", 72, 40)]
    expected = [(f"manual: {topic}", f"This section describes the {topic.lower()}.") for topic in TOPICS]
    assert read_chunks(write_manual(pages)) == expected


def test_price_list_with_dot_leaders_is_kept(write_manual):
    entries = [f"{topic} . . . . . . . . {price}" for price, topic in enumerate(TOPICS, 20)]
    [(_, text)] = read_chunks(write_manual([[draw_lines(entries, 72, 670)]]))
    assert "Queues" in text and text.endswith("25")


def test_wrapped_and_hyphenated_lines_are_joined_across_pages(write_manual):
    lines = [f"{FULL_LINE} subse-", f"quent command-line calls. {FULL_LINE[:60]} command-", f"line calls. {FULL_LINE}"]
    [(_, text)] = read_chunks(write_manual([[draw_lines(lines, 72, 200)], [draw_text("ten minutes.", 72, 600)]]))
    assert "\n" not in text and "subsequent" in text and text.count("command-line") == 2
    assert text.endswith("in memory for ten minutes.")


def test_monospace_lines_are_code_with_their_indentation(write_manual):
    page = [
        draw_text("Start the server as follows:", 72, 700),
        draw_text("if ready:", 90, 680, "monospace"),
        draw_text("serve(port=80)", 114, 668, "monospace"),
    ]
    assert (
        read_chunks(write_manual([page]))[0][1]
        == "Start the server as follows:\n\n```\nif ready:\n    serve(port=80)\n```"
    )


def test_table_rows_keep_the_header_and_wrapped_cells(write_manual):
    page = [
        draw_row(["Option", "Default", "Meaning"], 700, "bold"),
        draw_row(["--max-queue", "2048", "The limit of"], 686),
        draw_row(["", "", "waiting requests"], 674),
        draw_row(["--host", "", "The address"], 660),
        draw_text(f"{FULL_LINE} a day.", 72, 640),
    ]
    assert [text for _, text in read_chunks(write_manual([page]))] == [
        "Option: --max-queue | Default: 2048 | Meaning: The limit of waiting requests\n"
        "Option: --host | Meaning: The address",
        f"{FULL_LINE} a day.",
    ]


def test_long_description_repeats_its_option(write_manual):
    paragraphs = [draw_lines([FULL_LINE, FULL_LINE.lower(), "a day."], 108, 680 - 50 * index) for index in range(6)]
    chunks = read_chunks(write_manual([[draw_text("--reload", 72, 692, "monospace"), *paragraphs]]))
    assert len(chunks) > 1 and all(text.startswith("--reload\nThe server") for _, text in chunks)


def test_underscore_drawn_as_a_rule_is_restored(write_manual):
    page = [draw_text("max", 72, 700), "91.5 700 4 0.4 re f", draw_text("size is 5.", 96, 700)]
    assert read_chunks(write_manual([page]))[0][1] == "max_size is 5."


def test_scanned_encrypted_and_damaged_files_raise_an_error_with_the_cause(write_manual):
    with pytest.raises(DataError, match=r"manual\.pdf: the PDF has no text; if it is scanned"):
        read_chunks(write_manual([["0 0 612 792 re f"]]))
    encryption = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<01> <01>]"
    path = write_manual([draw_section("Queues")], trailer=encryption)
    with pytest.raises(DataError, match=r"manual\.pdf: the PDF is encrypted"):
        read_chunks(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(DataError, match=r"manual\.pdf: the file is damaged"):
        read_chunks(path)


def test_first_chunk_is_yielded_before_all_pages_are_read(write_manual, monkeypatch):
    page_indices, read_page = [], PdfReader.read_page
    monkeypatch.setattr(
        PdfReader, "read_page", lambda self, index: page_indices.append(index) or read_page(self, index)
    )
    next(read_passages(write_manual([draw_section(topic) for topic in TOPICS * 20])))
    assert len(page_indices) < 40


def test_concurrent_reads_return_the_same_chunks(write_manual):
    path = write_manual([draw_section(topic) for topic in TOPICS])
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(read_chunks, [path] * 8)) == [read_chunks(path)] * 8
