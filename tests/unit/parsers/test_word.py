"""Tests of Word parsing, on generated files."""

from zipfile import ZIP_DEFLATED, ZipFile

import docx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import Inches

from foreknow.errors import DataError
from foreknow.parsers import word
from foreknow.parsers.documents import is_document
from tests.support.parsers.chunks import read_chunks


@pytest.fixture
def document():
    return docx.Document()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "handbook.docx"


def test_headings_lists_and_code_keep_their_structure(document, path):
    document.add_heading("Staff Handbook", 0)
    document.add_heading("Remote access", 1)
    document.add_paragraph("To connect:")
    document.add_paragraph("Install the client.", "List Number")
    document.add_paragraph("Sign in.", "List Number")
    document.add_paragraph().add_run("Scripts").bold = True
    for line in ("if ready:", "    connect()"):
        document.add_paragraph().add_run(line).font.name = "Consolas"
    document.add_heading("Leave", 1)
    document.add_paragraph("Holiday: 27 days", "List Bullet")
    document.save(path)
    assert read_chunks(path) == [
        ("Staff Handbook: Remote access", "To connect:\n\n1. Install the client.\n2. Sign in."),
        ("Staff Handbook: Remote access: Scripts", "```\nif ready:\n    connect()\n```"),
        ("Staff Handbook: Leave", "- Holiday: 27 days"),
    ]


def test_indented_description_repeats_its_term(document, path):
    document.add_paragraph("Parental leave")
    for _ in range(2):
        document.add_paragraph("It is paid in full. " * 20).paragraph_format.left_indent = Inches(0.5)
    document.save(path)
    assert [text[:20] for _, text in read_chunks(path)] == ["Parental leave\nIt is"] * 2


def test_table_rows_keep_the_header_and_merged_cells(document, path):
    table = document.add_table(3, 3)
    rows = [["Region", "City", "Limit"], ["North", "Leeds", "90"], ["", "York", "80"]]
    for row, texts in zip(table.rows, rows, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    document.save(path)
    expected = "Region: North | City: Leeds | Limit: 90\nRegion: North | City: York | Limit: 80"
    assert read_chunks(path) == [("handbook", expected)]


def test_tracked_changes_are_accepted_and_comments_and_hidden_text_are_dropped(document, path):
    paragraph = document.add_paragraph("The limit is ")
    for markup in (
        "<w:del {}><w:r><w:delText>20</w:delText></w:r></w:del>",
        "<w:moveFrom {}><w:r><w:t>25</w:t></w:r></w:moveFrom>",
        "<w:ins {}><w:r><w:t>30</w:t></w:r></w:ins>",
    ):
        paragraph._p.append(parse_xml(markup.format(nsdecls("w"))))
    paragraph.add_run(" (draft)").font.hidden = True
    document.add_comment(paragraph.runs[0], "Should this be 40?")
    document.save(path)
    assert read_chunks(path) == [("handbook", "The limit is 30")]


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [(b"", "is empty"), (b"PK\x03\x04 truncated", "is damaged"), (b"\xd0\xcf\x11\xe0" + bytes(99), "is encrypted")],
)
def test_unreadable_file_raises_an_error_with_the_cause(path, data, expected_message):
    path.write_bytes(data)
    with pytest.raises(DataError, match=rf"handbook\.docx: the file {expected_message}"):
        read_chunks(path)


def test_document_without_text_raises_an_error(document, path):
    document.save(path)
    with pytest.raises(DataError, match="has no text"):
        read_chunks(path)


def test_archive_that_expands_beyond_the_limit_is_rejected(path, monkeypatch):
    monkeypatch.setattr(word, "_MAX_XML_MEGABYTES", 1)
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", bytes(2**20 + 1))
    with pytest.raises(DataError, match="exceeds the limit of 1 MiB"):
        read_chunks(path)


def test_lock_file_is_not_a_document(path):
    assert is_document(path) and not is_document(path.with_name("~$ndbook.docx"))


def test_text_that_a_style_hides_is_dropped(document, path):
    document.styles.add_style("Internal", WD_STYLE_TYPE.PARAGRAPH).font.hidden = True
    document.styles.add_style("Draft", WD_STYLE_TYPE.PARAGRAPH).base_style = document.styles["Internal"]
    document.styles.add_style("Remark", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    document.add_paragraph("x", "Draft").add_run("First.").font.hidden = False
    document.add_paragraph("Second.").add_run("x", "Remark")
    document.save(path)
    assert read_chunks(path) == [("handbook", "First.\n\nSecond.")]


def test_double_strikethrough_is_marked_as_deleted(document, path):
    document.add_paragraph("Price: ").add_run("10").font.double_strike = True
    document.save(path)
    assert read_chunks(path) == [("handbook", "Price: ~~10~~")]


def test_paragraphs_of_a_text_box_are_separate_lines(document, path):
    content = "".join(f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>" for text in ("Room 5", "10 seats"))
    text_box = parse_xml(f"<w:r {nsdecls('w')}><w:pict><w:txbxContent>{content}</w:txbxContent></w:pict></w:r>")
    document.add_paragraph("Floor 1")._p.append(text_box)
    document.save(path)
    assert read_chunks(path) == [("handbook", "Floor 1\nRoom 5\n10 seats")]
