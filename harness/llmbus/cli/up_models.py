"""Reads the models of `llmbus up` from the command line and a TOML file, and names them."""

import argparse
import difflib
import json
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from llmbus.cli.worker_flags import build_parser, read_settings
from llmbus.protocol import LlmbusError
from llmbus.redis.keys import Keys
from llmbus.settings import DEFAULT_QUEUE, Settings
from llmbus.supervisor.survey import Survey
from llmbus.supervisor.workers import ListedModel

MOST_MODELS = 256
_REDIS_FLAGS = re.compile(r"redis_(url|host|port|db|password.*)")


@dataclass(frozen=True)
class GivenModel:
    """A model as the user has listed it."""

    name: str
    flags: list[str]  # These are the flags of its worker, without the model.
    settings: Settings
    queue: str | None = None  # This is set if the user has chosen one.


def read_config(file: Path, parser: argparse.ArgumentParser) -> tuple[list[str], list[GivenModel]]:
    """Returns the file's top-level keys as flags of `parser`, and its models."""
    try:
        config = _parse_toml(file.read_text("utf-8-sig"))
        tables = config.pop("models", {})
        if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
            raise ValueError('write each model as a table: [models.NAME], then model = "..."')
        if isinstance(folder := config.get("data_dir", config.get("data-dir")), str):
            config.pop("data-dir", None)
            config["data_dir"] = str(file.parent / Path(folder).expanduser())
        return _as_flags(config, parser), [_from_table(*each) for each in tables.items()]
    except OSError as error:
        raise LlmbusError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise LlmbusError(f"{file} is not UTF-8; save it as that") from None
    except ValueError as error:
        raise LlmbusError(f"{file}: {error}") from None


def from_argument(model: str) -> GivenModel:
    """Raises ValueError. A path is made absolute, since workers run in the folder of --config."""
    path = Path(model).expanduser()
    source = str(path.absolute()) if path.exists() else model
    return GivenModel(model.rstrip("/") or model, [], read_settings(["--", source]))


def listed(models: Sequence[GivenModel], surveys: Sequence[Survey]) -> list[ListedModel]:
    """Gives each model its names and its queue. The first that generates gets the default one."""
    nicknames = [
        dict.fromkeys([each.name, *map(_last_part, (each.name, each.settings.model))])
        for each in models
    ]
    uses = Counter(name for names in nicknames for name in names)
    generators = [m for m, s in zip(models, surveys, strict=True) if "generate" in s.tasks]
    is_default_free = all(each.queue != DEFAULT_QUEUE for each in models)
    ports = Counter(each.settings.metrics_port for each in models)
    result, used_ports = [], set[int]()
    for model, found, own in zip(models, surveys, nicknames, strict=True):
        names = [name for name in own if name == model.name or uses[name] == 1]
        label = _last_part(model.name) if _last_part(model.name) in names else model.name
        queue = model.queue or re.sub(r"[^\w.:/-]", "-", label)[-128:]
        if is_default_free and not model.queue and generators[:1] == [model]:
            queue = DEFAULT_QUEUE
        flags = [*model.flags, f"--queue={Keys(queue).queue}", f"--served-model-name={model.name}"]
        # A port from LLMBUS_METRICS_PORT is the same for all, so each takes the next free one.
        if (port := model.settings.metrics_port) and ports[port] > 1:
            port = next(p for p in count(port) if p not in used_ports and ports[p] != 1)
            flags.append(f"--metrics-port={port}")
            used_ports.add(port)
        source = model.settings.model
        result.append(ListedModel(names, label, queue, [*flags, "--", source], found))
    for kind, taken in (("name", [m.name for m in models]), ("queue", [m.queue for m in result])):
        if twice := [name for name, times in Counter(taken).items() if times > 1]:
            raise LlmbusError(f"two models have the {kind} {twice[0]}; give each its own")
    return result


def _parse_toml(text: str) -> dict[str, Any]:
    """Names a character that was pasted from a web page, since it looks like the right one."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if place := re.search(r"line (\d+), column (\d+)", str(error)):
            line, column = int(place[1]), int(place[2])
            found = text.split("\n")[line - 1][column - 1 : column]
            if not found.isascii():
                name = unicodedata.name(found, ascii(found))
                raise ValueError(f"{error}: it has a {name} there; type the line again") from None
        raise


def _last_part(name: str) -> str:
    return PurePath(name).name or name


def _from_table(name: str, table: dict[str, Any]) -> GivenModel:
    table = {key.replace("-", "_"): value for key, value in table.items()}
    try:
        if inner := next((k for k, v in table.items() if isinstance(v, dict) and "model" in v), ""):
            raise ValueError(f'a name with a dot needs quotes: [models."{name}.{inner}"]')
        if not isinstance(model := table.pop("model", None), str) or not model:
            raise ValueError('it needs a line such as model = "HuggingFaceTB/SmolLM3-3B"')
        if shared := next(filter(_REDIS_FLAGS.fullmatch, table), None):
            raise ValueError(f"all models share one Redis, so it cannot have {shared}")
        flags = _as_flags(table, build_parser())
        settings = read_settings([*flags, "--", model])
        if "queue" in table and not settings.queue:
            raise ValueError("a model is loaded when its queue has a request, so it needs one")
    except ValueError as error:
        raise ValueError(f"[models.{name}]: {error}") from None
    served_as = settings.served_model_name if "served_model_name" in table else None
    return GivenModel(
        served_as or name, flags, settings, settings.queue if "queue" in table else None
    )


def _as_flags(table: Mapping[str, Any], parser: argparse.ArgumentParser) -> list[str]:
    """Spells TOML's keys and values as the flags of `parser`. Raises ValueError."""
    actions = {each.dest: each for each in parser._actions if each.option_strings}
    for name in "help", "config":
        actions.pop(name, None)
    flags = []
    for key, value in table.items():
        if not (action := actions.get(key.replace("-", "_"))):
            nearest = difflib.get_close_matches(key, actions, n=1)
            cure = f"did you mean {nearest[0]}?" if nearest else f"see {parser.prog} --help"
            raise ValueError(f"{key} is no flag of {parser.prog}; {cure}")
        flag = "--" + action.dest.replace("_", "-")
        if action.nargs == 0:
            if not isinstance(value, bool):
                raise ValueError(f"{key} must be true or false, without quotes")
            flags += [flag] * value
            continue
        if isinstance(value, list) and not isinstance(action, argparse._AppendAction):
            raise ValueError(f"{key} takes one value, not a list")
        for each in value if isinstance(value, list) else [value]:
            text = each if isinstance(each, str) else json.dumps(each, default=str)
            flags.append(f"{flag}={text}")
    return flags
