"""The flags that the client commands share, and their conversion to a client's options.

The flags of `llmbus serve` are built from `Settings` instead.
"""

import argparse
import codecs
import json
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any, cast, get_args

from llmbus.cli.queue_connection import run_on_queue
from llmbus.cli.terminal import remark
from llmbus.client import Client, Options, Status
from llmbus.client.address import DEFAULT_URL
from llmbus.client.asynchronous import DEFAULT_TIMEOUT
from llmbus.client.options import prepare
from llmbus.client.status import read_all
from llmbus.protocol import LlmbusError, RequestError
from llmbus.protocol.requests import MAX_MESSAGE_BYTES, Effort
from llmbus.settings import DEFAULT_QUEUE

_REQUEST_FLAGS: dict[str, dict[str, Any]] = {
    "system": {"metavar": "TEXT", "help": "the system text"},
    "adapter": {"metavar": "NAME", "help": "one of the worker's adapters"},
    "max_new_tokens": {"metavar": "N", "type": int, "help": "the longest reply"},
    "temperature": {"metavar": "T", "type": float, "help": "0 is greedy"},
    "top_k": {"metavar": "K", "type": int, "help": "sample among this many tokens"},
    "top_p": {"metavar": "P", "type": float, "help": "sample within this much probability"},
    "seed": {"metavar": "N", "type": int, "help": "makes sampling repeatable"},
    "stop": {"metavar": "TEXT", "action": "append", "help": "ends the reply; repeatable"},
    "json_schema": {"metavar": "JSON|FILE", "help": "the reply must fit this schema"},
    "regex": {"metavar": "PATTERN", "help": "the reply must match this"},
    "choices": {"metavar": "TEXT", "nargs": "+", "help": "the reply must be one of these"},
    "reasoning_effort": {"choices": get_args(Effort), "help": "none turns thinking off"},
    "reasoning_budget": {"metavar": "N", "type": int, "help": "the most tokens of thinking"},
    "chat_template_kwargs": {"metavar": "JSON|FILE", "help": "variables for the model's template"},
    "truncate": {
        "nargs": "?",
        "const": True,
        "choices": ("oldest", "middle", "error"),
        "help": "cut an input that does not fit the context",
    },
    "priority": {"metavar": "N", "type": int, "help": "higher runs first"},
}


