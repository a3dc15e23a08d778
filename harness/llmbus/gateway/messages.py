"""Anthropic's `/v1/messages`, and its `count_tokens`."""

import json
from collections import deque
from contextlib import aclosing
from typing import Any

from llmbus.client import Reply
from llmbus.gateway import request_fields
from llmbus.gateway.blocks import Block, Blocks, Change
from llmbus.gateway.bodies import Body, Json, checked, present
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.gateway.models import Route
from llmbus.gateway.response_fields import probabilities_of, remarks_of
from llmbus.protocol.replies import Usage

_HINTS = "cache_control", "context_management", "inference_geo", "speed"
_OF_THE_PROMPT = "messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"
_SIGNATURE = "llmbus"  # it proves nothing, but clients send no thinking back without one
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def answer(body: Body, caller: Caller) -> Json | Events:
    streams, (fields, blocks) = body.take("stream", bool), _read(body)
    route = await caller.models.find(body.close(*_HINTS))
    if streams:
        return _stream(fields, blocks, caller, route)
    deque(blocks.read(reply := await caller.ask(route, fields)), maxlen=0)
    content = {"content": list(map(_block, blocks.all)), "usage": _usage(reply.usage)}
    return _head(caller, route) | content | _ending(reply) | _own(reply)


async def count_tokens(body: Body, caller: Caller) -> Json:
    fields, _ = _read(body)
    route = await caller.models.find(body.close(*_HINTS))
    asked = {name: fields.get(name) for name in _OF_THE_PROMPT} | {"op": "tokenize"}
    reply = await caller.ask(route, asked)
    return {"input_tokens": reply.count, **remarks_of([reply])}


def _read(body: Body) -> tuple[Json, Blocks]:
    if body.take("thread", Json):  # first, since the rest may be only a conversation's last turn
        raise unsupported("threads are not kept; send all messages, without thread", "thread")
    system = request_fields.text_of("system", body.take("system", Any))
    conversation = request_fields.MessageCollector(
        [{"role": "system", "content": system}] if system else []
    )
    for message in body.require("messages", list[Json]):
        _add_message(conversation, message.get("role"), message.get("content"))

    declared = body.take("tools", list[Json], [])
    own_tools = (
        each | {"type": None} if each.get("type") == "custom" else each for each in declared
    )
    choice, config = body.take("tool_choice", Json, {}), body.take("output_config", Json, {})
    format = checked(
        "format", config.get("format") or body.take("output_format", Json), Json | None
    )
    own = {
        "messages": conversation.messages(),
        "max_tokens": body.take("max_tokens", int),
        "stop": body.take("stop_sequences", list[str]) or None,
        "json_schema": request_fields.schema_of("output_config.format", format),
        **request_fields.offer(
            (request_fields.tool(each, "input_schema") for each in own_tools), _choice(choice)
        ),
    }
    # Its clients shorten a conversation themselves, once they are told that it is too long.
    defaults = _thinking(body.take("thinking", Json, {}), config.get("effort")) | {
        "truncate": "error"
    }
    blocks = Blocks(one_call=bool(choice.get("disable_parallel_tool_use")))
    return defaults | request_fields.options(body, own), blocks


def _add_message(
    conversation: request_fields.MessageCollector, role: object, content: object
) -> None:
    blocks: list[Any] = content if isinstance(content, list) and content else [content or ""]
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                conversation.add(role, "reasoning_content", thought)
            case {"type": "redacted_thinking"}:
                pass  # only its maker can read it
            case {"type": "tool_use"}:
                conversation.add_call(block.get("id"), block.get("name"), block.get("input"))
            case {"type": "tool_result"}:
                text = request_fields.text_of("a tool_result", block.get("content"))
                text = f"Error: {text}" if block.get("is_error") else text
                conversation.add_result(block.get("tool_use_id"), text)
            case _:
                conversation.add(role, "content", request_fields.text_of("messages", [block]))


def _choice(choice: Json) -> object:
    match choice.get("type"):
        case None | "auto" | "none" as kind:
            return kind
        case "any":
            return "required"
        case "tool":
            return {"name": choice.get("name")}
    raise bad_request("the type of tool_choice must be auto, any, tool or none", "tool_choice")


def _thinking(thinking: Json, effort: object) -> Json:
    """Off unless it is asked for: callers take the first block for the text."""
    if thinking.get("type", "disabled") == "disabled":
        return {"reasoning_effort": "none"}
    budget = thinking.get("budget_tokens")
    return present({"reasoning_effort": effort or "medium", "reasoning_budget": budget})


async def _stream(fields: Json, blocks: Blocks, caller: Caller, route: Route) -> Events:
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(None)}
    unsent = [{"type": "message_start", "message": _head(caller, route) | empty}]
    async with aclosing(caller.stream(route, fields)) as pieces:
        async for piece in pieces:
            unsent += (event for change in blocks.read(piece) for event in _events(change))
            if isinstance(piece, Reply):
                ending = {"delta": _ending(piece), "usage": _usage(piece.usage), **_own(piece)}
                unsent += {"type": "message_delta", **ending}, {"type": "message_stop"}
            for event in unsent:
                yield event
            unsent = []


def _events(change: Change) -> list[Json]:
    block = change.block

    def event(name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": block.index, **fields}

    if change.what == "open":
        return [event("start", content_block=_block(block))]
    if change.what == "grow":
        kind, name = _DELTAS[block.kind]
        return [event("delta", delta={"type": kind, name: change.piece})]
    signed = event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
    return [signed] * (block.kind == "reasoning") + [event("stop")]


def _block(block: Block) -> Json:
    if call := block.call:
        named = {"type": "tool_use", "id": call.id, "name": call.function.name}
        return named | {"input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        signature = "" if block.is_open else _SIGNATURE
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _head(caller: Caller, route: Route) -> Json:
    return {"id": caller.id, "type": "message", "role": "assistant", "model": route.name}


def _ending(reply: Reply) -> Json:
    usual = "stop_sequence" if reply.stop_word else "end_turn"
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(str(reply.finish_reason), usual)
    return {"stop_reason": reason, "stop_sequence": reply.stop_word}


def _own(reply: Reply) -> Json:
    """The fields that Anthropic's API does not have."""
    return remarks_of([reply]) | probabilities_of(reply)


def _usage(usage: Usage | None) -> Json:
    """Here the input leaves out what was cached."""
    usage = usage or Usage(0, 0, 0)
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
