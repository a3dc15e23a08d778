"""Converts a request's messages to the plain data that chat templates expect, for `prompter.py`."""

import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

import msgspec

from llmbus.protocol import Message, RequestError
from llmbus.protocol.parsing import check_size
from llmbus.protocol.requests import MAX_DEPTH, OPENED, ContentPart, ToolCall
from llmbus.protocol.values import deeper_than
from llmbus.text.codec import Codec, Escape
from llmbus.text.formats import ChatFormat, Messages
from llmbus.text.reasoning import ThinkingMarkers

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}


def for_template(
    given: list[Message], codec: Codec, escape: Escape, chat_format: ChatFormat
) -> Messages:
    """Returns the messages as dicts, with every text escaped.

    Content becomes one string, a call's arguments become an object, and each tool result gets the
    id and name of its call.
    """
    _check_arguments(given)
    thinking = chat_format.thinking
    # The model's own markup, such as <think>, is for the template to read. It opens no turn.
    own = set(codec.tokenizer.added_tokens.values())
    messages: Messages = []
    unanswered: dict[str, str] = {}  # This maps the ids of the latest calls to their functions.
    for message in given:
        role = _ROLES.get(message.role.strip().lower())
        if role is None:
            raise RequestError("bad_request", f"a role must be one of {', '.join(_ROLES)}")
        fields: dict[str, Any] = {"name": message.name, "tool_call_id": message.tool_call_id}
        if role == "assistant":
            thought = message.reasoning_content or message.reasoning or message.thinking
            fields["reasoning_content"] = thought if isinstance(thought, str) else None
        if message.tool_calls:
            calls = fields["tool_calls"] = list(map(_call, message.tool_calls, range(10**6)))
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        elif role == "tool":
            answers = message.tool_call_id or next(iter(unanswered), "")
            fields |= {"tool_call_id": answers, "name": unanswered.pop(answers, message.name)}
        present = codec.escape_all({key: value for key, value in fields.items() if value})
        content, keep = (
            message.content or message.refusal or "",
            own if role == "assistant" else set(),
        )
        if (
            keep
            and thinking
            and _only_mentions(thinking, join_parts(content, str, chat_format), message)
        ):
            keep = keep - {codec.controls.get(marker) for marker in (thinking.open, thinking.close)}
        text = join_parts(content, lambda text: escape(text, keep), chat_format)  # noqa: B023
        messages.append({"role": role, "content": text, **present})
    return _results_in_order(messages)


def _only_mentions(thinking: ThinkingMarkers, content: str, message: Message) -> bool:
    """Returns whether the closing marker in `content` is mere text, and closes no thinking.

    It must then be escaped, or a template would take all that precedes it for thinking and drop it.
    """
    if thinking.close not in content or content.lstrip().startswith(thinking.open):
        return False
    has_them_apart = (message.reasoning_content, message.reasoning, message.thinking) != (None,) * 3
    return has_them_apart or bool(re.search(rf"""[ `"']{re.escape(thinking.close)}""", content))


def _results_in_order(messages: Messages) -> Messages:
    """Sorts tool results into the order of their calls.

    Most templates write no ids, so the model has only the order to go by.
    """
    ordered: Messages = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(
            run, key=lambda message: places.get(message.get("tool_call_id"), len(calls))
        )
    return ordered


def _check_arguments(given: list[Message]) -> None:
    """Limits the size of calls' arguments. As JSON inside strings, they have not been measured."""
    written = [call.function.arguments for m in given for call in m.tool_calls or ()]
    check_size(
        [msgspec.Raw(text) for text in written if isinstance(text, str)], "in calls' arguments"
    )


def join_parts(
    content: str | list[ContentPart | str], escape: Callable[[str], str], chat_format: ChatFormat
) -> str:
    """Returns content as one escaped text. Only two texts are parted by a line break."""
    pieces: list[str] = []
    parts = content if isinstance(content, list) else [content]
    for are_pictures, run in groupby(parts, lambda part: getattr(part, "type", "") == OPENED):
        texts = [part if isinstance(part, str) else part.text for part in run]
        if not are_pictures:
            pieces.append(escape("\n".join(texts)))
        elif chat_format.images:
            pieces += map(chat_format.images.write, texts)
        else:
            cure = "give the worker --prompt-template auto"
            raise RequestError("unsupported", f"an image needs the model's own template; {cure}")
    return "".join(pieces)


def _call(call: ToolCall, number: int) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _arguments(call.function.arguments)}
    return {"id": call.id or f"call{number:05}", "type": "function", "function": function}


def _arguments(given: str | dict[str, Any] | None) -> dict[str, Any]:
    """Returns a call's arguments as an object, and wraps them in one if they are anything else.

    A client sends back whatever some model once wrote, and that need not be an object.
    """
    if not isinstance(given, str):
        return given or {}
    try:
        read = msgspec.json.decode(given.strip() or "{}", type=dict[str, Any] | None) or {}
    except (msgspec.DecodeError, RecursionError):
        return {"arguments": given}
    return {"arguments": given} if deeper_than(read, MAX_DEPTH) else read
