"""Turns a PDF into Markdown, with its headings and tables, even if it is only a scan.

    pip install docling-core
    llmbus serve ibm-granite/granite-docling-258M
    python examples/pdf_to_markdown.py report.pdf > report.md

Without a file it draws a page of its own. The model writes DocTags, which docling-core converts.
"""

import io
import sys
from pathlib import Path

import pypdfium2
from docling_core.types.doc.document import DoclingDocument, DocTagsDocument
from PIL import Image, ImageDraw, ImageFont

from llmbus import Client

# The model was trained on these words.
ASKED = [{"role": "user", "content": "Convert this page to docling."}]
TABLE = [("Fruit", "Crates", "Price"), ("Apples", "120", "14.50"), ("Pears", "85", "17.25")]


def sample_pdf() -> bytes:
    page = Image.new("RGB", (1190, 840), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(26)
    pen.text((120, 100), "Harvest report", "black", ImageFont.load_default(48))
    pen.text((120, 200), "The orchard had a dry summer, and picking began early.", "black", font)
    for row, cells in enumerate(TABLE):
        for column, cell in enumerate(cells):
            left, top = 120 + 260 * column, 300 + 60 * row
            pen.rectangle((left, top, left + 260, top + 60), outline="black", width=2)
            pen.text((left + 20, top + 14), cell, "black", font)
    page.save(file := io.BytesIO(), "PDF", resolution=144)
    return file.getvalue()


pdf = Path(sys.argv[1]).read_bytes() if len(sys.argv) > 1 else sample_pdf()
with pypdfium2.PdfDocument(pdf) as document:
    numbers = range(1, len(document) + 1)

doctags = []
with Client(timeout=None) as client:
    # Each page is a request of its own, so that they share batches and workers. The file is sent
    # once. DocTags are special tokens, which a reply leaves out unless it is told to keep them.
    replies = client.map(
        ({"messages": ASKED, "pages": str(number)} for number in numbers),
        files=[pdf],
        skip_special_tokens=False,
        temperature=0,
        max_new_tokens=6000,
    )
    for number, reply in zip(numbers, replies, strict=True):
        if reply.error:
            sys.exit(f"page {number}: {reply.error.message}")
        if reply.finish_reason == "length":
            print(f"page {number} was cut short", file=sys.stderr)
        doctags.append(reply.text)

pages = DocTagsDocument.from_doctags_and_image_pairs(doctags, None)
print(DoclingDocument.load_from_doctags(pages).export_to_markdown())
