"""Finds out what models can do and how large they are, without fetching their weights."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import msgspec

from llmbus.protocol import LoadError, StartupError
from llmbus.settings import ModelSettings
from llmbus.supervisor.processes import ChildProcesses


class Survey(msgspec.Struct):
    """A model whose files cannot be read counts as one that generates, and has a `problem`."""

    tasks: tuple[str, ...] = ("generate", "score", "tokenize")
    weight_bytes: int = 0
    adapters: tuple[str, ...] = ()
    problem: str | None = None


def survey(children: ChildProcesses, models: Sequence[ModelSettings], folder: Path) -> list[Survey]:
    """Surveys in a child process, since the hub's library would stay in this one's memory."""
    names = [field.name for field in fields(ModelSettings)]
    asked = msgspec.json.encode([{name: getattr(each, name) for name in names} for each in models])
    command = [sys.executable, "-P", "-m", __name__]
    child = children.start(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    answer, _ = child.communicate(asked)
    if child.returncode:
        cure = "if a module is missing, pip install '.[worker]' in the llmbus checkout"
        raise StartupError(f"looking at the models failed as shown above; {cure}")
    return msgspec.json.decode(answer, type=list[Survey])


def _survey_one(settings: ModelSettings) -> Survey:
    from llmbus.backends.pooling.recipe import find_recipe
    from llmbus.model_files.adapters.registry import named_sources
    from llmbus.model_files.hub import as_load_error, read_json
    from llmbus.model_files.weight_sizes import weight_bytes

    found = Survey()
    try:
        with as_load_error(settings.model):
            found.adapters = tuple(filter(None, named_sources(settings)))
            if (recipe := find_recipe(settings)) and recipe.classifies:
                config = read_json(settings.model, "config.json", settings.revision)
                ranks = (len(config.get("id2label", ())) or config.get("num_labels")) == 1
                found.tasks = ("rerank", "classify") if ranks else ("classify",)
            elif recipe:
                found.tasks = ("embed",)
            share = (settings.bits + 1) / 16 if settings.bits else 1  # The scales take a bit too.
            found.weight_bytes = int(share * weight_bytes(settings.model, settings.revision))
    except LoadError as error:
        found.problem = str(error)
    return found


if __name__ == "__main__":
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    wanted = msgspec.json.decode(sys.stdin.buffer.read(), type=list[ModelSettings])
    sys.stdout.buffer.write(msgspec.json.encode(list(map(_survey_one, wanted))))
