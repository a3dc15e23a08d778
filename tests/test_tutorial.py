"""The tutorial's commands and programs, as they are written, on its own models."""

import csv
import shlex
import sys
from pathlib import Path

import pytest

from llmbus import Client
from tests.support.commands import environment, examples, up
from tests.test_packaging import run


@pytest.mark.extended
def test_the_tutorial_gives_what_it_says(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    _install, start, ask, table, batch = examples("tutorial.md", "sh")
    answer, crash = examples("tutorial.md")

    def output(*command):
        return run(*command, cwd=tmp_path, env=environment(), input="").stdout

    with up(command=shlex.split(start), cwd=tmp_path) as own:
        assert "Paris" in output("sh", "-ec", ask)
        output("sh", "-ec", table + batch)
        with (tmp_path / "labels.csv").open(encoding="utf-8-sig") as file:
            labels = [row["reply"] for row in csv.DictReader(file) if float(row["probability"])]
        assert labels == ["positive", "negative", "positive"]
        assert "shed behind the library" in output("python", "-c", answer)

        # Only a seed is added, so that the story can be compared with an uninterrupted one.
        before, after = output("python", "-c", crash.replace("=120", "=120, seed=1")).split(
            "[killed]"
        )
        assert "has died" in own.log and after
        with Client() as client:
            calm = client.ask("Tell a long story about a lighthouse.", max_new_tokens=120, seed=1)
        assert before + after == calm.text
