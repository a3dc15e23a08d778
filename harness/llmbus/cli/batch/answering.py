"""Asks for one row, and judges what came of it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmbus.client.batch.retrying import retry_overloaded
from llmbus.client.relay import Relay
from llmbus.client.streams import succeeded
from llmbus.concurrency import together
from llmbus.protocol import Reply, RequestError
from llmbus.protocol.replies import Failure, Score

# What decides the prompt, or the request's place in the queue.
_OF_A_SCORE = (
    *("messages", "prompt", "text", "history", "turns", "system", "adapter", "truncate"),
    *("reasoning_effort", "chat_template_kwargs", "priority", "timeout"),
)


class Problem(NamedTuple):
    code: str
    message: str


@dataclass(frozen=True)
class Result:
    reply: Reply
    problem: Problem | None = None  # of a failed row, which may still have a text
    probabilities: Mapping[str, float] | None = None  # of each of the request's choices

    @classmethod
    def of(cls, error: RequestError) -> "Result":
        reply = Reply(text="", error=Failure(error.code, error.message))
        return cls(reply, Problem(error.code, error.message))


async def answer(
    client: Relay, fields: Mapping[str, Any], name: str | None, *, score_choices: bool
) -> Result:
    """With a `name`, its requests outlive this process."""

    async def ask(own: Mapping[str, Any], part: str = "") -> Reply:
        async def attempt(suffix: str) -> Reply:
            return succeeded(await client.answer({**own, "id": name and name + part + suffix}))

        return await retry_overloaded(attempt)

    async def scores() -> Reply:
        try:
            own = {field: fields.get(field) for field in _OF_A_SCORE}
            return await ask(own | {"score": fields["choices"]}, "-scores")
        except RequestError as error:
            if error.code != "unsupported":  # the label is still worth having
                raise
            return Reply(text="")

    work = [ask(fields), scores()] if score_choices and fields.get("choices") else [ask(fields)]
    try:
        reply, *scored = await together(work)
    except RequestError as error:
        return Result.of(error)
    probabilities = _probabilities(scored[0].scores) if scored and scored[0].scores else None
    return Result(reply, _problem(fields, reply), probabilities)


def _problem(fields: Mapping[str, Any], reply: Reply) -> Problem | None:
    for output in reply.outputs or [reply]:
        if output.finish_reason == "length" and not fields.get("ignore_eos"):
            return Problem("cut_off", "the reply was cut off; raise --max-new-tokens")
        if output.finish_reason == "stop" and not _is_whole(fields, output.text, output.stop_word):
            return Problem("invalid", "a stop word ended the reply before it was valid")
    return None


def _is_whole(fields: Mapping[str, Any], text: str, stop_word: str | None) -> bool:
    """Only a stop word can end a constrained reply early."""
    if stop_word is None:
        return True
    if fields.get("json_schema") is not None:
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return False
    if fields.get("regex") or fields.get("grammar"):
        return False
    return not fields.get("choices") or text in fields["choices"]


def _probabilities(scores: Sequence[Score]) -> dict[str, float]:
    """Among the choices. One that begins another, as "bug" does "bug fix", gives up that share."""
    peak = max(score.logprob for score in scores)
    shares: dict[str, float] = {}
    for score in sorted(scores, key=lambda each: -len(each.token_logprobs)):
        given_up = sum(shares[other.text] for other in scores if _begins(score, other))
        shares[score.text] = max(0.0, math.exp(score.logprob - peak) - given_up)
    total = sum(shares.values())
    return {score.text: shares[score.text] / total for score in scores}


def _begins(short: Score, long: Score) -> bool:
    """Token for token, which their log-probabilities show."""
    count = len(short.token_logprobs)
    return (
        count < len(long.token_logprobs)
        and long.text.startswith(short.text)
        and math.isclose(sum(long.token_logprobs[:count]), short.logprob, abs_tol=1e-3)
    )
