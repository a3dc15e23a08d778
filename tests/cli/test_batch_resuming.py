"""What a stopped batch leaves on disk and in Redis, and what the next start makes of it."""

import csv
import json
from collections import Counter
from contextlib import contextmanager

import openpyxl
import pytest

from llmbus.cli.batch.output_file import OutputFile
from llmbus.client.raw import RawClient
from llmbus.protocol import LlmbusError
from tests.support.commands import llmbus_here as llmbus
from tests.support.encoders import save_encoder
from tests.support.releases import Release
from tests.support.scripted import last_user_text, obey, scripted
from tests.support.servers import wait_until
from tests.support.workers import thread_worker

# This is the release's own command, which dies as in a kill when it is to write one row too many.
DYING = """
import os, sys
from llmbus.cli import main
from llmbus.cli.batch.results import Results

def write(self, *given, write=Results.write, **options):
    if self.point.rows == int(sys.argv[1]):
        os._exit(0)
    write(self, *given, **options)

Results.write = write
main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release("1d43226", tmp_path_factory.mktemp("release"))


def begin_in(release, rows, *command, bus):
    release.run(DYING, *map(str, (rows, *command, "--redis-url", bus.url, "--queue", bus.queue)))


@contextmanager
def stopping(after, *, forgets=True):
    """A batch fails at that row. Unless it `forgets`, it is as if killed just after its note."""
    write = OutputFile.write

    def write_until(self, *given, **options):
        if self.point.rows == after:
            raise LlmbusError("stopped by the test")
        write(self, *given, **options)

    async def die(*_):
        raise OSError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputFile, "write", write_until)
        if not forgets:
            patch.setattr(RawClient, "forget", die)
            patch.setattr("llmbus.cli.batch.job._SAVE_SECONDS", 600)
        yield


def rows_of(path):
    if path.suffix == ".jsonl":
        found = map(json.loads, path.read_bytes().splitlines())
        return [record | {"reply": record["text"]} for record in found]
    if path.suffix == ".csv":
        return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    names, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(names, row, strict=True)) for row in rows]


def replies_of_rows(bus):
    """Other requests have no dash in their ids."""
    wait_until(lambda: not bus.redis.xlen(bus.key("requests")))
    return set(bus.redis.keys(bus.key("reply:" + "?" * 16 + "-*")))


@pytest.fixture
def counting(start):
    def counting(*flags):
        def script(prompt):
            bus.computed[last_user_text(prompt)] += 1
            return obey(prompt)

        bus = start(*flags, load=scripted(script))
        bus.computed = Counter()
        return bus

    return counting


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.txt").write_text("".join(f"{n:03}\n" for n in range(8)))
    return path


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.xlsx"])
@pytest.mark.parametrize("forgets", [True, False])
def test_each_row_is_computed_once_and_leaves_nothing(counting, source, name, forgets):
    bus, out = counting(), source.with_name(name)
    with stopping(3, forgets=forgets):
        assert "stopped after row 3 of 8" in llmbus("batch", source, "-o", out, bus=bus).stderr
    assert len(replies_of_rows(bus)) == (5 if forgets else 8)
    done = llmbus("batch", source, "-o", out, bus=bus)
    assert done.stderr == "going on after row 3 of 8\n8 rows answered, 0 failed\n"
    assert [row["reply"] for row in rows_of(out)] == source.read_text().split()
    assert bus.computed == Counter(source.read_text().split())
    assert (replies_of_rows(bus), sorted(out.parent.iterdir())) == (set(), [source, out])


def test_the_refusals_of_a_killed_batch_are_deleted(counting, source):
    bus, out = counting("--max-batch", 1, "--max-waiting", 1), source.with_name("out.csv")
    source.write_text("slow 2\n" * 5)
    with stopping(4, forgets=False):
        llmbus("batch", source, "-o", out, bus=bus)
    assert len(replies_of_rows(bus)) > 5
    assert llmbus("batch", source, "-o", out, bus=bus).returncode == 0
    assert (replies_of_rows(bus), bus.computed) == (set(), {"slow 2": 5})


def test_replies_go_while_it_runs_but_only_once_their_rows_are_saved(counting, source, monkeypatch):
    bus, note, forget, seen = counting(), source.with_name("out.resume"), RawClient.forget, []

    async def checked(self, *ids):
        assert all(int(each.split("-")[1]) < json.loads(note.read_text())["rows"] for each in ids)
        await forget(self, *ids)
        seen.extend(ids)
        if len(seen) == 8:
            bus.submit(op="cancel", id=seen[0].replace("-0", "-8"))

    monkeypatch.setattr(RawClient, "forget", checked)
    source.write_text(source.read_text() + "slow 3000\n")
    done = llmbus("batch", source, "-o", note.with_suffix(""), "--max-new-tokens", 15_000, bus=bus)
    assert "8 rows answered, 0 failed, 1 cancelled" in done.stderr


def test_a_batch_that_cannot_go_on_leaves_nothing(counting, source):
    bus, command = counting(), ("batch", source, "-o", source.with_name("out.csv"))
    with stopping(3):
        llmbus("batch", source, bus=bus)
        assert replies_of_rows(bus) == set()
        llmbus(*command, bus=bus)
    assert llmbus(*command, "--overwrite", "--seed", 1, bus=bus).returncode == 0
    assert replies_of_rows(bus) == set()


def test_a_note_of_a_newer_format_is_refused(counting, source):
    bus, out = counting(), source.with_name("out.csv")
    with stopping(3):
        llmbus("batch", source, "-o", out, bus=bus)
    note, before = source.with_name("out.csv.resume"), out.read_bytes()
    note.write_text(json.dumps(json.loads(note.read_text()) | {"format": 3, "rows": "new"}))
    assert "from a newer llmbus" in llmbus("batch", source, "-o", out, bus=bus).stderr
    assert out.read_bytes() == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("redoes", [False, True])
def test_a_batch_of_the_release_goes_on(release, counting, source, name, redoes):
    bus, command = counting(), ("batch", source, "-o", out := source.with_name(name))
    if redoes:
        begin_in(release, 99, *command, "--max-new-tokens", 1, bus=bus)
        command += ("--retry-failed",)
    before = replies_of_rows(bus)
    begin_in(release, 3, *command, bus=bus)
    assert "going on after row 3 of 8\n8 rows answered" in llmbus(*command, bus=bus).stderr
    assert [row["reply"] for row in rows_of(out)] == source.read_text().split()
    assert set(bus.computed.values()) == {1 + redoes}
    assert (replies_of_rows(bus), sorted(out.parent.iterdir())) == (before, [source, out])


def test_the_releases_guess_of_an_encoding_is_checked(release, counting, source):
    bus, command = counting(), ("batch", source, "-o", out := source.with_name("out.csv"))
    source.write_bytes("mañana niño\nSmørrebrød\n".encode("cp1252"))
    begin_in(release, 1, *command, bus=bus)
    assert "cp1252 " in llmbus(*command, bus=bus).stderr
    assert "another row for line 1" in llmbus(*command, "--encoding", "cp1250", bus=bus).stderr
    assert llmbus(*command, "--encoding", "cp1252", bus=bus).returncode == 0
    assert [row["reply"] for row in rows_of(out)] == ["mañana niño", "Smørrebrød"]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_labels_are_counted_over_every_start_and_release(release, smol, source, name):
    lands = "France", "Italy", "France", "France"
    source.write_text("".join(f"What is the capital of {land}?\n" for land in lands))
    command = "batch", source, "-o", (out := source.with_name(name)), "--choices", "Rome", "Paris"
    before = replies_of_rows(smol)
    begin_in(release, 1, *command, bus=smol)
    with stopping(2):
        llmbus(*command, bus=smol)
    assert llmbus(*command, bus=smol).stderr.endswith("0 failed\n  3  Paris\n  1  Rome\n")
    assert [float(row["probability"]) > 0.5 for row in rows_of(out)] == [True] * 4
    assert replies_of_rows(smol) == before


@pytest.fixture(scope="module")
def embedders(server, tmp_path_factory):
    folders = [
        save_encoder(tmp_path_factory.mktemp("bert"), "bert", num_hidden_layers=n) for n in (1, 2)
    ]
    with (
        thread_worker(server.url, folders[0], "--device", "cpu") as one,
        thread_worker(server.url, folders[1], "--device", "cpu") as other,
    ):
        yield one, other


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.xlsx"])
def test_an_output_has_one_vector_space(embedders, source, name):
    one, other = embedders
    source.write_text("cat\n" * 4 + "long " * 400)
    command = "batch", source, "-o", (out := source.with_name(name)), "--op", "embed"
    with stopping(2):
        llmbus(*command, bus=one)
    one.redis.delete(*replies_of_rows(one))  # as if they had expired
    assert "line 3 is now embedded by another model" in llmbus(*command, bus=other).stderr
    assert "4 rows answered, 1 failed" in llmbus(*command, bus=one).stderr
    command += "--retry-failed", "--truncate"
    assert "line 5 is now embedded by another model" in llmbus(*command, bus=other).stderr
    assert "5 rows answered, 0 failed, 1 cut to fit" in llmbus(*command, bus=one).stderr
    space = one.ask(op="embed", input="cat")["vector_space"]
    assert [row["vector_space"] for row in rows_of(out)] == [space] * 5
    assert replies_of_rows(one) | replies_of_rows(other) == set()


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_the_releases_embeddings_show_their_space_by_a_vector(release, embedders, source, name):
    one, other = embedders
    command = "batch", source, "-o", (out := source.with_name(name)), "--op", "embed"
    begin_in(release, 3, *command, bus=one)
    assert "line 1 is now embedded by another model" in llmbus(*command, bus=other).stderr
    assert llmbus(*command, bus=one).returncode == 0
    assert (len(rows_of(out)), replies_of_rows(one)) == (8, set())
