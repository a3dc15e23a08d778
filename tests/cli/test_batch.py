import csv
import io
import json
import signal
from collections import Counter

import pytest

from llmbus.cli.batch.rows import Rows
from llmbus.protocol import LlmbusError
from tests.support.commands import at_terminal, llmbus, running
from tests.support.scripted import last_user_text, obey, scripted
from tests.support.servers import wait_until
from tests.support.workers import thread_worker

TABLE = 'id,text\n1,"café, au lait"\n2,"two\nlines"\n'
TEXTS = ["café, au lait", "two\nlines"]
OBJECTS = [{"text": text} for text in TEXTS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


@pytest.fixture(scope="module")
def bus(server):
    with thread_worker(server.url, load=scripted()) as bus:
        yield bus


def read(data, name):
    return list(Rows(io.BytesIO(data.encode() if isinstance(data, str) else data), name, ["text"]))


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", TABLE),
        *(("a.csv", TABLE.encode(e)) for e in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        *(("a.CSV", TABLE.replace("\n", end)) for end in ("\r\n", "\r")),
        ("a.csv", 'sep=;\nid;text\n1;café, au lait\n2;"two\nlines"'),
        ("a.tsv", 'id\ttext\n1\tcafé, au lait\n2\t"two\nlines"\n'),
        ("a.csv", "Report for May,\n\n" + TABLE + ",\n\n"),
        ("a.csv", 'id, text,\n1, "café, au lait",\nid, text,\n2, "two\nlines" \n'),
        ("a.csv", 'text\ncafé, au lait\n"two\nlines"\n'),
        ("a.jsonl", JSON_LINES),
        ("piped", "\n" + JSON_LINES.replace("\n", "\r\n\r\n")),
        ("a.json", json.dumps(OBJECTS)),
        ("piped", json.dumps(OBJECTS, indent=2).encode("utf-16")),
        ("a.jsonl", "\n".join(json.dumps(row, indent=1) for row in OBJECTS)),
    ],
)
def test_files_as_people_save_them(name, data):
    assert [(row.fields["text"], row.problem) for row in read(data, name)] == [
        (text, None) for text in TEXTS
    ]


@pytest.mark.parametrize(
    ("name", "data", "bad_line"),
    [
        ("a.csv", 'id,text\n1,é\n2,"never closed\n3,b\n', 3),
        ("a.csv", "id,text\n1,é\n2,one,too many\n3,b\n", 3),
        ("a.jsonl", '{"text": "é"}\n\n{"text": \n"b"\n', 3),
        ("a.jsonl", '{"text": "é"}\n' + "[" * 100_000 + '\n"b"\n', 2),
        ("a.txt", "é\n".encode() + b"\xff\nb\n", 2),
        ("a.txt", "é\n" + "x" * (9 << 20) + "\nb\n", 2),
    ],
    ids=range(6),
)
def test_a_bad_row_fails_alone(name, data, bad_line):
    first, bad, last = read(data, name)
    assert (first.fields["text"], last.fields["text"]) == ("é", "b")
    assert (bad.line, last.line) == (bad_line, bad_line + 1)
    assert (first.problem, last.problem, bool(bad.problem)) == (None, None, True)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"PK\x03\x04", "save it as CSV"),
        ("id,review\n1,a\n", "seem to be id, review"),
        ("text,Text\na,b\n", "two columns"),
    ],
)
def test_unusable_files_are_explained(data, problem):
    with pytest.raises(LlmbusError, match=problem):
        read(data, "a.csv")


def test_rows_are_requests_and_keep_their_order(bus, tmp_path):
    rows = [
        {"text": "slow 30", "id": 7, "label": "x"},
        {"text": "count 9", "max_tokens": 3},
        {"text": "hi", "temperature": -1},
        {"question": "hi"},
        {"messages": [{"role": "user", "content": "say m"}], "id": 7},
        {"Text": "RESET"},
    ]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, rows)))
    done = llmbus("batch", source, "-o", out, bus=bus)
    assert done.returncode == 3
    assert "line 3: temperature must be" in done.stderr
    assert "line 4: the row has no text, only question" in done.stderr
    assert [record["input"] for record in records(out)] == rows
    assert [record["text"][:5] for record in records(out)] == ["0 1 2", "0 1", "", "", "m", "RESET"]
    assert sorted(tmp_path.iterdir()) == [source, out]

    for target, problem in [(out, "pass --overwrite"), (source, "would replace the input")]:
        before = target.read_bytes()
        assert problem in llmbus("batch", source, "-o", target, bus=bus).stderr
        assert target.read_bytes() == before


def test_a_pattern_over_columns_leaves_values_as_text(bus):
    table = "First Name,Note\nAda,{first name} {0.__class__}\n"
    pattern = '{first_name}: {note} {{x}} {"a": 1}'
    done = llmbus("batch", "-", "--prompt", pattern, bus=bus, stdin=table)
    assert json.loads(done.stdout)["text"] == 'Ada: {first name} {0.__class__} {x} {"a": 1}'


def test_no_cell_becomes_a_formula(bus, tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\n=1", "＝1"]
    safe = ["-2.5", "a=b", 'x","=1', "é"]
    out = tmp_path / "out.csv"
    lines = "\n".join(json.dumps({"text": text, "=name": 1}) for text in risky + safe)
    assert llmbus("batch", "-", "-o", out, bus=bus, stdin=lines).returncode == 0
    with out.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["line", "text", "'=name", "reply", "finish_reason", "error"]
    for column in ("text", "reply"):
        assert [row[column] for row in rows] == [f"'{text}" for text in risky] + safe


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes_without_redoing_or_losing_rows(start, tmp_path, number):
    computed = Counter()

    def counting(prompt):
        computed[last_user_text(prompt)] += 1
        return obey(prompt)

    bus = start("--max-new-tokens", 15_000, load=scripted(counting))
    texts = [*map(str, range(10)), "slow 3000", *map(str, range(11, 60))]
    source, out = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("\n".join(texts))
    command = "batch", source, "-o", out, "--concurrency", 4
    with running(*command, bus=bus) as process:
        wait_until(lambda: "20" in computed and out.read_bytes().count(b"\n") == 10)
        assert "another batch" in llmbus(*command, bus=bus).stderr
        process.send_signal(number)
        assert process.wait() != 0
    with out.open("ab") as file:
        file.write(b'{"line": 11, "torn')
    assert "other input or options" in llmbus(*command, "--seed", 1, bus=bus).stderr

    run = json.loads(out.with_name("out.jsonl.resume").read_text())["run"]
    bus.submit(op="cancel", id=f"{run}-10")  # the row that held it up
    done = llmbus(*command, bus=bus)
    assert (done.returncode, "after row 10 of 60" in done.stderr) == (0, True)
    assert [record["input"]["text"] for record in records(out)] == texts
    assert [record["text"] for record in records(out)][11:] == texts[11:]
    assert computed == Counter(texts)


def test_a_full_queue_fails_no_row(start):
    bus = start("--max-batch", 1, "--max-waiting", 1)
    done = llmbus("batch", "-", bus=bus, stdin="slow 3\n" * 12)
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == ["0 1 2"] * 12


def test_a_progress_bar_at_a_terminal(bus, tmp_path):
    (source := tmp_path / "in.txt").write_text("a\nb\nc\n")
    options = {"bus": bus, "variables": {"TERM": "xterm"}}
    with at_terminal("batch", source, "-o", tmp_path / "out", **options) as terminal:
        assert "3/3" in terminal.expect("3 rows answered")
