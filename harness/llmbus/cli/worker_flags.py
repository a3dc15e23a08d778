"""The flags of `llmbus serve`, built from the fields of `Settings` and from rdh's Redis flags.

rdh is redis-docker-harness, whose flags the original `predict_redis.py` took. `as_original` selects
that script's defaults. To add a flag, add a field to `Settings`.
"""

import argparse
import dataclasses
import os
import shlex
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import rdh
from msgspec import inspect

from llmbus.protocol.requests import check_variables
from llmbus.protocol.values import check
from llmbus.settings import DEFAULT_QUEUE, GROUPS, REDIS, Bytes, Settings, parse_size

_TYPES = typing.get_type_hints(Settings, include_extras=True)
_ORIGINAL_DEFAULTS = {"prompt_template": "raw", "queue": None, "redis_in": None, "redis_out": None}
_ORIGINAL_DEFAULTS |= {"reasoning": "inline", "generation_config": "flags"}
# These are the default channels of any queue but the default one.
_CHANNELS = {"redis_in": "llmbus:{}:in", "redis_out": "llmbus:{}:out"}
_RDH_HELP = {
    "redis_host": "the server",
    "redis_port": "its port",
    "redis_password": "its password",
    "redis_password_env": "a variable that holds the password",
    "redis_db": "the database; channels ignore it",
    "redis_in": "the channel for requests, a glob pattern",
    "redis_out": "the channel for replies",
    "redis_timeout": "accepted and unused: the worker does not poll",
}
_EPILOG = """\
Flags take - or _ alike, and each is also a variable: --max-batch is LLMBUS_MAX_BATCH.

examples:
  llmbus serve HuggingFaceTB/SmolLM2-360M-Instruct
  llmbus serve MODEL --adapter ./my-lora --bits 4 --redis-url rediss://user:secret@host"""


def build_parser(*, as_original: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="predict_redis.py" if as_original else "llmbus serve",
        usage="%(prog)s " + ("MODEL" if as_original else "[MODEL]") + " [options]",
        description="Runs a language model behind Redis.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    defaults |= _ORIGINAL_DEFAULTS | {"model": None} if as_original else {}
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", default=defaults["model"],
        help="a folder, a name on the Hugging Face hub, or a GGUF file",
    )  # fmt: skip

    fields = [field for field in dataclasses.fields(Settings) if field.metadata]
    groups = {title: parser.add_argument_group(title) for title in GROUPS}

    def add(group: str, name: str, default: Any, text: str, **options: Any) -> None:
        if default not in (None, ()) and default is not False:
            text += f" (default: {_show(name, default)})"
        flag = "--" + name.replace("_", "-")
        groups[group].add_argument(flag, default=default, help=text, **options)

    for action in rdh.create_parser("", prefix="redis_")._actions[1:]:
        default, text = defaults.get(action.dest, action.default), _RDH_HELP[action.dest]
        if action.dest in _CHANNELS and not as_original:
            text += f"; {_CHANNELS[action.dest].format('QUEUE')} on any queue but {DEFAULT_QUEUE}"
        add(REDIS, action.dest, default, text, metavar=action.metavar)
    for field in fields:
        about = field.metadata
        options = _argparse_options(field.name, about["metavar"])
        add(about["group"], field.name, defaults[field.name], about["help"], **options)
    return parser


def parse_settings(
    arguments: Sequence[str],
    environment: Mapping[str, str] = os.environ,
    *,
    as_original: bool = False,
) -> Settings:
    """Returns the worker's settings, or exits with a usage error."""
    try:
        return read_settings(arguments, environment, as_original=as_original)
    except ValueError as error:
        build_parser(as_original=as_original).error(str(error))


