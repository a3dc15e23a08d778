import csv
import io
import json
import signal
from collections import Counter

import pytest

from llmbus.client.batch.rows import TextRows
from llmbus.client.raw import RawClient
from llmbus.protocol import LlmbusError
from tests.support.commands import at_terminal, running
from tests.support.commands import llmbus_here as llmbus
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


def read(data, name, encoding=None):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    return list(TextRows(file, name, ["text"], encoding=encoding))


def replies_of(bus, run=""):
    return bus.redis.keys(bus.key(f"reply:{run}*"))


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", TABLE),
        *(("a.csv", TABLE.encode(e)) for e in ("utf-8-sig", "utf-16", "utf-16-be")),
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
    first, bad, last = read(data, name, "utf-8")
    assert (first.fields["text"], last.fields["text"]) == ("é", "b")
    assert (bad.line, last.line) == (bad_line, bad_line + 1)
    assert (first.problem, last.problem, bool(bad.problem)) == (None, None, True)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"%PDF-1.7\n", "not text, but application/pdf"),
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
    assert list(rows[0]) == [
        "line",
        "text",
        "'=name",
        "reply",
        "finish_reason",
        "error",
        "truncated",
        "warnings",
    ]
    for column in ("text", "reply"):
        assert [row[column] for row in rows] == [f"'{text}" for text in risky] + safe


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.extended), signal.SIGKILL]
)
def test_it_resumes_without_redoing_or_losing_rows(start, tmp_path, number):
    computed = Counter()

    def counting(prompt):
        computed[last_user_text(prompt)] += 1
        return obey(prompt)

    bus = start("--max-new-tokens", 15_000, load=scripted(counting))
    texts = [*map(str, range(10)), "slow 3000", *map(str, range(11, 60))]
    source, out = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("\n".join(texts))
    command, note = ("batch", source, "-o", out, "--concurrency", 4), tmp_path / "out.jsonl.resume"
    with running(*command, bus=bus) as process:
        wait_until(lambda: "20" in computed and json.loads(note.read_text())["rows"] == 10)
        assert "another batch" in llmbus(*command, bus=bus).stderr
        process.send_signal(number)
        assert process.wait() != 0
    with out.open("ab") as file:
        file.write(b'{"line": 11, "torn')
    assert "other input or options" in llmbus(*command, "--seed", 1, bus=bus).stderr

    run = json.loads(note.read_text())["run"]
    bus.submit(op="cancel", id=f"{run}-10")  # the row that held it up
    done = llmbus(*command, bus=bus)
    assert (done.returncode, "after row 10 of 60" in done.stderr) == (3, True)
    assert "59 rows answered, 0 failed, 1 cancelled" in done.stderr
    assert [record["input"]["text"] for record in records(out)] == texts
    assert [record["text"] for record in records(out)][11:] == texts[11:]
    assert computed == Counter(texts)
    wait_until(lambda: not replies_of(bus, run))


def test_a_full_queue_fails_no_row(start):
    bus = start("--max-batch", 1, "--max-waiting", 1)
    done = llmbus("batch", "-", bus=bus, stdin="slow 3\n" * 12)
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == ["0 1 2"] * 12
    assert replies_of(bus) == []  # the refusals are gone too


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
        ("Łódź", "cp1250"),
        ("Да", "cp1251"),
        ("mañana niño", "cp1252"),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [
                ("İstanbul'da ığüş", "cp1254"),
                ("Rīga ļoti šķ", "cp1257"),
                ("我的订单还没有到，请问怎么退款", "gb18030"),
                ("注文がまだ届きません。返金してください", "cp932"),
                *((text, "cp1252") for text in ("It’s £5", "naïve", "Smørrebrød")),
            ]
        ),
    ],
)
def test_a_code_page_is_never_guessed(text, encoding):
    data = f"text\n{text}\n".encode(encoding)
    with pytest.raises(LlmbusError, match=f"pass the --encoding that reads right.* {encoding} "):
        read(data, "a.csv")
    with pytest.raises(LlmbusError, match="is not UTF-8"):
        read(b"plain\n" * 50_000 + data, "a.txt")
    assert read(data, "a.csv", encoding)[0].fields == {"text": text}


@pytest.mark.parametrize(
    "text",
    ["a+b-c ~{ab~}", "+AGE-+AGI- +ZeVnLIqe-", "\x1b[31mré\x1b[0m", "# coding: latin-1", "Да"],
)
@pytest.mark.parametrize("before", [0, 10_922, pytest.param(50_000, marks=pytest.mark.extended)])
def test_utf_8_is_read_whatever_it_resembles(text, before):
    assert read("plain\n" * before + text + "\n", "a.txt")[-1].fields == {"text": text}


