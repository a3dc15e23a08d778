"""The interface between the worker and every back end: jobs go in, and outputs come out."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from llmbus.media.pictures import PlacedImage
from llmbus.protocol import RequestError


@dataclass(frozen=True)
class Sampling:
    """A job's sampling parameters, like vLLM's `SamplingParams`."""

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

    @property
    def edits_logits(self) -> bool:
        penalties = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalties or self.logit_bias or self.suppressed_ids)


class Adapter(Protocol):
    """A loaded adapter, in whatever form the back end that loaded it needs."""

    @property
    def digest(self) -> str:
        """A hash of the weights. It keys the prefix cache, so no entry outlives its weights."""


class Constraint(Protocol):
    """A compiled grammar, in whatever form the back end that compiled it applies it."""


@dataclass(frozen=True)
class Pooling:
    """Makes a job return a vector for each of its texts, in place of tokens.

    The texts lie end to end in the job's prompt, and `lengths` says how many tokens each has.
    """

    lengths: Sequence[int]
    token_types: Sequence[int]
    skipped: int = 0  # tokens at the start of each text that are read but not pooled
    dimensions: int | None = None
    normalize: bool = False


@dataclass(frozen=True, eq=False)
class Job:
    """One sequence of token ids to continue, score or pool. A request may make several jobs.

    The tokens are a job's whole state, so a job is resumed by submitting its tokens again. Jobs are
    compared by identity.
    """

    prompt: Sequence[int]
    max_new_tokens: int  # beyond `generated`; 0 only scores
    generated: Sequence[int] = ()  # earlier output, which penalties and a constraint count
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0
    adapter: Adapter | None = None
    cache_salt: str | None = None  # only jobs with the same salt share cached prefixes
    constraint: Constraint | None = None
    logprobs: int | None = None  # alternatives to report with each token
    score_from: int | None = None  # report the log-probabilities of the prompt from here on
    branches: int = 0  # for beam search: report this many best tokens after biases and masks
    request: str | None = None  # jobs of one request share one quota of the batch
    pooling: Pooling | None = None
    images: Sequence[PlacedImage] = ()  # in the order of the prompt

    @cached_property
    def cache_key(self) -> str | None:
        """What two jobs must have in common, besides their tokens, to share KV cache."""
        adapter = self.adapter.digest if self.adapter else None
        if self.cache_salt is None:
            return adapter
        # The salt is hashed, so that a caller's text cannot spell the rest of another job's key.
        return f"{adapter or ''}/{hashlib.sha256(self.cache_salt.encode()).hexdigest()}"


class TokenScore(NamedTuple):
    """A token's log-probability, and the best (token, log-probability) pairs at its position."""

    logprob: float
    alternatives: Sequence[tuple[int, float]] = ()


class Output(Struct, frozen=True):
    """A job's progress in one step, or in several that `coalescing.py` has joined."""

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
    """Runs jobs on one model. Only the model thread calls its methods."""

    def add(self, job: Job) -> None:
        """Queues a job, or raises RequestError if it cannot be run."""

    def abort(self, job: Job) -> None:
        """Drops a job that has not ended."""

    def step(self) -> list[Output]:
        """Runs one step, and returns the jobs' progress. An exception means the model is broken."""
