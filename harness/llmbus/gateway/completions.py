"""`/v1/completions`, with the `echo` and `logprobs` that evaluation harnesses score by."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from llmbus.client import Reply
from llmbus.concurrency import together
from llmbus.gateway.answers import Json, choice_count, envelope, finite, outputs_of, usage_of
from llmbus.gateway.bodies import Asked
from llmbus.gateway.models import Route
from llmbus.protocol.replies import Generated, TokenLogprob, Usage


@dataclass(frozen=True)
class _Echo:
    """The prompt as it is handed back. Its first token has no probability."""

    text: str = ""
    first: list[str] = field(default_factory=list)
    rest: Sequence[TokenLogprob] = ()
    count: int = 0

    def alone(self) -> Reply:
        return Reply(text="", finish_reason="length", usage=Usage(self.count, 0, 0))


async def answer(asked: Asked, route: Route) -> Json:
    async def complete(prompt: Any) -> tuple[_Echo, Reply]:
        echo = await _echo(prompt, asked, route)
        if asked.options["max_tokens"] == 0:
            return echo, echo.alone()
        return echo, await route.client.ask(prompt=prompt, adapter=route.adapter, **asked.options)

    results = await together([complete(prompt) for prompt in asked.inputs])
    choices = [
        {"text": echo.text + output.text, **_ending(echo, output, asked)}
        for echo, reply in results
        for output in outputs_of(reply, asked.options)
    ]
    return envelope("cmpl", "text_completion", route.name) | {
        "choices": [choice | {"index": index} for index, choice in enumerate(choices)],
        "usage": usage_of([reply for _, reply in results]),
    }


async def stream(asked: Asked, route: Route) -> AsyncGenerator[Json]:
    """Several prompts stream one after another."""
    head = envelope("cmpl", "text_completion", route.name)
    head |= {"usage": None} if asked.include_usage else {}
    replies: list[Reply] = []
    unsent: dict[int, str] = {}  # the echo goes in front of each choice's first text

    def event(index: int, text: str, **ending: object) -> Json:
        place = len(replies) * choice_count(asked.options) + index
        choice = {"index": place, "text": unsent.pop(index) + text if index in unsent else text}
        return head | {"choices": [choice | {"logprobs": None, "finish_reason": None, **ending}]}

    for prompt in asked.inputs:
        echo = await _echo(prompt, asked, route)
        reply = echo.alone()
        pieces = None
        if asked.options["max_tokens"] != 0:
            pieces = route.client.stream(prompt=prompt, adapter=route.adapter, **asked.options)
        unsent.update(dict.fromkeys(range(choice_count(asked.options)), echo.text))
        if pieces:
            async with aclosing(pieces.chunks()) as chunks:
                async for chunk in chunks:
                    if (index := chunk.index or 0) < choice_count(asked.options):
                        yield event(index, chunk.delta)
            reply = pieces.reply
        for index, output in enumerate(outputs_of(reply, asked.options)):
            yield event(index, "", **_ending(echo, output, asked))
        replies.append(reply)
    if asked.include_usage:
        yield head | {"choices": [], "usage": usage_of(replies)}


async def _echo(prompt: Any, asked: Asked, route: Route) -> _Echo:
    if not asked.echo:
        return _Echo()
    client, logprobs = route.client, asked.options.get("logprobs")
    whole = await client.tokenize(prompt=prompt)
    tokens = whole.tokens or []
    if logprobs is None or not tokens:
        return _Echo(whole.text, count=len(tokens))
    first = await client.tokenize(prompt=tokens[:1])
    scored = await client.ask(prompt=tokens, echo=True, logprobs=logprobs, adapter=route.adapter)
    rest = [token for score in scored.scores or () for token in score.logprobs or ()]
    return _Echo(whole.text, [first.text], rest, len(tokens))


def _ending(echo: _Echo, output: Generated, asked: Asked) -> Json:
    if "logprobs" not in asked.options:
        return {"finish_reason": output.finish_reason, "logprobs": None}
    scored = [*echo.rest, *(output.logprobs or ())]
    tokens = [*echo.first, *(token.token for token in scored)]
    unscored = [None] * len(echo.first)
    logprobs = {
        "tokens": tokens,
        "token_logprobs": [*unscored, *(finite(token.logprob) for token in scored)],
        "top_logprobs": [*unscored, *map(_alternatives, scored)],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }
    return {"finish_reason": output.finish_reason, "logprobs": logprobs}


def _alternatives(token: TokenLogprob) -> dict[str, float]:
    """The chosen token is always among them. Of two that are spelled alike, the likelier stays."""
    found: dict[str, float] = {}
    for each in [*token.top_logprobs, token]:
        found.setdefault(each.token, finite(each.logprob))
    return found
