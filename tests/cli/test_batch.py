import csv
import io
import json
import math
import signal
from collections import Counter

import pytest

from llmbus.client.batch.rows import Rows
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
        ("a.jsonl", b'"\\u00e9"\n\xff\xfe\n"b"\n', 2),
        ("a.txt", "é\n" + "x" * (9 << 20) + "\nb\n", 2),
    ],
    ids=range(7),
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


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("我的订单还没有到，请问怎么退款", "gbk"),
        ("注文がまだ届きません。返金してください", "shift_jis"),
        ("Мой заказ не пришёл, верните деньги", "cp1251"),
        *[
            (text, "cp1252")
            for text in ("mañana niño", "It’s £5", "naïve", "25°C ½ cup", "Smørrebrød")
        ],
        ("a+b-c ~{ab~} \x1b[0m", "utf-8"),
    ],
)
@pytest.mark.parametrize("before", [0, 5000])
def test_other_encodings_are_read(text, encoding, before):
    data = "".join(["plain\n"] * before + [text]).encode(encoding)
    assert read(data, "a.txt")[-1].fields == {"text": text}


def test_a_guessed_encoding_is_named_and_can_be_overridden(bus):
    data = "Zażółć gęślą jaźń".encode("cp1250")
    assert "encoding" not in llmbus("batch", "-", bus=bus, stdin="plain").stderr
    assert "pass --encoding" in llmbus("batch", "-", bus=bus, stdin=data).stderr
    assert (
        "see --encoding" in llmbus("batch", "-", "--encoding", "utf-16", bus=bus, stdin=data).stderr
    )
    done = llmbus("batch", "-", "--encoding", "cp1250", bus=bus, stdin=data)
    assert (json.loads(done.stdout)["text"], "--encoding" in done.stderr) == (
        "Zażółć gęślą jaźń",
        False,
    )


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_only_the_failed_rows_are_asked_again(start, tmp_path, name):
    computed = Counter()

    def counting(prompt):
        computed[last_user_text(prompt)] += 1
        return obey(prompt)

    bus, source, out = start(load=scripted(counting)), tmp_path / "in.jsonl", tmp_path / name
    texts = ["=1\r\n2", "count 9", "hi", "count 8"]
    source.write_text("\n".join(map(json.dumps, texts)))
    done = llmbus("batch", source, "-o", out, "--max-new-tokens", 8, bus=bus)
    assert (done.returncode, "2 rows answered, 2 failed" in done.stderr) == (3, True)
    assert "line 2: the reply was cut off" in done.stderr

    out.chmod(0o600)
    done = llmbus("batch", source, "-o", out, "--retry-failed", bus=bus)
    assert out.stat().st_mode & 0o777 == 0o600
    assert (done.returncode, "again for 2 of 4" in done.stderr) == (0, True)
    assert [computed[text] for text in texts] == [1, 2, 1, 2]
    assert sorted(tmp_path.iterdir()) == [source, out]
    llmbus("batch", source, "-o", whole := tmp_path / f"whole-{name}", bus=bus)
    assert out.read_bytes() == whole.read_bytes()

    for other, problem in (texts[:3], "more rows"), (texts[::-1], "another row for line 1"):
        source.write_text("\n".join(map(json.dumps, other)))
        assert problem in llmbus("batch", source, "-o", out, "--retry-failed", bus=bus).stderr
        assert out.read_bytes() == whole.read_bytes()


def test_a_row_wins_over_the_flags_and_an_empty_one_is_reported(bus):
    done = llmbus(
        "batch", "-", "--max-new-tokens", 1, bus=bus, stdin='{"text": "hi", "max_tokens": 9}'
    )
    assert (done.returncode, json.loads(done.stdout)["text"]) == (0, "hi")
    done = llmbus("batch", "-", "--prompt", "Label: {note}", bus=bus, stdin="id,note\n1,a\n2, \n")
    assert (done.returncode, "line 3: the row is empty in note" in done.stderr) == (3, True)


def test_an_output_that_is_batched_again_has_distinct_columns(bus, tmp_path):
    (tmp_path / "0.csv").write_text("text,error\nhi,none\n")
    for n in 0, 1:
        flags = "-o", tmp_path / f"{n + 1}.csv", "--prompt", "{text}"
        llmbus("batch", tmp_path / f"{n}.csv", *flags, bus=bus)
    header = (tmp_path / "2.csv").read_text("utf-8-sig").splitlines()[0].split(",")
    assert len(header) == len(set(header)) == 10
    assert table(tmp_path / "2.csv")[0]["input_error"] == "none"


def test_a_dry_run_shows_prompts_and_counts_and_writes_nothing(bus, tmp_path):
    flags = "batch", "-", "-o", tmp_path / "out.csv", "--dry-run", "--system", "Be brief."
    few = llmbus(*flags, bus=bus, stdin="abc\n" * 5).stdout
    prompt = bus.ask(op="tokenize", text="abc", system="Be brief.")
    assert few.count(prompt["text"]) == 3
    assert f"5 rows, {5 * prompt['count']} prompt tokens" in few
    assert (
        f"about {1000 * prompt['count']:,} prompt"
        in llmbus(*flags, bus=bus, stdin="abc\n" * 1000).stdout
    )
    assert list(tmp_path.iterdir()) == []


def test_labels_come_with_their_probability(smol, tmp_path):
    question, labels = "What is the capital of France?", ["Paris", "Paris is it", "Rome"]
    flags = "-o", tmp_path / "out.csv", "--choices", *labels
    assert llmbus("batch", "-", *flags, bus=smol, stdin=question).returncode == 0
    [row], scores = table(tmp_path / "out.csv"), smol.ask(text=question, score=labels)["scores"]
    short, long, other = (math.exp(score["logprob"]) for score in scores)
    shares = [share / (short + other) for share in (short - long, long, other)]
    found = json.loads(row["probabilities"])
    assert found == pytest.approx(dict(zip(labels, shares, strict=True)), rel=1e-3)
    assert float(row["probability"]) == found[row["reply"]]


def test_every_kind_of_result_reaches_a_table(smol, tmp_path):
    fields = {"text": {"const": "Paris"}, "size": {"enum": [-2.5e-9]}, "tags": {"const": ["a"]}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }
    tool = {"function": {"name": "sky", "parameters": {"const": {}}}}
    brief = {"max_new_tokens": 2, "ignore_eos": True}
    asked = [
        {"json_schema": schema},
        {"score": ["Yes"]},
        {"logprobs": 0, "n": 2, **brief},
        {"tools": [tool], "tool_choice": "required"},
        {"json_schema": schema, "max_new_tokens": 4},
        {"json_schema": schema, "stop": "Paris"},
    ]
    lines = "\n".join(json.dumps({"text": "Hi", "name": "x"} | each) for each in asked)
    done = llmbus("batch", "-", "-o", tmp_path / "out.csv", bus=smol, stdin=lines)
    assert (done.returncode, "4 rows answered, 2 failed" in done.stderr) == (3, True)
    typed, scored, sampled, called, cut, stopped = table(tmp_path / "out.csv")
    assert [typed[name] for name in ("text", "reply_text", "tags")] == ["Hi", "Paris", '["a"]']
    assert float(typed["size"]) == -2.5e-9
    assert json.loads(scored["scores"])[0]["text"] == "Yes"
    assert [len(json.loads(sampled[name])) for name in ("reply_logprobs", "outputs")] == [2, 2]
    assert json.loads(called["tool_calls"])[0]["function"]["name"] == "sky"
    assert ("cut off" in cut["error"], "before it was valid" in stopped["error"]) == (True, True)