def new_parser(command: str, description: str, *examples: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"llmbus {command}",
        description=description,
        epilog="examples:\n" + "\n".join(f"  {example}" for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_flag(group: Any, name: str, **options: Any) -> None:
    """Adds a flag that can be spelled with - or with _, as the worker's flags can."""
    shown = group.add_argument("--" + name.replace("_", "-"), **options)
    if "_" in name:
        hidden = {"dest": shown.dest, "help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
        group.add_argument(f"--{name}", **options | hidden)


def add_url_flag(group: Any) -> None:
    text = f"default: LLMBUS_REDIS_URL, or that of a running `llmbus up`, or {DEFAULT_URL}"
    add_flag(group, "redis_url", metavar="URL", help=text)


def add_wait_flag(group: Any) -> None:
    text = "queue the work although no worker is up"
    add_flag(group, "wait_for_worker", action="store_true", help=text)


def add_encoding_flag(group: Any, of: str) -> None:
    text = f"the encoding of {of}, unless that is UTF-8"
    add_flag(group, "encoding", metavar="NAME", type=_encoding, help=text)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is unknown; try utf-8 or cp1252") from None


def add_bus_flags(
    parser: argparse.ArgumentParser,
    *,
    channels: bool = True,
    waiting: bool = False,
    models: bool = False,
) -> None:
    """Adds the flags that say which Redis to use, and which queue or channels."""
    group = parser.add_argument_group("Redis")
    add_url_flag(group)
    route = group.add_mutually_exclusive_group()
    add_flag(route, "queue", metavar="NAME", help=f"default: LLMBUS_QUEUE, or {DEFAULT_QUEUE}")
    if models:
        text = "the queue that serves this model, by its name or the last part of that"
        route.add_argument("--model", dest="served_model", metavar="NAME", help=text)
    if channels:
        text = "use pub/sub: the worker's --redis_in and --redis_out"
        add_flag(route, "channels", nargs=2, metavar=("IN", "OUT"), help=text)
    if waiting:
        add_wait_flag(group)


def add_request_flags(
    parser: argparse.ArgumentParser, *, timeout: float | None = DEFAULT_TIMEOUT
) -> None:
    group = parser.add_argument_group("the request (unset is the worker's default)")
    for name, options in _REQUEST_FLAGS.items():
        add_flag(group, name, **options)
    text = f"the limit for a reply (default: {f'{timeout:g}' if timeout else 'none'})"
    add_flag(group, "timeout", metavar="SECONDS", type=float, default=timeout, help=text)


def request_options(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> Options:
    """Returns the request's options from the flags. Exits with a usage error if one is invalid."""
    options: Any = {
        name: value for name in _REQUEST_FLAGS if (value := getattr(flags, name)) is not None
    }
    options["timeout"] = flags.timeout
    try:
        for name in options.keys() & {"json_schema", "chat_template_kwargs"}:
            options[name] = read_json(options[name])
        prepare("", options)
    except (RequestError, ValueError) as error:
        parser.error(str(error))
    return cast(Options, options)


def read_json(source: str) -> Any:
    """Parses `source` as JSON, or else reads the file of that name. Raises ValueError."""
    try:
        if source.lstrip().startswith(("{", "[")):
            return json.loads(source)
        with Path(source).expanduser().open("rb") as file:
            return json.loads(file.read(MAX_MESSAGE_BYTES))
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {source[:60]} as JSON: {error}") from None


def open_client(flags: argparse.Namespace) -> Client:
    return Client(**bus_options(flags))


def bus_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns a client's keyword arguments, from the flags of `add_bus_flags`."""
    channels: Sequence[str] | None = getattr(flags, "channels", None)
    pair = (channels[0], channels[1]) if channels else None
    waits = getattr(flags, "wait_for_worker", False)
    model = getattr(flags, "served_model", None)
    if pair and waits:
        raise LlmbusError("channels keep no request; --wait-for-worker needs a queue")
    return {
        "url": flags.redis_url,
        "queue": _queue_of(model, flags) if model else flags.queue,
        "channels": pair,
        "wait_for_worker": waits,
    }


def _queue_of(model: str, flags: argparse.Namespace) -> str:
    """Returns the queue of a model. A whole name wins over a last part, and a served one first."""
    statuses = run_on_queue(flags, lambda redis, keys: read_all(redis, keys.queue))
    statuses.sort(key=lambda status: not status.is_served)
    for status in statuses:
        if model == status.queue or model in status.model_names:
            return status.queue
    known = {status.model_names[0]: status.queue for status in statuses[::-1] if status.model_names}
    found = [name for name in known if PurePath(name).name == model]
    if len(found) == 1:
        return known[found[0]]
    cure = f"choose from {', '.join(sorted(found or known))}" if known else "start `llmbus up`"
    problem = "several models are" if found else "no model is"
    raise LlmbusError(f"{problem} called {model} here; {cure}")


def announce_wait(status: Status) -> None:
    """Says what a request will wait for, on a queue that has no worker."""
    if status.on_demand:
        remark(f"loading {status.on_demand.names[0]}; `llmbus up` shows its progress")
    else:
        remark(f"queue {status.queue} has no worker; waiting for one")


def must_wait(flags: argparse.Namespace, status: Status) -> bool:
    return not status.workers and bool(status.on_demand or getattr(flags, "wait_for_worker", False))


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """Returns an argparse type for the integers from `least` to `most`."""

    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, got {text}")
        return int(text)

    return convert
