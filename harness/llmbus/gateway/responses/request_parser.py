"""Translates a request of the Responses API to a worker's request.

That includes loading the earlier responses and items that it names by id.
"""

import time
from dataclasses import dataclass
from typing import Any, Literal

from llmbus.gateway import request_fields
from llmbus.gateway.bodies import Body, Json, checked
from llmbus.gateway.caller import Caller
from llmbus.gateway.errors import ApiError, bad_request, unsupported
from llmbus.gateway.models import ModelRegistry
from llmbus.gateway.responses import store
from llmbus.gateway.responses.stored_events import response_of
from llmbus.gateway.responses.writer import response_id_in
from llmbus.protocol.values import shorten

_MAX_REFERRED = 256  # One request may name the items of this many responses.


@dataclass(frozen=True)
class ResponsesRequest:
    fields: Json
    # These messages leave out the instructions, which no later turn inherits.
    conversation: list[Json]
    head: Json  # The response repeats these fields of its request.
    streams: bool


async def read_request(body: Body, caller: Caller) -> ResponsesRequest:
    head = _head(body, stores_by_default=caller.stores_by_default)
    conversation = await _conversation(body, head["previous_response_id"], caller.models)
    system = [{"role": "system", "content": head["instructions"]}] if head["instructions"] else []
    wants_logprobs = "message.output_text.logprobs" in body.take("include", list[str], [])
    format = checked("text.format", head["text"].get("format"), Json | None)
    own = {
        "messages": system + conversation,
        "max_tokens": head["max_output_tokens"],
        "logprobs": head["top_logprobs"] or (0 if wants_logprobs else None),
        "reasoning_effort": head["reasoning"].get("effort"),
        "json_schema": request_fields.schema_of("text.format", format),
        **request_fields.tool_fields(map(request_fields.tool, head["tools"]), head["tool_choice"]),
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
        "metadata": body.take("metadata", dict[str, str], {}),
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


async def _conversation(body: Body, previous: str | None, models: ModelRegistry) -> list[Json]:
    """Returns the messages: those of the `previous` response, its output, and the new input."""
    given = body.take("input", str | list[Json], [])
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    conversation = request_fields.MessageCollector()
    if previous:
        record, output = await _finished(models, previous, "previous_response_id")
        conversation, items = request_fields.MessageCollector(record.conversation), output + items
    referred: dict[str, dict[str, Json]] = {}
    for item in items:
        is_whole = item.get("type", "role" in item) not in (None, False, "item_reference")
        _add_item(conversation, item if is_whole else await _look_up(item, referred, models))
    if not (messages := conversation.messages()):
        raise bad_request("input is required, and must not be empty", "input")
    return messages


def _add_item(conversation: request_fields.MessageCollector, item: Json) -> None:
    match item.get("type", "message"):
        case "message":
            conversation.add(
                item.get("role"), "content", request_fields.text_of("input", item.get("content"))
            )
        case "reasoning":
            thought = request_fields.text_of("input", item.get("content") or item.get("summary"))
            conversation.add("assistant", "reasoning_content", thought)
        case "function_call":
            conversation.add_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        case "function_call_output":
            conversation.add_result(
                item.get("call_id"), request_fields.text_of("input", item.get("output"))
            )
        case kind:
            raise unsupported(
                f"input items of type {shorten(str(kind))} are not supported", "input"
            )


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
