"""What crosses between the event loop and the model thread, and the shape of a back end."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from llmbus.protocol import RequestError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repetition_in_prompt: bool = True  # an encoder's input is not text that the output repeats
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppressed_ids: frozenset[int] = frozenset()  # the checkpoint forbids these tokens


class Adapter(Protocol):
    """Loaded weights, in whatever form the back end that loaded them applies them."""

    @property
    def digest(self) -> str:
        """Of the content, so that cached keys and values never outlive their weights."""


class Constraint(Protocol):
    """A compiled grammar, in whatever form the back end that compiled it applies it."""


@dataclass(frozen=True)
class Pooling:
    """Asks for a vector of each text, in place of tokens. The texts lie end to end in a prompt."""

    lengths: Sequence[int]
    token_types: Sequence[int]
    skipped: int = 0  # tokens at the start of each, which are read but not pooled
    dimensions: int | None = None
    normalize: bool = False


@dataclass(frozen=True, eq=False)
class Job:
    """Tokens to continue. They are its whole state: to resume a job, submit its tokens again."""

    prompt: Sequence[int]
    max_new_tokens: int  # beyond `generated`; 0 only scores
    generated: Sequence[int] = ()  # earlier output, which penalties and a constraint count
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0
    adapter: Adapter | None = None
    cache_salt: str | None = None  # only jobs with the same one share cached prefixes
    constraint: Constraint | None = None
    logprobs: int | None = None  # alternatives to report with each token
    score_from: int | None = None  # report the log-probabilities of the prompt from here on
    branches: int = 0  # for beam search: report this many best tokens after biases and masks
    request: str | None = None  # jobs of one request share its part of the model
    pooling: Pooling | None = None

    @cached_property
    def cache_key(self) -> str | None:
        """What two jobs must have in common, besides their tokens, to share keys and values."""
        adapter = self.adapter.digest if self.adapter else None
        if self.cache_salt is None:
            return adapter
        # As a digest, a caller's text cannot spell the rest of another job's key.
        return f"{adapter or ''}/{hashlib.sha256(self.cache_salt.encode()).hexdigest()}"


class TokenScore(NamedTuple):
    logprob: float
    alternatives: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Output:
    """A job's progress in one step."""

    job: Job
    tokens: Sequence[int] = ()
    scores: Sequence[TokenScore] = ()  # of `tokens`, or of the prompt when scoring
    finish: Literal["stop", "length"] | None = None
    cached_tokens: int = 0
    error: RequestError | None = None
    vectors: Sequence[bytes] = ()  # in fp32, one for each text of its `pooling`

    @property
    def last(self) -> bool:
        return self.finish is not None or self.error is not None


class Backend(Protocol):
    """Called from the model thread alone."""

    def add(self, job: Job) -> None:
        """Raises RequestError for a job that it cannot run."""

    def abort(self, job: Job) -> None:
        """Drops a job that has not ended."""

    def step(self) -> list[Output]:
        """Advances the jobs. An exception means that the model is broken."""
