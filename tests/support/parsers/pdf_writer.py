"""Writes small PDF files with positioned text."""

_FONT_NAMES = {"regular": "Helvetica", "bold": "Helvetica-Bold", "monospace": "Courier"}


def draw_text(text, x, y, font="regular", size=10):
    """Return the content stream operators that draw `text` with its baseline starting at (`x`, `y`)."""
    return f"BT /{font} {size} Tf {x} {y} Td <{text.encode('cp1252').hex()}> Tj ET"


def draw_lines(lines, x, y, font="regular"):
    """Return the operators that draw `lines` 12 points apart."""
    return "\n".join(draw_text(line, x, y - 12 * index, font) for index, line in enumerate(lines))


def write_pdf(path, pages, bookmarks=(), trailer=""):
    """Write a US Letter PDF. A page is a list of operator strings, and a bookmark is (title, page index, y)."""
    fonts = " ".join(
        f"/{key} << /Type /Font /Subtype /Type1 /BaseFont /{name} /Encoding /WinAnsiEncoding >>"
        for key, name in _FONT_NAMES.items()
    )
    outline_id = 3 + 2 * len(pages)
    page_references = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R /Outlines {outline_id} 0 R >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{page_references}] /MediaBox [0 0 612 792] >>",
    ]
    for index, page in enumerate(pages):
        content = "\n".join(page)
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /Contents {4 + 2 * index} 0 R /Resources << /Font << {fonts} >> >> >>"
        )
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    objects.append(f"<< /First {outline_id + 1} 0 R >>" if bookmarks else "<< >>")
    for number, (title, page_index, y) in enumerate(bookmarks, 1):
        next_entry = f"/Next {outline_id + number + 1} 0 R" if number < len(bookmarks) else ""
        objects.append(f"<< /Title ({title}) /Dest [{3 + 2 * page_index} 0 R /XYZ 0 {y} 0] {next_entry} >>")
    data, offsets = "%PDF-1.4\n", ""
    for number, source in enumerate(objects, 1):
        offsets += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{source}\nendobj\n"
    size = len(objects) + 1
    data += (
        f"xref\n0 {size}\n0000000000 65535 f \n{offsets}"
        f"trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\nstartxref\n{len(data)}\n%%EOF"
    )
    path.write_bytes(data.encode("ascii"))
    return path
