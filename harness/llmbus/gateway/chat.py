"""OpenAI's `/v1/chat/completions`, streamed or whole."""

from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from llmbus.client import Reply
from llmbus.gateway import request_fields, tools
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.content import content_of
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.gateway.models import ServedModel
from llmbus.gateway.response_fields import (
    envelope,
    logprobs_of,
    notices_of,
    probabilities_of,
    usage_of,
)
from llmbus.protocol.replies import Generated, TokenLogprob
from llmbus.protocol.requests import NO_LIMIT


@dataclass(frozen=True)
class _ChatRequest:
    """A parsed request: the worker's `fields`, and the options that only shape the answer."""

    fields: Json
    include_usage: bool
    one_call: bool
    as_functions: bool  # The request used `functions`, the form from before `tools`.
    warnings: list[str]

    def outputs(self, reply: Reply) -> list[Generated]:
        return (reply.outputs or [reply])[: self.fields["n"]]


async def answer(body: Body, caller: Caller) -> Json | Events:
    is_streamed, request = body.take("stream", bool), _parse(body)
    model = await caller.chat_model(body.close(), request.fields)
    if is_streamed:
        return _stream(request, caller, model)
    reply, choices = await caller.ask(model, request.fields), []
    for index, output in enumerate(request.outputs(reply)):
        calls = _tool_call_fields(output, request)
        message = {"role": "assistant", "content": output.text or (None if calls else "")}
        full_message = message | _reasoning_fields(output.reasoning) | calls
        ending = _finish_fields(output, request) | _logprobs(output.logprobs, request)
        choices.append({"index": index, "message": full_message, **ending})
    head = envelope(caller.id, "chat.completion", model.name) | notices_of(
        [reply], request.warnings
    )
    return head | {"choices": choices, "usage": usage_of([reply])}


def _parse(body: Body) -> _ChatRequest:
    messages = list(map(_message, body.require("messages", list[Json])))
    logprobs, alternatives = body.take("logprobs", bool), body.take("top_logprobs", int, 0)
    if alternatives and not logprobs:
        raise bad_request('top_logprobs needs "logprobs": true', "top_logprobs")
    if body.take("modalities", list[str], ["text"]) != ["text"]:
        raise unsupported("the only modality is text", "modalities")
    functions = body.take("functions", list[Json])
    declared = [*body.take("tools", list[Json], []), *(functions or ())]
    choice = body.take("tool_choice", Any, body.take("function_call", Any))
    own_tools, warnings = tools.without_hosted(declared, choice)
    offered = tools.callable_now(map(tools.function_of, own_tools), (), choice, can_search=False)
    max_tokens = body.take("max_tokens", Any, NO_LIMIT)
    own = {
        "messages": messages,
        "n": body.take("n", int, 1),
        "max_tokens": body.take("max_completion_tokens", int, max_tokens),
        "logprobs": alternatives if logprobs else None,
        "json_schema": request_fields.schema_of(
            "response_format", body.take("response_format", Json)
        ),
        **tools.tool_fields(offered, choice),
    }
    return _ChatRequest(
        request_fields.common_fields(body, own),
        include_usage=bool(body.take("stream_options", Json, {}).get("include_usage")),
        one_call=not body.take("parallel_tool_calls", bool, True),
        as_functions=bool(functions),
        warnings=warnings,
    )


def _message(given: Json) -> Json:
    """Converts a message to a worker's form: its parts, and tools in place of functions."""
    message = dict(given)
    if given.get("role") == "function":
        message["role"] = "tool"
    if isinstance(content := given.get("content"), list):
        from_tool = message.get("role") == "tool"
        message["content"] = content_of("messages", content, from_tool=from_tool)
    if function := message.pop("function_call", None):
        message["tool_calls"] = [{"function": function}]
    return message


async def _stream(request: _ChatRequest, caller: Caller, model: ServedModel) -> Events:
    head = envelope(caller.id, "chat.completion.chunk", model.name)
    head |= {"usage": None} if request.include_usage else {}
    begun: set[int] = set()
    scored = Counter[int]()

    def events(index: int, delta: Json, **more: object) -> list[Json]:
        """Returns the chunks for a delta. The role is sent once, as clients join all strings."""
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        opening = [] if index in begun else [choice | {"delta": {"role": "assistant"}}]
        begun.add(index)
        return [head | {"choices": [c]} for c in [*opening, choice | {"delta": delta, **more}]]

    async with aclosing(caller.stream(model, request.fields)) as pieces:
        async for piece in pieces:
            if isinstance(piece, Reply):
                reply = piece
                break
            index, delta = (
                piece.index or 0,
                _reasoning_fields(piece.reasoning) or {"content": piece.delta},
            )
            scored[index] += len(piece.logprobs or ())
            for event in events(index, delta, **_logprobs(piece.logprobs, request)):
                yield event
    head |= notices_of([reply], request.warnings)
    for index, output in enumerate(request.outputs(reply)):
        calls = _tool_call_fields(output, request)
        for number, each in enumerate(calls.get("tool_calls", ())):
            each["index"] = number
        # Tokens that wrote no text came in no chunk, so their logprobs go out at the end.
        rest = _logprobs((output.logprobs or [])[scored[index] :], request)
        last = events(index, calls) if calls else []
        for event in last + events(index, {}, **_finish_fields(output, request), **rest):
            yield event
    if request.include_usage:
        yield head | {"choices": [], "usage": usage_of([reply])}


def _reasoning_fields(reasoning: str | None) -> Json:
    """Returns the reasoning under both of its usual names, since clients are split between them."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}


def _tool_call_fields(output: Generated, request: _ChatRequest) -> Json:
    if not (calls := (output.tool_calls or [])[: 1 if request.one_call else None]):
        return {}
    if request.as_functions:
        return {"function_call": calls[0].function}
    return {"tool_calls": [{"id": c.id, "type": "function", "function": c.function} for c in calls]}


def _finish_fields(output: Generated, request: _ChatRequest) -> Json:
    is_function = request.as_functions and output.tool_calls
    reason = "function_call" if is_function else output.finish_reason
    return {"finish_reason": reason, **probabilities_of(output)}


def _logprobs(tokens: list[TokenLogprob] | None, request: _ChatRequest) -> Json:
    return {"logprobs": {"content": logprobs_of(tokens)} if "logprobs" in request.fields else None}
