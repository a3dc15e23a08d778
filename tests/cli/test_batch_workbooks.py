"""`llmbus batch` on .xlsx files."""

import io
import json
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import xlsxwriter

from llmbus.cli.batch.xlsx import writer
from llmbus.cli.batch.xlsx.cell_formats import display_text
from tests.support.commands import llmbus_here as llmbus
from tests.support.scripted import counted, scripted
from tests.support.workers import thread_worker

SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(scope="module")
def bus(server):
    flags = "--max-context", 50_000, "--max-new-tokens", 40_000
    with thread_worker(server.url, *flags, load=scripted()) as bus:
        yield bus


def book_of(**sheets):
    """A cell is a value, or a value and its format. Texts are shared, as Excel stores them."""
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for row, cells in enumerate(rows):
                for column, cell in enumerate(cells):
                    value, code = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.write(row, column, value, book.add_format({"num_format": code}))
    return file.getvalue()


def altered(data, part, change):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == part else old.read(name))
    return file.getvalue()


def replies(done):
    return [json.loads(line)["text"] for line in done.stdout.split("\n")[:-1]]


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (4930123456789, "General", "4930123456789"),
        (0.1 + 0.2, "General", "0.3"),
        (-1e-7, "General", "-0.0000001"),
        (123, "00000", "00123"),
        (0.125, "0.0%", "12.5%"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.##", ".5"),
        (1234567.5, "#,##0.00\\ [$€-407]", "1,234,567.50 €"),
        (-1234.5, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$(1,234.50)"),
        (0, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$-"),
        (-5, "0;[Red]-0", "-5"),
        (1234567, '#,##0,"k"', "1,235k"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (123456789, "000-00-0000", "123-45-6789"),
        (12345, "0.00E+00", "1.23E+04"),
        (1.5, "# ?/?", "1.5"),
        (12, '0 "kg"', "12 kg"),
        (-12, "@", "-12"),
        (True, "General", "TRUE"),
        (date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (date(2024, 3, 1), "dd.mm.yyyy", "01.03.2024"),
        (date(2024, 3, 1), "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "Friday, March 01, 2024"),
        (datetime(2024, 3, 1, 14, 5), "d-mmm-yy h:mm AM/PM;@", "1-Mar-24 2:05 PM"),
        (time(0, 7, 9, 500_000), "mm:ss.0", "07:09.5"),
        (timedelta(hours=36, minutes=5), "[h]:mm:ss", "36:05:00"),
    ],
)
def test_a_value_is_shown_by_its_format(value, code, text):
    assert display_text(value, code) == text


def test_cells_reach_the_prompt_as_a_person_sees_them(bus):
    rows = [
        ["Orders of May"],
        [],
        ["Zip", "Share", "Day", "Note"],
        [(123, "00000"), (0.125, "0.0%"), (date(2024, 3, 1), "dd.mm.yyyy"), "Łódź\r\n_x0041_"],
        [],
        ["00456", 0.1 + 0.2, (45352, 14), None],
    ]
    data = book_of(Notes=[["Read me"]], Orders=rows)
    done = llmbus("batch", "-", "--prompt", "{zip}|{share}|{day}|{note}", bus=bus, stdin=data)
    assert replies(done) == ["00123|12.5%|01.03.2024|Łódź\n_x0041_", "00456|0.3|2024-03-01|"]
    assert [json.loads(line)["line"] for line in done.stdout.splitlines()] == [4, 6]


def test_formats_that_a_workbook_only_numbers(bus):
    data = book_of(S=[["text"], [(45352, 31)], [(0.5, 32)], [(-1234.5, 44)], [(1234.5, 4)]])
    found = replies(llmbus("batch", "-", bus=bus, stdin=data))
    assert found == ["2024-03-01", "12:00:00", "$(1,234.50)", "1,234.50"]


def test_an_old_workbook_is_named(bus):
    done = llmbus("batch", "-", bus=bus, stdin=b"\xd0\xcf\x11\xe0" + bytes(508))
    assert "save it as a plain .xlsx" in done.stderr


def test_no_sheet_is_left_out_unasked(bus):
    data = book_of(May=[["text"], ["a"]], June=[["text"], ["b"]])
    assert "sheets May, June; pass --sheet" in llmbus("batch", "-", bus=bus, stdin=data).stderr
    assert replies(llmbus("batch", "-", "--sheet", "June", bus=bus, stdin=data)) == ["b"]
    assert "only May, June" in llmbus("batch", "-", "--sheet", "July", bus=bus, stdin=data).stderr


def test_a_formula_that_was_never_computed_fails_its_row(bus):
    book = openpyxl.Workbook()
    for cells in ["text", "other"], ["=1+1", "x"], ["a", "=2+2"]:
        book.active.append(cells)
    book.save(file := io.BytesIO())
    done = llmbus("batch", "-", bus=bus, stdin=file.getvalue())
    assert (replies(done), "line 2: the column text has a formula" in done.stderr) == (
        ["", "a"],
        True,
    )


def test_every_text_is_a_text_cell(bus, tmp_path):
    texts = ["00123", "+49301234567", "1E5", "=1+1", "{=A1}", "#N/A", "<r>a</r>", "http://a.b"]
    rows = [{"text": text, "size": 7, "big": 10**18, "max_token": 1} for text in texts]
    lines = "\n".join(map(json.dumps, rows))
    llmbus("batch", "-", "-o", out := tmp_path / "o.xlsx", bus=bus, stdin=lines)
    header, *cells = openpyxl.load_workbook(out).active.rows
    columns = {name.value: column for name, *column in zip(header, *cells, strict=True)}
    for name in "text", "reply":
        assert [(c.value, c.data_type) for c in columns[name]] == [(text, "s") for text in texts]
    assert (columns["size"][0].value, columns["big"][0].value) == (7, str(10**18))
    assert "max_tokens" in columns["warnings"][0].value
    assert list(tmp_path.iterdir()) == [out]


def test_characters_that_xml_forbids_come_back(bus, tmp_path):
    texts = ["a\x00\x07\x1bb", "a\rb", "_x0007_", "a\uffffb🙂"]
    lines = "\n".join(map(json.dumps, texts))
    llmbus("batch", "-", "--format", "jsonl", "-o", tmp_path / "o.xlsx", bus=bus, stdin=lines)
    assert replies(llmbus("batch", tmp_path / "o.xlsx", "--prompt", "{reply}", bus=bus)) == texts


def test_only_the_failed_rows_of_a_workbook_are_asked_again(bus, tmp_path):
    lines = "\n".join(json.dumps({"text": text, "share": 1 / 3}) for text in ("007", "count 9"))
    command = "batch", "-", "-o", (out := tmp_path / "o.xlsx")
    assert llmbus(*command, "--max-new-tokens", 5, bus=bus, stdin=lines).returncode == 3
    assert "pass --overwrite" in llmbus(*command, bus=bus, stdin=lines).stderr
    assert "again for 1 of 2" in llmbus(*command, "--retry-failed", bus=bus, stdin=lines).stderr
    assert [c.value for c in openpyxl.load_workbook(out).active["D"]] == [
        "reply",
        "007",
        counted(9),
    ]
    assert list(tmp_path.iterdir()) == [out]


def test_what_a_sheet_cannot_hold_is_an_error(bus, tmp_path, monkeypatch):
    command = "batch", "-", "-o", (out := tmp_path / "o.xlsx")
    done = llmbus(*command, bus=bus, stdin="a\n" + "🙂" * 16_384)
    assert "line 2: text has 32,768 characters, and a cell holds 32,767; write .csv" in done.stderr
    monkeypatch.setattr(writer, "MOST_ROWS", 2)
    assert "more rows than a sheet's 2" in llmbus(*command, bus=bus, stdin="a\nb\nc").stderr
    assert list(tmp_path.iterdir()) == []

    monkeypatch.setattr(writer, "MOST_CHARACTERS", 100)
    done = llmbus(*command, bus=bus, stdin="count 50\nb")
    assert (done.returncode, "line 1: reply has 139 characters" in done.stderr) == (3, True)
    assert [c.value for c in openpyxl.load_workbook(out).active["C"]] == ["reply", None, "b"]


@pytest.mark.parametrize(
    ("part", "change", "problem"),
    [
        (SHEET, lambda xml: xml + b" " * (17 << 20), "over 200 times its size"),
        (SHEET, lambda xml: xml[:-40], "cannot be read as a workbook"),
        (SHEET, lambda xml: xml.replace(b"?>", b'?><!DOCTYPE a [<!ENTITY b "c">]>'), "Entities"),
        (SHEET, lambda xml: xml.replace(b"<v>1</v>", b"<v>9</v>"), "cannot be read as a workbook"),
        ("[Content_Types].xml", lambda _: b"<Types/>", "cannot be read as a workbook"),
    ],
)
def test_a_bomb_or_a_damaged_workbook_is_refused(bus, part, change, problem):
    done = llmbus("batch", "-", bus=bus, stdin=altered(book_of(S=[["text"], ["a"]]), part, change))
    assert (done.returncode, problem in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("part", [SHEET, "xl/sharedStrings.xml", "xl/styles.xml"])
def test_padding_does_not_let_a_bomb_into_memory(bus, part):
    data = altered(book_of(S=[["text"], ["a"]]), part, lambda xml: xml + b" " * (17 << 20))
    with zipfile.ZipFile(file := io.BytesIO(data), "a") as archive:
        archive.writestr("padding", bytes(1 << 20))
    assert "over 16,777,216 bytes" in llmbus("batch", "-", bus=bus, stdin=file.getvalue()).stderr
