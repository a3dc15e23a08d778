"""`/v1/chat/completions`."""

from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from llmbus.client import Reply
from llmbus.gateway import request_fields
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.gateway.models import Route
from llmbus.gateway.response_fields import (
    envelope,
    logprobs_of,
    probabilities_of,
    remarks_of,
    usage_of,
)
from llmbus.protocol.replies import Generated, TokenLogprob


@dataclass(frozen=True)
class _Asked:
    fields: Json
    include_usage: bool
    one_call: bool
    as_functions: bool  # the form from before `tools`

    def outputs(self, reply: Reply) -> list[Generated]:
        return (reply.outputs or [reply])[: self.fields["n"]]


async def answer(body: Body, caller: Caller) -> Json | Events:
    streams, asked = body.take("stream", bool), _read(body)
    route = await caller.models.find(body.close())
    if streams:
        return _stream(asked, caller, route)
    reply, choices = await caller.ask(route, asked.fields), []
    for index, output in enumerate(asked.outputs(reply)):
        calls = _calls(output, asked)
        message = {"role": "assistant", "content": output.text or (None if calls else "")}
        said = message | _thinking(output.reasoning) | calls
        ending = _finish(output, asked) | _logprobs(output.logprobs, asked)
        choices.append({"index": index, "message": said, **ending})
    head = envelope(caller.id, "chat.completion", route.name) | remarks_of([reply])
    return head | {"choices": choices, "usage": usage_of([reply])}


def _read(body: Body) -> _Asked:
    messages = list(map(_message, body.require("messages", list[Json])))
    logprobs, alternatives = body.take("logprobs", bool), body.take("top_logprobs", int, 0)
    if alternatives and not logprobs:
        raise bad_request('top_logprobs needs "logprobs": true', "top_logprobs")
    if body.take("modalities", list[str], ["text"]) != ["text"]:
        raise unsupported("the only modality is text", "modalities")
    functions = body.take("functions", list[Json])
    tools = map(request_fields.tool, [*body.take("tools", list[Json], []), *(functions or ())])
    own = {
        "messages": messages,
        "n": body.take("n", int, 1),
        "max_tokens": body.take("max_completion_tokens", int, body.take("max_tokens", Any)),
        "logprobs": alternatives if logprobs else None,
        "json_schema": request_fields.schema_of(
            "response_format", body.take("response_format", Json)
        ),
        **request_fields.offer(
            tools, body.take("tool_choice", Any, body.take("function_call", Any))
        ),
    }
    return _Asked(
        request_fields.options(body, own),
        include_usage=bool(body.take("stream_options", Json, {}).get("include_usage")),
        one_call=not body.take("parallel_tool_calls", bool, True),
        as_functions=bool(functions),
    )


def _message(given: Json) -> Json:
    message = dict(given)
    if isinstance(given.get("content"), list):
        message["content"] = request_fields.text_of("messages", given["content"])
    if given.get("role") == "function":
        message["role"] = "tool"
    if function := message.pop("function_call", None):
        message["tool_calls"] = [{"function": function}]
    return message


async def _stream(asked: _Asked, caller: Caller, route: Route) -> Events:
    head = envelope(caller.id, "chat.completion.chunk", route.name)
    head |= {"usage": None} if asked.include_usage else {}
    begun: set[int] = set()
    scored = Counter[int]()

    def events(index: int, delta: Json, **more: object) -> list[Json]:
        """Clients join repeated strings, so the role is sent only once."""
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        opening = [] if index in begun else [choice | {"delta": {"role": "assistant"}}]
        begun.add(index)
        return [head | {"choices": [c]} for c in [*opening, choice | {"delta": delta, **more}]]

    async with aclosing(caller.stream(route, asked.fields)) as pieces:
        async for piece in pieces:
            if isinstance(piece, Reply):
                reply = piece
                break
            index, delta = piece.index or 0, _thinking(piece.reasoning) or {"content": piece.delta}
            scored[index] += len(piece.logprobs or ())
            for event in events(index, delta, **_logprobs(piece.logprobs, asked)):
                yield event
    head |= remarks_of([reply])
    for index, output in enumerate(asked.outputs(reply)):
        calls = _calls(output, asked)
        for number, each in enumerate(calls.get("tool_calls", ())):
            each["index"] = number
        rest = _logprobs((output.logprobs or [])[scored[index] :], asked)  # of tokens with no text
        last = events(index, calls) if calls else []
        for event in last + events(index, {}, **_finish(output, asked), **rest):
            yield event
    if asked.include_usage:
        yield head | {"choices": [], "usage": usage_of([reply])}


def _thinking(reasoning: str | None) -> Json:
    """Under both names, since clients are split between them."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}


def _calls(output: Generated, asked: _Asked) -> Json:
    if not (calls := (output.tool_calls or [])[: 1 if asked.one_call else None]):
        return {}
    if asked.as_functions:
        return {"function_call": calls[0].function}
    return {"tool_calls": [{"id": c.id, "type": "function", "function": c.function} for c in calls]}


def _finish(output: Generated, asked: _Asked) -> Json:
    is_function = asked.as_functions and output.tool_calls
    reason = "function_call" if is_function else output.finish_reason
    return {"finish_reason": reason, **probabilities_of(output)}


def _logprobs(tokens: list[TokenLogprob] | None, asked: _Asked) -> Json:
    return {"logprobs": {"content": logprobs_of(tokens)} if "logprobs" in asked.fields else None}
