"""Translates a request of the Responses API to a worker's request.

That includes loading the earlier responses and items that it names by id.
"""

import time
from dataclasses import dataclass
from typing import Any, Literal

from llmbus.gateway import request_fields, tools
from llmbus.gateway.bodies import Body, Json, checked, without_none
from llmbus.gateway.caller import Caller
from llmbus.gateway.content import MessageCollector, content_of, text_of
from llmbus.gateway.errors import ApiError, bad_request, encode, unsupported
from llmbus.gateway.models import ModelRegistry
from llmbus.gateway.responses import store
from llmbus.gateway.responses.client_tools import (
    SEARCH,
    ClientTools,
    as_function_choice,
    name_and_arguments,
)
from llmbus.gateway.responses.stored_events import response_of
from llmbus.gateway.responses.writer import response_id_in
from llmbus.protocol.requests import MAX_MESSAGE_BYTES, NO_LIMIT
from llmbus.protocol.values import shorten

_MAX_REFERRED = 256  # One request may name the items of this many responses.


@dataclass(frozen=True)
class ResponsesRequest:
    fields: Json
    # These are the very messages in `fields`, less the instructions, which no later turn inherits.
    conversation: list[Json]
    head: Json  # The response repeats these fields of its request.
    streams: bool


async def read_request(body: Body, caller: Caller) -> ResponsesRequest:
    head = _head(body, stores_by_default=caller.stores_by_default)
    collected = await _conversation(body, head["previous_response_id"], caller.models)
    if not (conversation := collected.messages()):
        raise bad_request("input is required, and must not be empty", "input")
    choice = as_function_choice(head["tool_choice"])
    _, warnings = tools.without_hosted(head["tools"], choice)
    head |= without_none({"loaded_tools": collected.loaded or None, "warnings": warnings or None})
    if len(encode(head)) > MAX_MESSAGE_BYTES:  # It is stored, and repeated in three events.
        problem = f"instructions, tools and metadata are over {MAX_MESSAGE_BYTES:,} bytes together"
        raise ApiError(413, "too_large", f"{problem}; send less")
    offered = ClientTools.of_response(head)
    loaded = ClientTools(collected.loaded).by_name
    can_search = offered.get(SEARCH).kind == SEARCH
    functions = tools.callable_now(offered.functions(), loaded, choice, can_search=can_search)

    system = [{"role": "system", "content": head["instructions"]}] if head["instructions"] else []
    wants_logprobs = "message.output_text.logprobs" in body.take("include", list[str], [])
    format = checked("text.format", head["text"].get("format"), Json | None)
    own = {
        "messages": system + conversation,
        "max_tokens": NO_LIMIT if head["max_output_tokens"] is None else head["max_output_tokens"],
        "logprobs": head["top_logprobs"] or (0 if wants_logprobs else None),
        "reasoning_effort": head["reasoning"].get("effort"),
        "json_schema": request_fields.schema_of("text.format", format),
        **tools.tool_fields(functions, choice),
    }
    truncate = "oldest" if head["truncation"] == "auto" else "error"
    fields = {"truncate": truncate} | request_fields.common_fields(body, own)
    head |= {name: fields.get(name) for name in ("temperature", "top_p")}
    return ResponsesRequest(fields, conversation, head, body.take("stream", bool, False))


def _head(body: Body, *, stores_by_default: bool) -> Json:
    """Returns the settings that every response object repeats from its request."""
    head = {
        "object": "response",
        "created_at": int(time.time()),
        "background": body.take("background", bool, False),
        "instructions": body.take("instructions", str),
        "max_output_tokens": body.take("max_output_tokens", int),
        "metadata": body.take("metadata", Any, {}),
        "parallel_tool_calls": body.take("parallel_tool_calls", bool, True),
        "previous_response_id": body.take("previous_response_id", str),
        "reasoning": body.take("reasoning", Json, {}),
        "store": body.take("store", bool, stores_by_default),
        "text": body.take("text", Json, {"format": {"type": "text"}}),
        "tool_choice": body.take("tool_choice", Any, "auto"),
        "tools": body.take("tools", list[Json], []),
        "top_logprobs": body.take("top_logprobs", int, 0),
        "truncation": body.take("truncation", Literal["auto", "disabled"], "disabled"),
    }
    if head["background"] and not head["store"]:
        raise bad_request("a background response must be stored; leave store out", "store")
    return head


