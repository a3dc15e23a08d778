"""`/v1/chat/completions`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from llmbus.gateway.answers import Json, choice_count, envelope, finite, outputs_of, usage_of
from llmbus.gateway.bodies import Asked
from llmbus.gateway.models import Route
from llmbus.protocol.replies import Alternative, Generated


async def answer(asked: Asked, route: Route) -> Json:
    reply = await route.client.ask(asked.inputs[0], adapter=route.adapter, **asked.options)
    choices = []
    for index, output in enumerate(outputs_of(reply, asked.options)):
        calls = _calls(output, asked)
        message: Json = {"role": "assistant", "content": output.text or (None if calls else "")}
        message |= _thinking(output.reasoning)
        message |= {"tool_calls": calls} if calls else {}
        choices.append({"index": index, "message": message, **_ending(output, asked)})
    head = envelope("chatcmpl", "chat.completion", route.name)
    return head | {"choices": choices, "usage": usage_of([reply])}


async def stream(asked: Asked, route: Route) -> AsyncGenerator[Json]:
    head = envelope("chatcmpl", "chat.completion.chunk", route.name)
    head |= {"usage": None} if asked.include_usage else {}
    begun: set[int] = set()

    def events(index: int, delta: Json, **ending: object) -> list[Json]:
        """Clients join repeated strings, so the role is sent only once."""
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        opening = [] if index in begun else [choice | {"delta": {"role": "assistant"}}]
        begun.add(index)
        return [head | {"choices": [c]} for c in [*opening, choice | {"delta": delta, **ending}]]

    pieces = route.client.stream(asked.inputs[0], adapter=route.adapter, **asked.options)
    async with aclosing(pieces.chunks()) as chunks:
        async for chunk in chunks:
            if (index := chunk.index or 0) < choice_count(asked.options):
                for event in events(index, _thinking(chunk.reasoning) or {"content": chunk.delta}):
                    yield event
    for index, output in enumerate(outputs_of(pieces.reply, asked.options)):
        calls = [call | {"index": number} for number, call in enumerate(_calls(output, asked))]
        last = events(index, {"tool_calls": calls}) if calls else []
        for event in last + events(index, {}, **_ending(output, asked)):
            yield event
    if asked.include_usage:
        yield head | {"choices": [], "usage": usage_of([pieces.reply])}


def _thinking(reasoning: str | None) -> Json:
    """Under both names, since clients are split between them."""
    return {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}


def _calls(output: Generated, asked: Asked) -> list[Json]:
    calls = (output.tool_calls or [])[: 1 if asked.one_call else None]
    return [{"id": call.id, "type": "function", "function": call.function} for call in calls]


def _ending(output: Generated, asked: Asked) -> Json:
    content = [
        _token(token) | {"top_logprobs": list(map(_token, token.top_logprobs))}
        for token in output.logprobs or ()
    ]
    logprobs = {"content": content} if "logprobs" in asked.options else None
    return {"finish_reason": output.finish_reason, "logprobs": logprobs}


def _token(token: Alternative) -> Json:
    whole = "\ufffd" not in token.token  # a part of a character reaches us without its bytes
    spelled = list(token.token.encode()) if whole else None
    return {"token": token.token, "logprob": finite(token.logprob), "bytes": spelled}
