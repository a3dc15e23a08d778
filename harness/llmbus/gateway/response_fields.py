"""Writes the parts of an answer that several HTTP APIs share: usage, logprobs and warnings."""

import time
from collections.abc import Iterable, Sequence

from llmbus.client import Reply
from llmbus.gateway.bodies import Json, without_none
from llmbus.protocol.replies import Alternative, Generated, TokenLogprob, Usage


def envelope(answer_id: str, kind: str, model: str) -> Json:
    return {"id": answer_id, "object": kind, "created": int(time.time()), "model": model}


def usage_of(replies: Sequence[Reply]) -> Json:
    usages = [reply.usage for reply in replies if reply.usage]
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {
            "cached_tokens": sum(usage.cached_tokens for usage in usages),
            **image_tokens_of(usages),
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)
        },
    }


def image_tokens_of(usages: Iterable[Usage]) -> Json:
    return without_none({"image_tokens": sum(usage.image_tokens for usage in usages) or None})


def notices_of(replies: Sequence[Reply], own_warnings: Sequence[str] = ()) -> Json:
    """Returns `truncated`, the count of tokens that were cut, and the `warnings` of all sides."""
    workers = (text for reply in replies for text in reply.warnings or ())
    warnings = dict.fromkeys([*own_warnings, *workers])
    truncated = sum(reply.truncated or 0 for reply in replies)
    return without_none({"truncated": truncated or None, "warnings": list(warnings) or None})


def probabilities_of(output: Generated) -> Json:
    return without_none({"probabilities": output.probabilities})


def finite(logprob: float) -> float:
    return max(logprob, -9999.0)  # JSON has no -inf, and this is OpenAI's stand-in for it.


def bytes_of(token: Alternative) -> bytes:
    return token.token.encode() if token.bytes is None else bytes(token.bytes)


def logprobs_of(tokens: Iterable[TokenLogprob] | None) -> list[Json]:
    def one(token: Alternative) -> Json:
        spelled = list(bytes_of(token))
        return {"token": token.token, "logprob": finite(token.logprob), "bytes": spelled}

    return [one(t) | {"top_logprobs": list(map(one, t.top_logprobs))} for t in tokens or ()]
