"""OpenAI's `/v1/completions`, with the `echo` and `logprobs` that evaluation harnesses use."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from llmbus.client import Reply
from llmbus.concurrency import together
from llmbus.gateway import request_fields
from llmbus.gateway.bodies import Body, Json
from llmbus.gateway.caller import Caller, Events
from llmbus.gateway.errors import bad_request, unsupported
from llmbus.gateway.models import ServedModel
from llmbus.gateway.response_fields import (
    bytes_of,
    envelope,
    finite,
    notices_of,
    probabilities_of,
    usage_of,
)
from llmbus.protocol.replies import Generated, TokenLogprob, Usage
from llmbus.protocol.requests import MAX_OUTPUTS

MAX_PROMPTS = 256
_LEGACY_MAX_TOKENS = 16


@dataclass(frozen=True)
class _Echo:
    """The prompt as `echo` returns it, with `count` tokens.

    Its `first` token has no logprob, since nothing precedes it. `rest` has those of the others.
    """

    text: str = ""
    first: str | None = None
    rest: Sequence[TokenLogprob] = ()
    count: int = 0


class _Choice:
    """Writes one output, whole or piece by piece. The echo goes in front of the first piece."""

    def __init__(self, index: int, echo: _Echo, *, has_logprobs: bool) -> None:
        self._index = index
        self._echo = echo
        self._has_logprobs = has_logprobs
        self._characters = self._scored = 0

    def piece(self, text: str, tokens: Sequence[TokenLogprob], finish: str | None = None) -> Json:
        echo, self._echo = self._echo, _Echo()
        self._scored += len(tokens)
        logprobs = self._logprobs(echo.first, [*echo.rest, *tokens]) if self._has_logprobs else None
        written = {"text": echo.text + text, "logprobs": logprobs, "finish_reason": finish}
        return {"index": self._index, **written}

    def end(self, text: str, output: Generated) -> Json:
        rest = (output.logprobs or [])[self._scored :]
        return self.piece(text, rest, output.finish_reason) | probabilities_of(output)

    def _logprobs(self, first: str | None, scored: Sequence[TokenLogprob]) -> Json:
        firsts = [] if first is None else [first]
        unscored = [None] * len(firsts)
        token_bytes = [*map(str.encode, firsts), *map(bytes_of, scored)]
        return {
            "tokens": [*firsts, *(token.token for token in scored)],
            "token_logprobs": [*unscored, *(finite(token.logprob) for token in scored)],
            "top_logprobs": [*unscored, *map(_alternatives, scored)],
            "text_offset": list(map(self._offset, token_bytes)),
        }

    def _offset(self, token: bytes) -> int:
        """Returns the offset of the character that holds the token's first byte, and advances."""
        begins = [byte & 0xC0 != 0x80 for byte in token]
        offset = self._characters - (begins[:1] == [False])
        self._characters += sum(begins)
        return max(0, offset)


