"""Turns bytes, as people and their tools really send them, into a request."""

import contextlib
import json
import re
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

import msgspec

from llmbus.protocol.errors import RequestError
from llmbus.protocol.requests import (
    MAX_DEPTH,
    MAX_ID_LENGTH,
    MAX_MESSAGE_BYTES,
    Request,
    check_variables,
)
from llmbus.protocol.unknown_fields import inside, unknown_field
from llmbus.protocol.values import check, deeper_than, shorten

EXAMPLE = '. A valid message is {"text": "Hello"}'
_MOST_WARNINGS = 10
_TYPES = {field.name: field.type for field in msgspec.structs.fields(Request)}
_ALIASES = {"max_tokens": "max_new_tokens"}
_SPELLINGS = {name.replace("_", ""): name for name in _TYPES} | {
    alias.replace("_", ""): name for alias, name in _ALIASES.items()
}
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_ID = re.compile(rf'"id"\s*:\s*("(?:[^"\\]|\\.){{1,{MAX_ID_LENGTH}}}")')


@dataclass(frozen=True)
class Incoming:
    """With an `error`, `request` holds the fields that could be read, to address the reply."""

    request: Request
    size: int = 0  # of the message, in bytes
    warnings: tuple[str, ...] = ()
    error: RequestError | None = None
    inner_warnings: tuple[str, ...] = ()  # about messages and tools, which libraries write too


def read_request(data: bytes) -> Incoming:
    """Never raises: a bad message deserves a reply too."""
    try:
        fields = _read_object(data)
    except RequestError as error:
        return Incoming(Request(id=_find_id(data)), len(data), error=error)

    values: dict[str, Any] = {}
    problems: list[str] = []
    unknown: list[str] = []
    inner: list[str] = []
    for key, value in fields.items():
        name = key if key in _TYPES else _SPELLINGS.get(re.sub(r"[\s_-]", "", key.lower()))
        if name is None:
            unknown.append(key)
        elif value is not None and (value != "" or name in ("text", "prompt", "system")):
            try:
                checked = check(name, value, _TYPES[name])
                if values.setdefault(name, checked) != checked:
                    problems.append(f"{name} is given twice, with different values")
                if name == "chat_template_kwargs":
                    check_variables(name, checked)
                inner += islice(inside(name, value), _MOST_WARNINGS)
            except ValueError as error:
                problems.append(str(error))

    request = Request(**values)
    warnings = tuple(unknown_field(key, [*_TYPES, *_ALIASES]) for key in unknown[:_MOST_WARNINGS])
    problem = problems[0] if problems else _conflict(request)
    return Incoming(request, len(data), warnings, _bad(problem) if problem else None, tuple(inner))


def _bad(problem: str) -> RequestError:
    return RequestError("bad_request", f"{problem}{EXAMPLE}")


def _read_object(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_MESSAGE_BYTES:
        limit = f"the limit is {MAX_MESSAGE_BYTES:,}. Send less text"
        raise RequestError("too_large", f"the message has {len(data):,} bytes; {limit}")
    too_deep = _bad(f"the message is nested more than {MAX_DEPTH} levels deep")
    try:
        text = data.decode(json.detect_encoding(data)).strip().strip("\ufeff\x00\x1a")
        value = _DECODER.decode(text)
    except UnicodeDecodeError as error:
        raise _bad(f"byte {error.start} is not UTF-8 or UTF-16; save the text as UTF-8") from None
    except ValueError as error:
        raise _bad(f"the message is not JSON ({shorten(str(error), 120)})") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        kind = "a list" if isinstance(value, list) else "a bare value"
        raise _bad(f"the message must be one JSON object, not {kind}")
    if text.count("{") + text.count("[") > MAX_DEPTH and deeper_than(value, MAX_DEPTH):
        raise too_deep
    if _SURROGATE.search(text):  # half an emoji, left by a client that cut a string, is U+FFFD
        halves = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        return dict(json.loads(halves.decode("utf-16", "replace")))
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def _find_id(data: bytes) -> str | None:
    """The id of a message that cannot be parsed, if one stands near either end."""
    for part in (data[:4096], data[-4096:]):
        if found := _ID.search(part.replace(b"\0", b"").decode(errors="replace")):
            with contextlib.suppress(msgspec.DecodeError):
                return msgspec.json.decode(found[1], type=str)
    return None


def _conflict(request: Request) -> str | None:
    def given(*names: str) -> list[str]:
        return [name for name in names if getattr(request, name) is not None]

    constraints = given("json_schema", "regex", "choices", "grammar")
    for rivals in (given("text", "messages", "prompt"), constraints):
        if len(rivals) > 1:
            return f"give only one of {' and '.join(rivals)}"
    if request.history and given("messages", "prompt"):
        return "history goes with text, not with messages or prompt"
    if request.prompt is not None and (extra := given("system", "tools")):
        return f"a raw prompt has no place for {extra[0]}; use text or messages"
    if isinstance(request.prompt, list) and (request.score or request.truncate):
        return "a prompt of token ids takes neither score nor truncate"
    if request.score and request.echo:
        return "give only one of score and echo"
    several = request.n > 1 or request.num_beams > 1
    if request.is_scoring and (constraints or several or request.tools):
        return "scoring generates nothing, so it takes no constraint, tools, n or num_beams"
    if request.num_beams > 1 and (request.n > request.num_beams or request.tools):
        return "beam search takes no tools, and an n of at most num_beams"
    return None
