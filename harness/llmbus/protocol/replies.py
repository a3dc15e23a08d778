"""What a worker sends: any number of chunks, then exactly one reply."""

from typing import Any, Literal

from msgspec import Struct

from llmbus.protocol.errors import ErrorCode
from llmbus.protocol.requests import ToolCall

MAX_REPLY_BYTES = 60 << 20  # within a `proto-max-bulk-len` of 64mb
MAX_PUBLISHED_BYTES = 30 << 20  # at 32 MB, Redis drops every subscriber of the channel
MAX_GENERATED_LOGPROBS = 1 << 20  # in one reply, alternatives included

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class Usage(Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # among the completion tokens


class Failure(Struct):
    code: ErrorCode
    message: str


class _Spelled(Struct, kw_only=True, omit_defaults=True):
    bytes: list[int] | None = None  # if they are not whole characters


class Alternative(_Spelled):
    token: str
    id: int
    logprob: float


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Chunk(Struct, kw_only=True, omit_defaults=True):
    id: str | int | None = None
    delta: str
    reasoning: str | None = None  # a piece of the thinking; `delta` is then empty
    seq: int
    index: int | None = None  # of the output, when `n` is more than 1
    logprobs: list[TokenLogprob] | None = None  # of the tokens since the last chunk


class Score(Struct, omit_defaults=True):
    text: str
    logprob: float
    token_logprobs: list[float]
    logprobs: list[TokenLogprob] | None = None


class Ranked(Struct):
    index: int  # of the document
    score: float


class Label(Struct):
    label: str
    score: float


class ToolResult(Struct):
    name: str
    arguments: dict[str, Any]
    result: str


class Generated(Struct, kw_only=True, omit_defaults=True):
    """One sample or beam."""

    text: str
    reasoning: str | None = None
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_results: list[ToolResult] | None = None
    stop_word: str | None = None  # the one of the request's `stop` that ended it
    beam_score: float | None = None
    probabilities: dict[str, float] | None = None  # each of the request's `choices`, with its share


class Reply(Generated, kw_only=True, omit_defaults=True):
    """Has either `finish_reason` or `error`."""

    id: str | int | None = None
    model: str | None = None
    history: str | None = None
    turns: int | None = None
    error: Failure | None = None
    usage: Usage | None = None
    outputs: list[Generated] | None = None
    scores: list[Score] | None = None
    embeddings: list[list[float] | str] | None = None  # a string is base64 of little-endian fp32
    vector_space: str | None = None  # embeddings can be compared only if this is the same
    ranking: list[Ranked] | None = None
    labels: list[list[Label]] | None = None
    tokens: list[int] | None = None
    count: int | None = None
    info: dict[str, Any] | None = None
    truncated: int | None = None
    truncated_inputs: list[int] | None = None
    warnings: list[str] | None = None
    metadata: Any = None