@dataclass(frozen=True)
class _Completer:
    """Completes the prompts of one HTTP request, each as a worker request of its own."""

    caller: Caller
    model: ServedModel
    fields: Json
    echoes: bool

    async def answer(self, prompts: list[Any]) -> Json:
        async def complete(number: int, prompt: Any) -> tuple[list[Json], Reply]:
            choices, reply = await self._begin(number, prompt)
            fields = self.fields | {"prompt": prompt}
            reply = reply or await self.caller.ask(self.model, fields, _part(number))
            pairs = zip(choices, reply.outputs or [reply], strict=False)
            return [choice.end(output.text, output) for choice, output in pairs], reply

        results = await together([complete(*each) for each in enumerate(prompts)])
        replies = [reply for _, reply in results]
        return envelope(self.caller.id, "text_completion", self.model.name) | {
            "choices": [choice for choices, _ in results for choice in choices],
            "usage": usage_of(replies),
            **notices_of(replies),
        }

    async def stream(self, prompts: list[Any], *, include_usage: bool) -> Events:
        """Yields the chunks of each prompt in turn."""
        head = envelope(self.caller.id, "text_completion", self.model.name)
        head |= {"usage": None} if include_usage else {}
        replies = []
        for number, prompt in enumerate(prompts):
            choices, reply = await self._begin(number, prompt)
            fields = self.fields | {"prompt": prompt}
            async with aclosing(self.caller.stream(self.model, fields, _part(number))) as pieces:
                while reply is None:
                    if isinstance(piece := await anext(pieces), Reply):
                        reply = piece
                    else:
                        choice = choices[piece.index or 0]
                        yield head | {"choices": [choice.piece(piece.delta, piece.logprobs or ())]}
            for choice, output in zip(choices, reply.outputs or [reply], strict=False):
                yield head | {"choices": [choice.end("", output)], **notices_of([reply])}
            replies.append(reply)
        if include_usage:
            yield head | {"choices": [], "usage": usage_of(replies), **notices_of(replies)}

    async def _begin(self, number: int, prompt: Any) -> tuple[list[_Choice], Reply | None]:
        """Returns a prompt's choices, and also its reply if `max_tokens` is 0.

        In that case nothing is generated, and only the echo is wanted.
        """
        echo = await self._echo(_part(number), prompt) if self.echoes else _Echo()
        count, scores = self.fields["n"], "logprobs" in self.fields
        # A worker refuses more outputs than this anyway.
        indices = range(number * count, (number + 1) * count)[:MAX_OUTPUTS]
        echo_only = Reply(text="", finish_reason="length", usage=Usage(echo.count, 0, 0))
        choices = [_Choice(index, echo, has_logprobs=scores) for index in indices]
        return choices, None if self.fields["max_tokens"] else echo_only

    async def _echo(self, part: str, prompt: Any) -> _Echo:
        """Has a worker tokenize the prompt, and score it too if logprobs were asked for."""

        async def ask(name: str, **fields: Any) -> Reply:
            return await self.caller.ask(self.model, fields, f"{part}-{name}")

        whole = await ask("echo", op="tokenize", prompt=prompt)
        tokens, logprobs = whole.tokens or [], self.fields.get("logprobs")
        if logprobs is None or not tokens:
            return _Echo(whole.text, count=len(tokens))
        first = await ask("first", op="tokenize", prompt=tokens[:1])
        # Scoring fills the prefix cache too, so it needs the salt. The prompt is never truncated,
        # since each token needs its own score.
        scoring_fields = {"cache_salt": self.fields.get("cache_salt"), "truncate": "error"}
        scored = await ask("scores", prompt=tokens, echo=True, logprobs=logprobs, **scoring_fields)
        rest = [token for score in scored.scores or () for token in score.logprobs or ()]
        return _Echo(whole.text, first.text, rest, len(tokens))


async def answer(body: Body, caller: Caller) -> Json | Events:
    prompt = body.require("prompt", str | list[Any])
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    if len(prompts) > MAX_PROMPTS:
        raise bad_request(f"send at most {MAX_PROMPTS} prompts at once", "prompt")
    echoes, streams = body.take("echo", bool, False), body.take("stream", bool)
    include_usage = bool(body.take("stream_options", Json, {}).get("include_usage"))
    fields = _fields(body, echoes=echoes)
    completer = _Completer(caller, await caller.models.find(body.close()), fields, echoes)
    if streams:
        return completer.stream(prompts, include_usage=include_usage)
    return await completer.answer(prompts)


def _fields(body: Body, *, echoes: bool) -> Json:
    n = body.take("n", int, 1)
    if body.take("best_of", int, n) not in (1, n):
        raise unsupported("best_of is not supported; use n", "best_of")
    if body.take("suffix", str):
        raise unsupported("suffix is not supported; leave it out", "suffix")
    own = {
        "n": n,
        "max_tokens": body.take("max_tokens", int, _LEGACY_MAX_TOKENS),
        "logprobs": body.take("logprobs", int),
        "json_schema": request_fields.schema_of(
            "response_format", body.take("response_format", Json)
        ),
    }
    if own["max_tokens"] == 0 and not (echoes and n == 1):
        raise bad_request("max_tokens 0 needs echo, and an n of 1", "max_tokens")
    if echoes and own["logprobs"] is not None and own["max_tokens"] == 1:
        # Scorers drop the last logprob as the generated one, so an end token must be listed too.
        own["ignore_eos"] = True
    return request_fields.common_fields(body, own, chat=False)


def _part(number: int) -> str:
    return f"-{number}" if number else ""


def _alternatives(token: TokenLogprob) -> dict[str, float]:
    """Returns a position's top logprobs by text, always with the chosen token among them.

    If two tokens have the same text, the likelier one stays.
    """
    found: dict[str, float] = {}
    for each in [*token.top_logprobs, token]:
        found.setdefault(each.token, finite(each.logprob))
    return found
