"""The commands, with a model that thinks."""

import csv
import json

import pytest

from tests.support.actors import THINKER, Says, acting, tokenizer_for
from tests.support.commands import llmbus_here as llmbus
from tests.support.workers import thread_worker


@pytest.fixture(scope="module")
def bus(server):
    model = Says("Easy.\n</think>\n\nFour.", {"</think>\n\n": "4"})
    with thread_worker(server.url, load=acting(model)) as bus:
        yield bus


def test_a_pipe_gets_the_answer_alone(bus):
    for done in llmbus("ask", "Go", bus=bus), llmbus("chat", stdin="Go\n", bus=bus):
        assert (done.stdout, done.stderr) == ("Four.\n", "[thinking] Easy.\n")
    for flags in (
        ("--reasoning-effort", "none"),
        ("--chat-template-kwargs", '{"enable_thinking": false}'),
    ):
        done = llmbus("ask", "Go", *flags, bus=bus)
        assert (done.stdout, done.stderr) == ("4\n", "")


def test_batch_has_it_in_a_field_or_a_column(bus, tmp_path):
    assert json.loads(llmbus("batch", "-", stdin="Go", bus=bus).stdout)["reasoning"] == "Easy."
    llmbus("batch", "-", "-o", tmp_path / "out.csv", stdin="Go", bus=bus)
    [row] = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (row["reply"], row["reasoning"]) == ("Four.", "Easy.")


def test_templates_names_the_markers_and_the_dialect(bus, tmp_path):
    tokenizer_for(THINKER).save_pretrained(tmp_path)
    offline, live = (
        llmbus("templates", "--model", tmp_path),
        llmbus("templates", "--worker", bus=bus),
    )
    assert offline.stdout == live.stdout and live.stderr in offline.stderr
    assert live.stderr.startswith("reasoning: <think> ... </think>\ntool dialect: tags, as in")


def test_variables_for_the_template_must_be_an_object():
    for text, problem in ("[1]", "a JSON object"), ('{"tools": []}', "cannot replace tools"):
        done = llmbus("serve", "--chat-template-kwargs", text)
        assert done.returncode == 2 and problem in done.stderr
