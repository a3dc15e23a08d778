"""The options that a client's calls take, and the encoding of a call as a request."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import msgspec

from llmbus.client.attachments import ATTACHING_OPTIONS, Source, as_references, with_attachments
from llmbus.protocol import Message, RequestError, read_request
from llmbus.protocol.parsing import BEFORE_EXAMPLE
from llmbus.protocol.requests import Effort, Truncate

Messages = Sequence[Mapping[str, Any] | Message]
Input = str | Messages  # what the user says, or a whole conversation


class _AnyOptions(TypedDict, total=False):
    """The options that every kind of request takes."""

    id: str | None
    metadata: Any
    priority: int | None
    timeout: float | None
    truncate: Truncate | bool | None
    cache_salt: str | None
    traceparent: str | None


class EmbedOptions(_AnyOptions, total=False):
    """The options of `embed`."""

    dimensions: int | None
    normalize: bool | None
    prompt_name: str | None
    encoding_format: Literal["float", "base64"] | None


class RankOptions(_AnyOptions, total=False):
    """The options of `rerank` and `classify`."""

    top_n: int | None
    normalize: bool | None


class Options(_AnyOptions, total=False):
    """The fields of a request that a caller may set. None means unset."""

    system: str | None
    prompt: str | Sequence[int] | None
    text: str | None
    history: str | None
    turns: int | None
    images: Sequence[Source] | None
    files: Sequence[Source] | None  # These are PDFs, of which `pages` selects some, as in "1-3,7".
    pages: str | None

    adapter: str | None

    reasoning_effort: Effort | None
    reasoning_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None

    max_new_tokens: int | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: int | None
    echo: bool | None
    n: int | None
    num_beams: int | None
    length_penalty: float | None

    json_schema: Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has been checked and encoded, and is ready to send."""

    id: str
    data: bytes
    timeout: float | None
    named: bool  # the caller chose the id, and can therefore come back for the reply
    digest: str | None  # a named request has one, since its id may have been used for another
    blobs: Mapping[str, bytes]  # These are the files that it names, by their hashes.


def as_messages(given: Input) -> list[Any]:
    # A string is not sent as the field `text`, where "RESET" would be a command.
    return [{"role": "user", "content": given}] if isinstance(given, str) else list(given)


def prepare(given: Input | None, fields: Mapping[str, Any]) -> PreparedRequest:
    """Encodes a request, and checks it as a worker would, so that a mistake costs no round trip."""
    message = {name: value for name, value in fields.items() if value is not None}
    if isinstance(given, str | list | tuple):
        message["messages"] = as_messages(given)
    elif given is not None:
        problem = f"the input must be a string or a list of messages, not {type(given).__name__}"
        raise RequestError("bad_request", problem)
    if not message.keys() & {"messages", "prompt", "text", "op"}:
        raise RequestError("bad_request", "give the user's text, messages, or a raw prompt")
    blobs = _attach(message)
    named = message.get("id", "") != ""
    if not named:
        message["id"] = secrets.token_hex(12)
    try:
        text = json.dumps(message, ensure_ascii=False, default=msgspec.to_builtins)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError("bad_request", f"the request is not JSON: {error}") from None

    data = text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape
    incoming = read_request(data)
    # The message's example of the wire format is cut off, since the caller does not write that.
    if incoming.error:
        problem, *_ = incoming.error.message.rsplit(BEFORE_EXAMPLE, 1)
        raise RequestError(incoming.error.code, problem)
    if incoming.warnings:
        raise RequestError("bad_request", incoming.warnings[0].replace(" was ignored", ""))
    digest = incoming.digest if named else None
    return PreparedRequest(
        str(incoming.request.id), data, incoming.request.timeout, named, digest, blobs
    )


def _attach(message: dict[str, Any]) -> dict[str, bytes]:
    """Turns the message's files into content parts that name blobs, and returns those blobs."""
    attaching = {name: message.pop(name) for name in ATTACHING_OPTIONS if name in message}
    if attaching.get("images") or attaching.get("files"):
        if "text" in message and "messages" not in message:
            message["messages"] = as_messages(message.pop("text"))
            message.setdefault("history", "")
        message["messages"] = with_attachments(message.get("messages", ()), attaching)
    if not isinstance(message.get("messages"), list | tuple):
        return {}
    message["messages"], blobs = as_references(message["messages"])
    return blobs