class _Conversation(MessageCollector):
    """Collects items as messages, and keeps the tools that they bring along in `loaded`."""

    def __init__(self, earlier: store.ResponseRecord | None = None) -> None:
        super().__init__(earlier.conversation if earlier else ())
        self.loaded: list[Json] = list(earlier.head.get("loaded_tools", ())) if earlier else []

    def add_item(self, item: Json) -> None:
        match item.get("type", "message"):
            case "message":
                self.add(item.get("role"), "content", content_of("input", item.get("content")))
            case "reasoning":
                text = text_of("input", item.get("content") or item.get("summary"))
                self.add("assistant", "reasoning_content", text)
            case "function_call" | "custom_tool_call" | "tool_search_call":
                self.add_call(item.get("call_id"), *name_and_arguments(item))
            case "function_call_output" | "custom_tool_call_output":
                output = content_of("input", item.get("output"), from_tool=True)
                self.add_result(item.get("call_id"), output)
            case "tool_search_output":
                found = ClientTools(self._load(item, deferred=True)).functions()
                text = "\n".join(map(tools.describe_loaded, found)) or "No function was found."
                self.add_result(item.get("call_id"), text)
            case "additional_tools":
                self._load(item, deferred=False)
            case kind:
                problem = f"input items of type {shorten(str(kind))} are not supported"
                raise unsupported(problem, "input")

    def _load(self, item: Json, *, deferred: bool) -> list[Json]:
        own, _ = tools.without_hosted(checked("tools", item.get("tools"), list[Json]), None)
        found = [tool | {"defer_loading": deferred} for tool in own]
        self.loaded += found
        return found


async def _conversation(body: Body, previous: str | None, models: ModelRegistry) -> _Conversation:
    """Collects the conversation of the `previous` response, its output, and the new input."""
    given = body.take("input", str | list[Json], [])
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    conversation = _Conversation()
    if previous:
        record, output = await _finished(models, previous, "previous_response_id")
        conversation, items = _Conversation(record), output + items
    referred: dict[str, dict[str, Json]] = {}
    for item in items:
        is_whole = item.get("type", "role" in item) not in (None, False, "item_reference")
        conversation.add_item(item if is_whole else await _look_up(item, referred, models))
    return conversation


async def _look_up(
    reference: Json, referred: dict[str, dict[str, Json]], models: ModelRegistry
) -> Json:
    """Returns the stored output item that a reference names. `referred` caches the responses.

    Each item can be named only once, so that a small request cannot stand for a huge one.
    """
    item_id = reference.get("id")
    if not isinstance(item_id, str):
        raise bad_request("an item of input needs a role, a type or an id", "input")
    if (owner := response_id_in(item_id)) not in referred:
        if len(referred) == _MAX_REFERRED:
            problem = f"input refers to over {_MAX_REFERRED} responses; send the items themselves"
            raise bad_request(problem, "input")
        _, output = await _finished(models, owner, "input")
        referred[owner] = {item["id"]: item for item in output}
    if item_id not in referred[owner]:
        problem = f'there is no item "{shorten(item_id)}", or input names it twice'
        raise ApiError(404, "not_found", problem, "input")
    return referred[owner].pop(item_id)


async def _finished(
    models: ModelRegistry, response_id: str, param: str
) -> tuple[store.ResponseRecord, list[Json]]:
    """Returns a response's record and its output items. Refuses one that has not ended."""
    stored = await store.find(models, response_id, param)
    response = await response_of(stored)
    if response["status"] in ("queued", "in_progress"):
        raise bad_request(f"{response_id} has not ended; wait for it, or cancel it", param)
    return stored.record, response["output"]