def test_utf_8_is_read_when_its_first_character_lies_across_two_blocks():
    assert read("a" * 65_532 + "\nit’s\n", "a.txt")[-1].fields == {"text": "it’s"}


def test_damage_in_utf_16_fails_its_row():
    data = "one\ntwo \ud800.\nthree\n".encode("utf-16", "surrogatepass")
    assert [bool(row.problem) for row in read(data, "a.txt", "utf-16")] == [False, True, False]


@pytest.mark.parametrize("command", [["batch", "-"], ["ask"], ["chat"]], ids=str)
def test_every_command_takes_an_encoding_and_refuses_what_is_not_text(bus, command):
    data, wave = "Łódź\n".encode("cp1250"), b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0" + b"a\0" * 99
    refused = llmbus(*command, bus=bus, stdin=data)
    assert (refused.returncode, refused.stdout, "--encoding" in refused.stderr) == (1, "", True)
    assert "Łódź" in llmbus(*command, "--encoding", "cp1250", bus=bus, stdin=data).stdout
    for other in wave, b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)):
        refused = llmbus(*command, bus=bus, stdin=other)
        assert (refused.returncode, refused.stdout, "not text" in refused.stderr) == (1, "", True)


def test_a_row_is_cut_only_on_request_and_the_table_says_so(start, tmp_path):
    bus = start("--max-context", 128, load=scripted(lambda _: "ok"))
    command, lines = ("batch", "-", "-o", tmp_path / "out.csv"), "hi\n" + "long " * 100
    done = llmbus(*command, bus=bus, stdin=lines)
    assert (done.returncode, "--truncate" in done.stderr) == (3, True)
    failed = json.loads(llmbus("batch", "-", bus=bus, stdin=lines).stdout.splitlines()[1])
    assert failed["error"]["code"] == "context_overflow"

    done = llmbus(*command, "--retry-failed", "--truncate", bus=bus, stdin=lines)
    assert (done.returncode, "2 rows answered, 0 failed, 1 cut to fit" in done.stderr) == (0, True)
    cut = bus.ask(text=("long " * 100).strip(), truncate=True)["truncated"]
    assert [row["truncated"] for row in table(tmp_path / "out.csv")] == ["", str(cut)]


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
    assert len(header) == len(set(header)) == 14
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
    assert (list(tmp_path.iterdir()), replies_of(bus)) == ([], [])


def test_a_label_takes_one_request_and_the_summary_counts_each(smol, tmp_path, monkeypatch):
    questions = [f"What is the capital of {land}?" for land in ("France", "Italy", "France")]
    labels, asked, answer = ["Rome", "Paris", "=Oslo"], [], RawClient.answer
    monkeypatch.setattr(RawClient, "answer", lambda *given: asked.append(given) or answer(*given))
    flags = "-o", tmp_path / "out.csv", "--choices", *labels
    done = llmbus("batch", "-", *flags, bus=smol, stdin="\n".join(questions))
    assert done.stderr == "3 rows answered, 0 failed\n  2  Paris\n  1  Rome\n  0  =Oslo\n"
    assert len(asked) == 3
    row = table(tmp_path / "out.csv")[1]
    found = json.loads(row["probabilities"])
    alone = smol.ask(text=questions[1], choices=labels)
    assert found == pytest.approx(alone["probabilities"], abs=1e-3)
    assert (row["reply"], float(row["probability"])) == ("Rome", max(found.values()))


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_warnings_reach_the_output_and_the_terminal(smol, tmp_path, name):
    schema = {"type": "string", "format": "phone", "maxLength": 1}
    rows = [{"json_schema": schema}, {"choices": ["a"], "max_token": 3, "label": "x", "id": 1}]
    lines = "\n".join(json.dumps({"text": "Hi"} | row) for row in rows)
    done = llmbus("batch", "-", "-o", out := tmp_path / name, bus=smol, stdin=lines)
    first, second = (str(row["warnings"]) for row in (table if "csv" in name else records)(out))
    assert "phone" in first and "label" not in second
    assert '"max_token" is no field, so it was only copied; did you mean "max_tokens"?' in second
    for said in "line 1: warning:", "line 2: warning:", "2 with warnings":
        assert said in done.stderr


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
