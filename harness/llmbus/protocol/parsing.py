"""Parses a message's bytes into a `Request`, for the transports and the gateway.

It accepts what people and their tools really send, such as other spellings of a field's name and
numbers in quotes. An unknown field gives a warning, and not an error.
"""

import contextlib
import difflib
import hashlib
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw, Struct

from llmbus.protocol import splitting
from llmbus.protocol.errors import RequestError
from llmbus.protocol.requests import (
    MAX_CONTAINERS,
    MAX_FIELDS,
    MAX_MESSAGE_BYTES,
    MAX_STRINGS,
    RETRIEVAL_FIELDS,
    ContentPart,
    Function,
    FunctionCall,
    Message,
    Request,
    Tool,
    ToolCall,
    check_variables,
)
from llmbus.protocol.values import check, shorten

log = logging.getLogger(__name__)

BEFORE_EXAMPLE = ". A valid message is "
_MAX_WARNINGS = 10
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Request)}
_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Request)}
_ALIASES = {"max_tokens": "max_new_tokens"}
_SPELLINGS = {name.replace("_", ""): name for name in _TYPES} | {
    alias.replace("_", ""): name for alias, name in _ALIASES.items()
}
# In any other field, "" means that the field is unset.
_MAY_BE_EMPTY = ("text", "prompt", "system", "history", "input")
# With this hook, 1e999 is infinity and not an error.
_VALUE = msgspec.json.Decoder(float_hook=float)
_ADDRESS_BYTES = 16 << 10
# These fields do not affect what is generated.
_DELIVERY_FIELDS = ("id", "priority", "reply_to", "stream", "timeout", "traceparent")
_COMMON_FIELDS = (*_DELIVERY_FIELDS, "op", "metadata", "truncate", "adapter", "cache_salt")
_RETRIEVAL_ONLY_FIELDS = {name for names in RETRIEVAL_FIELDS.values() for name in names}
_ONLY_FOR_RERANK = '"truncate": "documents" is for rerank; use true'
_RETRIEVAL_EXAMPLES = {
    "embed": '{"op": "embed", "input": ["Hello"]}',
    "rerank": '{"op": "rerank", "query": "Why?", "documents": ["Because."]}',
    "classify": '{"op": "classify", "input": ["Hello"]}',
}

# This gives the type that a field holds, by its owner (None is the request) and its name.
_NESTED_TYPES: dict[tuple[type[Struct] | None, str], type[Struct]] = {
    (None, "messages"): Message,
    (None, "tools"): Tool,
    (None, "tool_choice"): Tool,
    (Message, "content"): ContentPart,
    (Message, "tool_calls"): ToolCall,
    (Tool, "function"): Function,
    (ToolCall, "function"): FunctionCall,
}
# Clients send these back as they got them, and they say nothing to a model.
_HARMLESS = ("index", "annotations", "cache_control", "parsed", "parsed_arguments")


@dataclass(frozen=True)
class ParsedRequest:
    """A parsed message.

    If it has an `error`, then `request` holds only the fields that could be read, so that the error
    can still be addressed.
    """

    request: Request
    size: int = 0  # This is the size of the message in bytes.
    warnings: tuple[str, ...] = ()
    error: RequestError | None = None
    # These are about fields inside messages and tools, which libraries write too.
    inner_warnings: tuple[str, ...] = ()
    digest: str | None = None  # This tells apart two different requests that have the same id.


def read_request(data: bytes) -> ParsedRequest:
    """Parses a message, and never raises.

    A message that raised would end every worker that read it, one after another.
    """
    try:
        return _read(data)
    except Exception as error:
        log.exception("reading a message failed")
        problem = f"reading this message failed ({type(error).__name__}); see the log"
        failure = RequestError("internal", problem)
        return ParsedRequest(Request(id=splitting.find_id(data)), len(data), error=failure)


def _read(data: bytes) -> ParsedRequest:
    if len(data) > MAX_MESSAGE_BYTES:
        return too_large(data[: splitting.END_BYTES], data[-splitting.END_BYTES :], len(data))
    try:
        raws = splitting.split(data)
    except ValueError as error:
        return ParsedRequest(Request(id=splitting.find_id(data)), len(data), error=_bad(str(error)))
    try:
        fields, metadata = _read_fields(raws, len(data))
    # The error is copied, since its traceback holds the whole message.
    except RequestError as error:
        return ParsedRequest(
            _address(raws), len(data), error=RequestError(error.code, error.message)
        )

    values: dict[str, Any] = {}
    problems: list[str] = []
    unknown: list[str] = []
    inner: list[str] = []
    op = next((value for key, value in fields.items() if _name_of(key) == "op"), None)
    retrieval = op if isinstance(op, str) and op in RETRIEVAL_FIELDS else None
    foreign = () if retrieval else _RETRIEVAL_ONLY_FIELDS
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
                inner += islice(_nested_warnings(name, value), _MAX_WARNINGS)
            except ValueError as error:
                problems.append(str(error))

    request = Request(**values, metadata=metadata)
    known = [name for name in (*_TYPES, *_ALIASES) if name not in foreign]
    warnings = tuple(_unknown_field(key, known) for key in unknown[:_MAX_WARNINGS])
    conflict = _retrieval_conflict(retrieval, request) if retrieval else _conflict(request)
    problem = problems[0] if problems else conflict
    failure = _bad(problem, retrieval) if problem else None
    digest = None if request.id is None else _digest(fields)
    return ParsedRequest(request, len(data), warnings, failure, tuple(inner), digest)


