"""What crosses between the scheduler and a runner: a cache's abilities, and one step's work."""

from dataclasses import dataclass
from typing import NamedTuple

from llmbus.engine.jobs import Adapter


@dataclass(frozen=True)
class CacheSpec:
    """The size of a runner's cache and what it can do. The scheduler asks for nothing else."""

    pages: int
    page_tokens: int
    shares_prefix: bool = False  # a full page serves every sequence that begins with its tokens
    rolls_back: bool = False  # a span may start before the last one's end, as after a wrong draft
    forks: bool = False  # it obeys a batch's `forks` and `copies`
    # Otherwise a prompt comes whole, and the runner itself recomputes what a failed step spoilt.
    takes_chunks: bool = True
    # A cache that shares prefixes may have sliding windows or recurrent states, though not both.
    window: int = 0  # tokens
    window_pages: int = 0
    states: int = 0  # slots
    message_ends: frozenset[int] = frozenset()  # tokens, at which a state is worth keeping
    short_limit: int = 0  # a text of more tokens than this has other keys, from its first on

    @property
    def tokens(self) -> int:
        return self.pages * self.page_tokens


class History:
    """The first tokens of a list that only ever grows, so they stay fixed without a copy."""

    def __init__(self, tokens: list[int], length: int) -> None:
        self._tokens = tokens
        self._length = length

    def since(self, position: int) -> list[int]:
        return self._tokens[position : self._length]


@dataclass(frozen=True, eq=False)
class Span:
    """Positions `start` to `end` of one sequence, the last `logits` of which yield logits."""

    sequence: int  # never given to another
    start: int
    tokens: tuple[int, ...]  # the last few may be a draft
    logits: int
    pages: tuple[int, ...]  # from position 0 to `end` at least
    history: History  # the tokens before `start`
    prompt_length: int  # what an encoder reads
    adapter: Adapter | None = None
    cache_key: str | None = None
    long: bool = False  # its text is past the cache's short limit
    window_pages: tuple[int, ...] = ()  # like `pages`; those before the window are 0
    state: int | None = None  # the slot of its recurrent state at `start`; None at position 0
    saves: tuple[tuple[int, int], ...] = ()  # a position, and a slot for the state up to there

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def tokens_from(self, position: int) -> list[int]:
        """Up to `end`, for a runner whose own cache does not stop at `start`."""
        return [*self.history.since(position), *self.tokens[max(0, position - self.start) :]]


class Copy(NamedTuple):
    source: int
    target: int


@dataclass(frozen=True)
class StepBatch:
    """A runner first makes the forks and the copies, whose sources are of ended sequences."""

    spans: tuple[Span, ...]
    forks: tuple[Copy, ...] = ()  # of sequences, for whatever state is not in pages
    copies: tuple[Copy, ...] = ()  # of pages
    window_copies: tuple[Copy, ...] = ()