def read_settings(
    arguments: Sequence[str],
    environment: Mapping[str, str] = os.environ,
    *,
    as_original: bool = False,
) -> Settings:
    """A flag wins over its variable, and that over the default. Raises ValueError."""
    parser = build_parser(as_original=as_original)
    # The flags are parsed into a namespace of Nones, so that argparse fills in no defaults.
    defaults = vars(parser.parse_args([]))
    unset = argparse.Namespace(**dict.fromkeys(defaults))
    given = vars(parser.parse_args([_with_dashes(argument) for argument in arguments], unset))
    given["model"] = None if given["model"] is defaults["model"] else given["model"]

    values, present = {}, set()
    for name, default in defaults.items():
        value = given[name]
        if value is None:
            value = _from_environment(name, environment)
        values[name] = default if value is None else _convert(name, value)
        present |= set() if value is None else {name}
    if values["queue"] not in (None, "", DEFAULT_QUEUE) and not as_original:
        for name in _CHANNELS.keys() - present:
            values[name] = _CHANNELS[name].format(values["queue"])
    return _settings(values | {"given": frozenset(present), "as_original": as_original})


def _with_dashes(argument: str) -> str:
    if not argument.startswith("--") or " " in argument.partition("=")[0]:
        return argument
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value


def _is_list(name: str) -> bool:
    return typing.get_origin(_TYPES.get(name)) is tuple


def _is_size(name: str) -> bool:
    return _TYPES.get(name) in (Bytes, Bytes | None)


def _show(name: str, default: Any) -> str:
    return f"{default >> 20}MiB" if _is_size(name) else str(default)


def _argparse_options(name: str, metavar: str | None) -> dict[str, Any]:
    kind = inspect.type_info(_TYPES[name])
    kind = kind.types[0] if isinstance(kind, inspect.UnionType) else kind
    if isinstance(kind, inspect.BoolType):
        return {"action": "store_true"}
    if isinstance(kind, inspect.LiteralType):
        return {"metavar": "{" + ",".join(map(str, kind.values)) + "}"}
    # It takes one value at a time, so that MODEL may follow it as in the original.
    if name == "adapter":
        return {"action": "append", "metavar": metavar}
    return {"metavar": metavar} | ({"action": "extend", "nargs": "+"} if _is_list(name) else {})


def _from_environment(name: str, environment: Mapping[str, str]) -> Any:
    text = environment.get(f"LLMBUS_{name.upper()}")
    if not text:  # Docker Compose passes an unset variable on as an empty one.
        return None
    if _TYPES.get(name) is bool:
        return {"yes": True, "on": True, "no": False, "off": False}.get(text.lower(), text)
    return shlex.split(text) if _is_list(name) else text


def _convert(name: str, value: Any) -> Any:
    """Converts the text of a flag or a variable to its field's type. Raises ValueError."""
    flag = "--" + name.replace("_", "-")
    if _is_size(name):
        try:
            return parse_size(value)
        except ValueError as error:
            raise ValueError(f"{flag}: {error}") from None
    if (
        isinstance(value, str)
        and value.startswith(".")
        and isinstance(getattr(Settings, name, None), float)
    ):
        value = "0" + value
    return check(flag, value, _TYPES.get(name, str))


def _settings(values: dict[str, Any]) -> Settings:
    """Checks the rules that span several flags, and builds the `Settings`."""
    required = {"model": "MODEL", "redis_in": "--redis_in", "redis_out": "--redis_out"}
    if missing := [label for name, label in required.items() if not values[name]]:
        raise ValueError(f"the following arguments are required: {', '.join(missing)}")
    if values["system"] is not None and values["system_template"] is not None:
        raise ValueError("give --system or --system-template, not both")
    if values["redis_in"] == values["redis_out"]:
        raise ValueError("--redis_in and --redis_out must differ")
    if values["image_prompt"] is not None and values["message_format"] != "plain":
        raise ValueError("--image-prompt needs --message-format plain")
    if (text := values["chat_template_kwargs"]) is not None:
        flag = "--chat-template-kwargs"
        try:
            variables = msgspec.json.decode(text, type=dict[str, Any])
        except msgspec.DecodeError as error:
            example = '{"enable_thinking": false}'
            raise ValueError(f"{flag} must be a JSON object such as {example}: {error}") from None
        check_variables(flag, variables)
    password = rdh.get_password(argparse.Namespace(**values))
    if (variable := values.pop("redis_password_env")) and password is None:
        raise ValueError(f"--redis_password_env names {variable}, which is not set; export it")
    return Settings(**values | {"redis_password": password})
