"""Turns a folder of scanned receipts into a table, with a row for each image or page.

    llmbus serve HuggingFaceTB/SmolVLM-256M-Instruct --temperature 0
    python examples/read_receipts.py

This draws three receipts into a temporary folder, and runs the one command that your own need:

    llmbus batch scans/ -o out.csv --json-schema examples/receipt.json
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SCHEMA = Path(__file__).with_name("receipt.json")
LINE = "{file:<13}{page:<3}{store_name:<20}{date:<12}{total:>7}  {error}"


def receipt(shop: str, date: str, prices: dict[str, float]) -> Image.Image:
    paper = Image.new("RGB", (512, 512), "white")
    pen, font = ImageDraw.Draw(paper), ImageFont.load_default(30)
    pen.text((256, 50), shop, "black", ImageFont.load_default(44), anchor="mt")
    pen.text((40, 130), f"Date: {date}", "black", font)
    for line, (item, price) in enumerate([*prices.items(), ("TOTAL", sum(prices.values()))]):
        pen.text((40, 220 + 60 * line), item, "black", font)
        pen.text((472, 220 + 60 * line), f"{price:.2f}", "black", font, anchor="ra")
    return paper


def draw_scans(folder: Path) -> None:
    """Saves a photo, and a PDF of two pages."""
    folder.mkdir()
    receipt("Corner Bakery", "2025-03-14", {"Bread": 3.2, "Coffee": 2.5}).save(folder / "photo.jpg")
    first = receipt("Green Market", "2025-04-02", {"Apples": 4.1, "Cheese": 8.25})
    second = receipt("City Books", "2025-04-19", {"Atlas": 24.0, "Pencil": 1.9})
    first.save(folder / "scanner.pdf", save_all=True, append_images=[second], resolution=144)


with tempfile.TemporaryDirectory() as temporary:
    scans, table = Path(temporary, "scans"), Path(temporary, "out.csv")
    draw_scans(scans)
    command = "batch", scans, "-o", table, "--json-schema", SCHEMA
    status = subprocess.run([sys.executable, "-m", "llmbus.cli", *command], check=False).returncode
    if table.exists():
        with table.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                print(LINE.format_map(row))
    sys.exit(status)
