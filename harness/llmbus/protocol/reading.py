"""Turns bytes, as people and their tools really send them, into a request."""

import contextlib
import hashlib
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from llmbus.protocol import splitting
from llmbus.protocol.errors import RequestError
from llmbus.protocol.requests import (
    MAX_CONTAINERS,
    MAX_FIELDS,
    MAX_MESSAGE_BYTES,
    MAX_STRINGS,
    RETRIEVAL_FIELDS,
    Request,
    check_variables,
)
from llmbus.protocol.unknown_fields import inside, unknown_field
from llmbus.protocol.values import check

log = logging.getLogger(__name__)

BEFORE_EXAMPLE = ". A valid message is "
_MOST_WARNINGS = 10
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Request)}
_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Request)}
_ALIASES = {"max_tokens": "max_new_tokens"}
_SPELLINGS = {name.replace("_", ""): name for name in _TYPES} | {
    alias.replace("_", ""): name for alias, name in _ALIASES.items()
}
_MAY_BE_EMPTY = ("text", "prompt", "system", "history", "input")  # in the others, "" means unset
_VALUE = msgspec.json.Decoder(float_hook=float)  # for which 1e999 is infinity, not an error
_ADDRESS_BYTES = 16 << 10
_OF_DELIVERY = ("id", "priority", "reply_to", "stream", "timeout")  # these decide no word
_OF_ANY_OP = (*_OF_DELIVERY, "op", "metadata", "truncate", "adapter", "cache_salt")
_OF_RETRIEVAL = {name for names in RETRIEVAL_FIELDS.values() for name in names}
_ONLY_FOR_RERANK = '"truncate": "documents" is for rerank; use true'
_RETRIEVAL_EXAMPLES = {
    "embed": '{"op": "embed", "input": ["Hello"]}',
    "rerank": '{"op": "rerank", "query": "Why?", "documents": ["Because."]}',
    "classify": '{"op": "classify", "input": ["Hello"]}',
}


@dataclass(frozen=True)
class Incoming:
    """With an `error`, `request` holds the fields that could be read, to address the reply."""

    request: Request
    size: int = 0  # of the message, in bytes
    warnings: tuple[str, ...] = ()
    error: RequestError | None = None
    inner_warnings: tuple[str, ...] = ()  # about messages and tools, which libraries write too
    digest: str | None = None  # tells two requests with one id apart


def read_request(data: bytes) -> Incoming:
    """Never raises: a message that did would end every worker that read it, in turn."""
    try:
        return _read(data)
    except Exception as error:
        log.exception("reading a message failed")
        problem = f"reading this message failed ({type(error).__name__}); see the log"
        failure = RequestError("internal", problem)
        return Incoming(Request(id=splitting.find_id(data)), len(data), error=failure)


def _read(data: bytes) -> Incoming:
    if len(data) > MAX_MESSAGE_BYTES:
        return too_large(data[: splitting.END_BYTES], data[-splitting.END_BYTES :], len(data))
    try:
        raws = splitting.split(data)
    except ValueError as error:
        return Incoming(Request(id=splitting.find_id(data)), len(data), error=_bad(str(error)))
    try:
        fields, metadata = _read_fields(raws, len(data))
    except RequestError as error:  # a copy, since its traceback holds the whole message
        return Incoming(_address(raws), len(data), error=RequestError(error.code, error.message))

    values: dict[str, Any] = {}
    problems: list[str] = []
    unknown: list[str] = []
    inner: list[str] = []
    op = next((value for key, value in fields.items() if _name_of(key) == "op"), None)
    retrieval = op if isinstance(op, str) and op in RETRIEVAL_FIELDS else None
    foreign = () if retrieval else _OF_RETRIEVAL
    for key, value in fields.items():
        name = _name_of(key)
        if name is None or name in foreign:
            unknown.append(key)
        elif value is not None and (value != "" or name in _MAY_BE_EMPTY):
            try:
                checked = check(name, _unquoted(name, value), _TYPES[name])
                if values.setdefault(name, checked) != checked:
                    problems.append(f"{name} is given twice, with different values")
                if name == "chat_template_kwargs" and checked:
                    check_variables(name, checked)
                inner += islice(inside(name, value), _MOST_WARNINGS)
            except ValueError as error:
                problems.append(str(error))

    request = Request(**values, metadata=metadata)
    known = [name for name in (*_TYPES, *_ALIASES) if name not in foreign]
    warnings = tuple(unknown_field(key, known) for key in unknown[:_MOST_WARNINGS])
    conflict = _misfit(retrieval, request) if retrieval else _conflict(request)
    problem = problems[0] if problems else conflict
    failure = _bad(problem, retrieval) if problem else None
    digest = None if request.id is None else _digest(fields)
    return Incoming(request, len(data), warnings, failure, tuple(inner), digest)


