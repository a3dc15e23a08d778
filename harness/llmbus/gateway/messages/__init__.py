"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

`request_parser.py` reads the request, and this file writes the answer.
"""

import json
from collections import deque
from contextlib import aclosing

from llmbus.client import Reply
from llmbus.gateway.blocks import BlockBuilder, BlockChange, ContentBlock
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.messages.request_parser import MessagesRequest, read_request
from llmbus.gateway.models import ServedModel
from llmbus.gateway.response_fields import notices_of, probabilities_of
from llmbus.protocol.replies import Usage

_HINTS = "cache_control", "context_management", "inference_geo", "speed"
# The signature proves nothing, but clients send no thinking back without one.
_SIGNATURE = "llmbus"
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def answer(body: Body, caller: Caller) -> Json | Events:
    is_streamed, request = body.take("stream", bool), read_request(body)
    model = await caller.chat_model(body.close(*_HINTS), request.fields)
    if is_streamed:
        return _stream(request, caller, model)
    blocks = BlockBuilder(one_call=request.one_call)
    deque(blocks.read(reply := await caller.ask(model, request.fields)), maxlen=0)
    content = {"content": list(map(_block, blocks.all)), "usage": _usage(reply.usage)}
    return _envelope(caller, model) | content | _stop_fields(reply) | _extra_fields(reply, request)


async def count_tokens(body: Body, caller: Caller) -> Json:
    request = read_request(body)
    model = await caller.chat_model(body.close(*_HINTS), request.fields)
    reply = await caller.count_tokens(model, request.fields)
    return {"input_tokens": reply.count, **notices_of([reply], request.warnings)}


async def _stream(request: MessagesRequest, caller: Caller, model: ServedModel) -> Events:
    blocks, has_begun = BlockBuilder(one_call=request.one_call), False
    async with aclosing(caller.stream(model, request.fields)) as pieces:
        async for piece in pieces:
            # Clients take the size of the conversation from the first event, to compact it in time.
            if not has_begun:
                usage = _usage(piece.usage) | {"output_tokens": 0}
                empty: Json = {
                    "content": [],
                    "stop_reason": None,
                    "stop_sequence": None,
                    "usage": usage,
                }
                yield {"type": "message_start", "message": _envelope(caller, model) | empty}
                has_begun = True
            for event in [event for change in blocks.read(piece) for event in _events(change)]:
                yield event
            if isinstance(piece, Reply):
                ending = {"delta": _stop_fields(piece), "usage": _usage(piece.usage)}
                yield {"type": "message_delta", **ending, **_extra_fields(piece, request)}
                yield {"type": "message_stop"}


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
    limit = "model_context_window_exceeded" if reply.context_full else "max_tokens"
    reason = {"length": limit, "tool_calls": "tool_use"}.get(str(reply.finish_reason), usual)
    return {"stop_reason": reason, "stop_sequence": reply.stop_word}


def _extra_fields(reply: Reply, request: MessagesRequest) -> Json:
    """Returns the fields that llmbus adds to Anthropic's answer."""
    return notices_of([reply], request.warnings) | probabilities_of(reply)


def _usage(usage: Usage | None) -> Json:
    """Returns the usage in Anthropic's form, whose `input_tokens` leaves out the cached ones."""
    usage = usage or Usage(0, 0, 0)
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
