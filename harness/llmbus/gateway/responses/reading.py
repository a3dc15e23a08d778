"""From a request of the Responses API to a worker's."""

import time
from dataclasses import dataclass
from typing import Any, Literal

from llmbus.gateway import asking
from llmbus.gateway.bodies import Body, Json, checked
from llmbus.gateway.errors import ApiError, bad_request, unsupported
from llmbus.gateway.models import Models
from llmbus.gateway.responses import store
from llmbus.gateway.responses.writing import response_id_in
from llmbus.protocol.values import shorten

_MOST_REFERRED = 256  # responses, whose items one request may name by id


@dataclass(frozen=True)
class Asked:
    fields: Json
    conversation: list[Json]  # as messages, without the instructions, which no later turn inherits
    head: Json  # what the response repeats of its request
    streams: bool


async def read_request(body: Body, models: Models) -> Asked:
    head = _head(body)
    conversation = await _conversation(body, head["previous_response_id"], models)
    system = [{"role": "system", "content": head["instructions"]}] if head["instructions"] else []
    wants_logprobs = "message.output_text.logprobs" in body.take("include", list[str], [])
    format = checked("text.format", head["text"].get("format"), Json | None)
    own = {
        "messages": system + conversation,
        "max_tokens": head["max_output_tokens"],
        "logprobs": head["top_logprobs"] or (0 if wants_logprobs else None),
        "reasoning_effort": head["reasoning"].get("effort"),
        "json_schema": asking.schema_of("text.format", format),
        **asking.offer(map(asking.tool, head["tools"]), head["tool_choice"]),
    }
    truncate = "oldest" if head["truncation"] == "auto" else "error"
    fields = {"truncate": truncate} | asking.options(body, own)
    head |= {name: fields.get(name) for name in ("temperature", "top_p")}
    return Asked(fields, conversation, head, body.take("stream", bool, False))


def _head(body: Body) -> Json:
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
        "store": body.take("store", bool, True),
        "text": body.take("text", Json, {"format": {"type": "text"}}),
        "tool_choice": body.take("tool_choice", Any, "auto"),
        "tools": body.take("tools", list[Json], []),
        "top_logprobs": body.take("top_logprobs", int, 0),
        "truncation": body.take("truncation", Literal["auto", "disabled"], "disabled"),
    }
    if head["background"] and not head["store"]:
        raise bad_request("a background response must be stored; leave store out", "store")
    return head


async def _conversation(body: Body, previous: str | None, models: Models) -> list[Json]:
    given = body.take("input", str | list[Json], [])
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages: list[Json] = []
    if previous:
        record, output = await _finished(models, previous, "previous_response_id")
        messages, items = record.conversation, output + items
    referred: dict[str, list[Json]] = {}
    for item in items:
        is_reference = item.get("type", "message" if "role" in item else None) in (
            None,
            "item_reference",
        )
        _add_item(messages, await _look_up(item, referred, models) if is_reference else item)
    if not messages:
        raise bad_request("input is required, and must not be empty", "input")
    return messages


def _add_item(messages: list[Json], item: Json) -> None:
    match item.get("type", "message"):
        case "message" if item.get("role") == "assistant":
            asking.add_to_turn(messages, text=asking.text_of("input", item.get("content")))
        case "message":
            text = asking.text_of("input", item.get("content"))
            messages.append({"role": item.get("role"), "content": text})
        case "reasoning":
            thought = asking.text_of("input", item.get("content") or item.get("summary"))
            asking.add_to_turn(messages, reasoning=thought)
        case "function_call":
            made = asking.call(item.get("call_id"), item.get("name"), item.get("arguments"))
            asking.add_to_turn(messages, calls=[made])
        case "function_call_output":
            text = asking.text_of("input", item.get("output"))
            messages.append(asking.result(item.get("call_id"), text))
        case kind:
            raise unsupported(
                f"input items of type {shorten(str(kind))} are not supported", "input"
            )


async def _look_up(reference: Json, referred: dict[str, list[Json]], models: Models) -> Json:
    item_id = reference.get("id")
    if not isinstance(item_id, str):
        raise bad_request("an item of input needs a role, a type or an id", "input")
    if (owner := response_id_in(item_id)) not in referred:
        if len(referred) == _MOST_REFERRED:
            problem = f"input refers to over {_MOST_REFERRED} responses; send the items themselves"
            raise bad_request(problem, "input")
        _, referred[owner] = await _finished(models, owner, "input")
    for item in referred[owner]:
        if item["id"] == item_id:
            return item
    raise ApiError(404, "not_found", f'there is no item "{shorten(item_id)}"', "input")


async def _finished(
    models: Models, response_id: str, param: str
) -> tuple[store.Record, list[Json]]:
    client, record = await store.find(models, response_id, param)
    response = await store.response_of(client, record)
    if response["status"] in ("queued", "in_progress"):
        raise bad_request(f"{response_id} has not ended; wait for it, or cancel it", param)
    return record, response["output"]