def too_large(head: bytes, tail: bytes, size: int) -> Incoming:
    limit = f"the limit is {MAX_MESSAGE_BYTES:,}. Send less text"
    error = RequestError("too_large", f"the message has {size:,} bytes; {limit}")
    return Incoming(Request(id=splitting.find_id(head, tail)), error=error)


def _bad(problem: str, op: str | None = None) -> RequestError:
    example = _RETRIEVAL_EXAMPLES[op] if op else '{"text": "Hello"}'
    return RequestError("bad_request", f"{problem}{BEFORE_EXAMPLE}{example}")


def _unquoted(name: str, value: object) -> object:
    """msgspec takes "true" for true only where no other string is allowed."""
    is_flag = name == "truncate" and isinstance(value, str) and value.lower() in ("true", "false")
    return str(value).lower() == "true" if is_flag else value


def _name_of(key: str) -> str | None:
    return key if key in _TYPES else _SPELLINGS.get(re.sub(r"[\s_-]", "", key[:64].lower()))


def _address(raws: Mapping[str, Raw]) -> Request:
    """Where to answer a message that is JSON, but too much to read."""
    values = {}
    for name in ("id", "reply_to"):
        if name in raws and len(raws[name]) <= _ADDRESS_BYTES:
            with contextlib.suppress(ValueError):
                values[name] = check(name, _VALUE.decode(raws[name]), _TYPES[name])
    return Request(**values)


def _read_fields(raws: dict[str, Raw], size: int) -> tuple[dict[str, Any], Raw | None]:
    """The metadata is only ever echoed, so it stays bytes."""
    _check_count(len(raws), MAX_FIELDS, "fields")
    metadata = None
    for key in [key for key in raws if _name_of(key) == "metadata"]:
        compact = msgspec.json.format(raws.pop(key), indent=-1)
        if compact not in (b"null", b'""'):
            metadata = Raw(compact)
    if size > MAX_CONTAINERS:
        check_size(raws.values(), "outside metadata")
    try:
        splitting.check_numbers(bytes(metadata or b""))
        return {key: _VALUE.decode(raw) for key, raw in raws.items()}, metadata
    except ValueError as error:
        raise _bad(f"the message holds a number that cannot be read ({error}); quote it") from None


def check_size(values: Iterable[Raw], where: str) -> None:
    """Refuses JSON that would take too much memory as objects."""
    containers, strings = splitting.count(values)
    _check_count(containers, MAX_CONTAINERS, f"lists and objects {where}")
    _check_count(strings, MAX_STRINGS, f"strings {where}")


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        problem = f"the message has {count:,} {what}; the limit is {most:,}. Send less at once"
        raise RequestError("too_large", problem)


def _digest(fields: Mapping[str, Any]) -> str:
    deciding = {k: v for k, v in fields.items() if k not in _OF_DELIVERY and v not in (None, "")}
    return hashlib.sha256(msgspec.json.encode(deciding, order="sorted")).hexdigest()[:16]


def _misfit(op: str, request: Request) -> str | None:
    own = RETRIEVAL_FIELDS[op]
    for name in ("query", "documents") if op == "rerank" else ("input",):
        if getattr(request, name) is None:
            return f"{op} needs {name}"
    for name, default in _DEFAULTS.items():
        if getattr(request, name) != default and name not in own and name not in _OF_ANY_OP:
            return f"{op} has no use for {name}; leave it out"
    if op == "embed" and any(isinstance(each, tuple) for each in request.input or ()):
        return "embed takes texts, not pairs of them"
    if request.truncate == "documents" and op != "rerank":
        return _ONLY_FOR_RERANK
    return None


def _conflict(request: Request) -> str | None:
    def given(*names: str) -> list[str]:
        return [name for name in names if getattr(request, name) is not None]

    constraints = given("json_schema", "regex", "choices", "grammar")
    for rivals in (given("text", "messages", "prompt"), constraints):
        if len(rivals) > 1:
            return f"give only one of {' and '.join(rivals)}"
    if request.history and given("messages", "prompt") and request.next_turn is None:
        return "history goes with text or a single user's message, not with more or with prompt"
    if request.prompt is not None and (extra := given("system", "tools")):
        return f"a raw prompt has no place for {extra[0]}; use text or messages"
    cuts_text = request.truncate in ("oldest", "middle")
    if isinstance(request.prompt, list) and (request.score or cuts_text):
        return "a prompt of token ids takes neither score nor truncate"
    if request.truncate == "documents":
        return _ONLY_FOR_RERANK
    if request.score and request.echo:
        return "give only one of score and echo"
    several = request.n > 1 or request.num_beams > 1
    if request.is_scoring and (constraints or several or request.tools):
        return "scoring generates nothing, so it takes no constraint, tools, n or num_beams"
    if request.num_beams > 1 and (request.n > request.num_beams or request.tools):
        return "beam search takes no tools, and an n of at most num_beams"
    return None
