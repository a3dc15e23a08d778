"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

import json
from collections import deque
from contextlib import aclosing
from typing import Any

from llmbus.client import Reply
from llmbus.gateway import request_fields
from llmbus.gateway.blocks import BlockBuilder, BlockChange, ContentBlock
from llmbus.gateway.bodies import Body, Json, checked, without_none
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.gateway.models import ServedModel
from llmbus.gateway.response_fields import notices_of, probabilities_of
from llmbus.protocol.replies import Usage

_HINTS = "cache_control", "context_management", "inference_geo", "speed"
_PROMPT_FIELDS = "messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"
# The signature proves nothing, but clients send no thinking back without one.
_SIGNATURE = "llmbus"
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def answer(body: Body, caller: Caller) -> Json | Events:
    is_streamed, (fields, blocks) = body.take("stream", bool), _parse(body)
    model = await caller.models.find(body.close(*_HINTS))
    if is_streamed:
        return _stream(fields, blocks, caller, model)
    deque(blocks.read(reply := await caller.ask(model, fields)), maxlen=0)
    content = {"content": list(map(_block, blocks.all)), "usage": _usage(reply.usage)}
    return _envelope(caller, model) | content | _stop_fields(reply) | _extra_fields(reply)


async def count_tokens(body: Body, caller: Caller) -> Json:
    fields, _ = _parse(body)
    model = await caller.models.find(body.close(*_HINTS))
    request = {name: fields.get(name) for name in _PROMPT_FIELDS} | {"op": "tokenize"}
    reply = await caller.ask(model, request)
    return {"input_tokens": reply.count, **notices_of([reply])}


def _parse(body: Body) -> tuple[Json, BlockBuilder]:
    """Returns the worker's request, and the builder for the blocks of its answer."""
    # This is checked first, since the other fields may hold only a conversation's last turn.
    if body.take("thread", Json):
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
        **request_fields.tool_fields(
            (request_fields.tool(each, "input_schema") for each in own_tools), _tool_choice(choice)
        ),
    }
    # Anthropic's clients shorten a conversation themselves, once they are told that it is too long.
    defaults = _thinking(body.take("thinking", Json, {}), config.get("effort")) | {
        "truncate": "error"
    }
    blocks = BlockBuilder(one_call=bool(choice.get("disable_parallel_tool_use")))
    return defaults | request_fields.common_fields(body, own), blocks


def _add_message(
    conversation: request_fields.MessageCollector, role: object, content: object
) -> None:
    blocks: list[Any] = content if isinstance(content, list) and content else [content or ""]
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                conversation.add(role, "reasoning_content", thought)
            case {"type": "redacted_thinking"}:
                pass  # Only the provider that wrote it can read it.
            case {"type": "tool_use"}:
                conversation.add_call(block.get("id"), block.get("name"), block.get("input"))
            case {"type": "tool_result"}:
                text = request_fields.text_of("a tool_result", block.get("content"))
                text = f"Error: {text}" if block.get("is_error") else text
                conversation.add_result(block.get("tool_use_id"), text)
            case _:
                conversation.add(role, "content", request_fields.text_of("messages", [block]))


def _tool_choice(choice: Json) -> object:
    match choice.get("type"):
        case None | "auto" | "none" as kind:
            return kind
        case "any":
            return "required"
        case "tool":
            return {"name": choice.get("name")}
    raise bad_request("the type of tool_choice must be auto, any, tool or none", "tool_choice")


def _thinking(thinking: Json, effort: object) -> Json:
    """Returns the worker's fields for `thinking`.

    Reasoning is off unless it is asked for, because callers take the first block for the text.
    """
    if thinking.get("type", "disabled") == "disabled":
        return {"reasoning_effort": "none"}
    budget = thinking.get("budget_tokens")
    return without_none({"reasoning_effort": effort or "medium", "reasoning_budget": budget})


async def _stream(fields: Json, blocks: BlockBuilder, caller: Caller, model: ServedModel) -> Events:
    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(None)}
    unsent = [{"type": "message_start", "message": _envelope(caller, model) | empty}]
    async with aclosing(caller.stream(model, fields)) as pieces:
        async for piece in pieces:
            unsent += (event for change in blocks.read(piece) for event in _events(change))
            if isinstance(piece, Reply):
                ending = {
                    "delta": _stop_fields(piece),
                    "usage": _usage(piece.usage),
                    **_extra_fields(piece),
                }
                unsent += {"type": "message_delta", **ending}, {"type": "message_stop"}
            for event in unsent:
                yield event
            unsent = []


def _events(change: BlockChange) -> list[Json]:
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


def _block(block: ContentBlock) -> Json:
    if call := block.call:
        named = {"type": "tool_use", "id": call.id, "name": call.function.name}
        return named | {"input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        signature = "" if block.is_open else _SIGNATURE
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _envelope(caller: Caller, model: ServedModel) -> Json:
    return {"id": caller.id, "type": "message", "role": "assistant", "model": model.name}


def _stop_fields(reply: Reply) -> Json:
    usual = "stop_sequence" if reply.stop_word else "end_turn"
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(str(reply.finish_reason), usual)
    return {"stop_reason": reason, "stop_sequence": reply.stop_word}


def _extra_fields(reply: Reply) -> Json:
    """Returns the fields that llmbus adds to Anthropic's answer."""
    return notices_of([reply]) | probabilities_of(reply)


def _usage(usage: Usage | None) -> Json:
    """Returns the usage in Anthropic's form, whose `input_tokens` leaves out the cached ones."""
    usage = usage or Usage(0, 0, 0)
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
