"""What the chat and the completions endpoints write alike."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from llmbus.client import Reply
from llmbus.gateway.errors import ApiError
from llmbus.protocol.replies import Generated

Json = dict[str, Any]


def envelope(prefix: str, kind: str, model: str) -> Json:
    name = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def not_cancelled(reply: Reply) -> Reply:
    if reply.finish_reason == "cancelled":  # OpenAI has no such finish reason
        raise ApiError(500, "cancelled", "another client of the queue cancelled the request")
    return reply


def outputs_of(reply: Reply, options: Json) -> Sequence[Generated]:
    return (not_cancelled(reply).outputs or [reply])[: choice_count(options)]


def choice_count(options: Json) -> int:
    return int(options["n"])


def usage_of(replies: Sequence[Reply]) -> Json:
    usages = [reply.usage for reply in replies if reply.usage]
    prompt = sum(usage.prompt_tokens for usage in usages)
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)
        },
    }


def finite(logprob: float) -> float:
    return max(logprob, -9999.0)  # OpenAI's stand-in for impossible
