import json
import runpy

import pytest

from tests.support.workers import ROOT


@pytest.fixture
def run(smol, monkeypatch, capsys):
    monkeypatch.setenv("LLMBUS_REDIS_URL", smol.url)
    monkeypatch.setenv("LLMBUS_QUEUE", smol.queue)

    def run(name):
        return runpy.run_path(ROOT / "examples" / name), capsys.readouterr().out.splitlines()

    return run


def test_the_ticket_classifier(run):
    example, (*labelled, confidences) = run("classify_tickets.py")
    assert [line[10:] for line in labelled] == example["TICKETS"]
    assert {line.split()[0] for line in labelled} <= set(example["LABELS"])
    shares = [int(part.split()[1].rstrip("%")) for part in confidences.split(", ")]
    assert sum(shares) == pytest.approx(100, abs=2)


def test_the_json_extractor(run):
    _, [line] = run("extract_json.py")
    assert json.loads(line) == {"name": "Maria", "age": 34, "city": "Lisbon"}
