import json
import runpy

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.models import SMOL, reference, reference_logprobs
from tests.support.workers import ROOT


@pytest.fixture
def run(smol, monkeypatch, capsys):
    monkeypatch.setenv("LLMBUS_REDIS_URL", smol.url)
    monkeypatch.setenv("LLMBUS_QUEUE", smol.queue)

    def run(name):
        return runpy.run_path(ROOT / "examples" / name), capsys.readouterr().out.splitlines()

    return run


@pytest.mark.extended
def test_the_ticket_classifier(run):
    example, lines = run("classify_tickets.py")
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), reference(SMOL)
    for ticket, line in zip(example["TICKETS"], lines, strict=True):
        messages = example["question"](ticket)
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        scores = [
            reference_logprobs(model, prompt + tokenizer.encode(label))[len(prompt) - 1 :].sum()
            for label in example["LABELS"]
        ]
        share, likeliest = torch.stack(scores).softmax(0).max(0)
        label, percent, text = line.split(maxsplit=2)
        assert (label, text) == (example["LABELS"][likeliest], ticket)
        assert int(percent.rstrip("%")) == pytest.approx(100 * float(share), abs=0.6)


def test_the_json_extractor(run):
    _, [line] = run("extract_json.py")
    assert json.loads(line) == {"name": "Maria", "age": 34, "city": "Lisbon"}