def too_large(head: bytes, tail: bytes, size: int) -> ParsedRequest:
    """Returns the refusal of an oversized message, whose id is looked for in its two ends."""
    limit = f"the limit is {MAX_MESSAGE_BYTES:,}. Send less text"
    error = RequestError("too_large", f"the message has {size:,} bytes; {limit}")
    return ParsedRequest(Request(id=splitting.find_id(head, tail)), error=error)


def _bad(problem: str, op: str | None = None) -> RequestError:
    example = _RETRIEVAL_EXAMPLES[op] if op else '{"text": "Hello"}'
    return RequestError("bad_request", f"{problem}{BEFORE_EXAMPLE}{example}")


def _unquoted(name: str, value: object) -> object:
    """Converts a quoted boolean in `truncate`.

    msgspec does that only where no string is allowed.
    """
    is_flag = name == "truncate" and isinstance(value, str) and value.lower() in ("true", "false")
    return str(value).lower() == "true" if is_flag else value


def _name_of(key: str) -> str | None:
    """Returns the field that `key` means, ignoring case and separators, or None."""
    return key if key in _TYPES else _SPELLINGS.get(re.sub(r"[\s_-]", "", key[:64].lower()))


def _address(raws: Mapping[str, Raw]) -> Request:
    """Returns a request with only the id and `reply_to`, for JSON that is too large to decode."""
    values = {}
    for name in ("id", "reply_to"):
        if name in raws and len(raws[name]) <= _ADDRESS_BYTES:
            with contextlib.suppress(ValueError):
                values[name] = check(name, _VALUE.decode(raws[name]), _TYPES[name])
    return Request(**values)


def _read_fields(raws: dict[str, Raw], size: int) -> tuple[dict[str, Any], Raw | None]:
    """Decodes the fields, and returns the metadata apart. It is only echoed, so it stays bytes."""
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
    """Raises RequestError for JSON that would take too much memory as Python objects."""
    containers, strings = splitting.count(values)
    _check_count(containers, MAX_CONTAINERS, f"lists and objects {where}")
    _check_count(strings, MAX_STRINGS, f"strings {where}")


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        problem = f"the message has {count:,} {what}; the limit is {most:,}. Send less at once"
        raise RequestError("too_large", problem)


def _digest(fields: Mapping[str, Any]) -> str:
    """Returns a hash of the fields that decide the reply."""
    deciding = {
        k: v for k, v in fields.items() if k not in _DELIVERY_FIELDS and v not in (None, "")
    }
    return hashlib.sha256(msgspec.json.encode(deciding, order="sorted")).hexdigest()[:16]


def _retrieval_conflict(op: str, request: Request) -> str | None:
    """Returns what is wrong with the set of fields of an embed, rerank or classify request."""
    own = RETRIEVAL_FIELDS[op]
    for name in ("query", "documents") if op == "rerank" else ("input",):
        if getattr(request, name) is None:
            return f"{op} needs {name}"
    for name, default in _DEFAULTS.items():
        if getattr(request, name) != default and name not in own and name not in _COMMON_FIELDS:
            return f"{op} has no use for {name}; leave it out"
    if op == "embed" and any(isinstance(each, tuple) for each in request.input or ()):
        return "embed takes texts, not pairs of them"
    if request.truncate == "documents" and op != "rerank":
        return _ONLY_FOR_RERANK
    return None


def _conflict(request: Request) -> str | None:
    """Returns what is wrong with the set of fields of any other request, or None."""

    def given(*names: str) -> list[str]:
        return [name for name in names if getattr(request, name) is not None]

    constraints = given("json_schema", "regex", "choices", "grammar")
    for rivals in (given("text", "messages", "prompt"), constraints):
        if len(rivals) > 1:
            return f"give only one of {' and '.join(rivals)}"
    if request.images and request.messages:
        return 'images go with text; in messages, send content parts of the type "image_url"'
    if request.max_new_tokens == 0:
        return "max_new_tokens must be at least 1, or -1 for as many as fit"
    if request.history and given("messages", "prompt") and request.next_turn is None:
        return "history goes with text or a single user's message, not with more or with prompt"
    if request.prompt is not None and (extra := given("system", "tools", "images")):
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


def _unknown_field(key: str, known: Collection[str], path: str = "") -> str:
    nearest = difflib.get_close_matches(shorten(key).lower(), known, n=1)
    hint = f'; did you mean "{nearest[0]}"?' if nearest else ""
    return f'unknown field "{path}{shorten(key)}" was ignored{hint}'


def _nested_warnings(
    name: str, value: Any, owner: type[Struct] | None = None, path: str = ""
) -> Iterator[str]:
    """Yields a warning for each unknown field inside the `value` of the field `name`."""
    if not (kind := _NESTED_TYPES.get((owner, name))):
        return
    items = enumerate(value) if isinstance(value, list) else [(None, value)]
    for number, item in items:
        where = f"{path}{name}." if number is None else f"{path}{name}[{number}]."
        for key, inner in item.items() if isinstance(item, dict) else ():
            if key in kind.__struct_fields__:
                yield from _nested_warnings(key, inner, kind, where)
            elif inner is not None and key not in _HARMLESS:
                yield _unknown_field(key, kind.__struct_fields__, where)
