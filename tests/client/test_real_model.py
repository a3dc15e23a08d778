import dataclasses
from typing import Literal

import pydantic
import pytest

from llmbus import Client
from tests.support.commands import examples


@pytest.fixture
def client(smol):
    with Client(smol.url, queue=smol.queue) as client:
        yield client


def test_parse_returns_the_shape_asked_for(client):
    class Answer(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    @dataclasses.dataclass
    class Verdict:
        sure: bool

    assert isinstance(client.parse("What colour is the sky?", Answer), Answer)
    assert isinstance(client.parse("Are you sure?", Verdict), Verdict)
    assert client.parse("Pick a number", {"enum": [3, 4]}) in (3, 4)


def test_score_prefers_the_truth(client):
    paris, cheese = client.score(None, [" Paris", " cheese"], prompt="The capital of France is")
    assert paris.logprob > cheese.logprob


def test_the_manual(smol, monkeypatch, capsys):
    monkeypatch.setenv("LLMBUS_REDIS_URL", smol.url)
    monkeypatch.setenv("LLMBUS_QUEUE", smol.queue)
    names = {"__name__": __name__}
    for example in examples("client.md"):
        exec(example, names)  # noqa: S102
    names["client"].close()
    assert "Paris" in capsys.readouterr().out
