"""What a worker sends for a request: any number of chunks, and then exactly one reply."""

from typing import Any, Literal

from msgspec import Struct

from llmbus.protocol.errors import ErrorCode
from llmbus.protocol.requests import ToolCall

MAX_REPLY_BYTES = 60 << 20  # This fits a Redis whose `proto-max-bulk-len` is 64mb.
MAX_PUBLISHED_BYTES = 30 << 20  # At 32 MB, Redis drops every subscriber of the channel.
MAX_GENERATED_LOGPROBS = 1 << 20  # This limits one reply, alternatives included.

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class Usage(Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # These are counted among the completion tokens too.
    image_tokens: int = 0  # These are counted among the prompt's.


class Failure(Struct):
    code: ErrorCode
    message: str


class _Spelled(Struct, kw_only=True, omit_defaults=True):
    bytes: list[int] | None = None  # A token has these only if it is not whole characters.


class Alternative(_Spelled):
    """A token that the model could have written, with its logprob."""

    token: str
    id: int
    logprob: float


class TokenLogprob(Alternative):
    """A token with its logprob, and the likeliest tokens at its position."""

    top_logprobs: list[Alternative]


class Chunk(Struct, kw_only=True, omit_defaults=True):
    """One piece of a streamed reply. `seq` counts a request's chunks from 0."""

    id: str | int | None = None
    delta: str
    reasoning: str | None = None  # If this holds a piece of the thinking, `delta` is empty.
    seq: int
    index: int | None = None  # This numbers the output if `n` is more than 1.
    logprobs: list[TokenLogprob] | None = None  # These cover the tokens since the last chunk.
    usage: Usage | None = None  # The first chunk has this, with the counts of the prompt.


class Score(Struct, omit_defaults=True):
    """The logprob of one continuation, and of each of its tokens."""

    text: str
    logprob: float
    token_logprobs: list[float]
    logprobs: list[TokenLogprob] | None = None


class Ranked(Struct):
    """The score of the request's document at `index`."""

    index: int
    score: float


class Label(Struct):
    label: str
    score: float


class ToolResult(Struct):
    """A call that the worker ran with one of its plugins."""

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
    # This is the one of the request's `stop` words that ended the text.
    stop_word: str | None = None
    context_full: bool = False  # With the finish reason "length", this says that no room was left.
    beam_score: float | None = None
    # This maps each of the request's `choices` to its share of the probability.
    probabilities: dict[str, float] | None = None


class Reply(Generated, kw_only=True, omit_defaults=True):
    """The final message for a request. It has either `finish_reason` or `error`."""

    id: str | int | None = None
    model: str | None = None
    history: str | None = None
    turns: int | None = None
    error: Failure | None = None
    usage: Usage | None = None
    outputs: list[Generated] | None = None
    scores: list[Score] | None = None
    # A string is the base64 of little-endian fp32 values.
    embeddings: list[list[float] | str] | None = None
    vector_space: str | None = None  # Embeddings can be compared only if this is the same.
    ranking: list[Ranked] | None = None
    labels: list[list[Label]] | None = None
    tokens: list[int] | None = None
    count: int | None = None
    info: dict[str, Any] | None = None
    truncated: int | None = None
    truncated_inputs: list[int] | None = None
    warnings: list[str] | None = None
    metadata: Any = None
