"""The interface between the scheduler and a model runner: a `CacheSpec`, and each step's batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from llmbus.engine.jobs import Adapter
from llmbus.media.pictures import PlacedImage

# This stands for a token that the step before has sampled, and that is still on the device.
UNREAD = -1
# This stands for a token that the MTP layer is to draft before the step runs.
UNDRAFTED = -2


@dataclass(frozen=True)
class CacheSpec:
    """The size and abilities of a runner's KV cache, which are all that the scheduler knows."""

    pages: int
    page_tokens: int
    shares_prefix: bool = False  # prefix caching: sequences may share full pages
    # A span may start before the last one's end, as after a rejected draft.
    rolls_back: bool = False
    forks: bool = False  # the runner carries out a batch's `forks` and `copies`
    # Whether prefill may come in chunks. If not, a prompt comes whole, and the runner itself
    # recomputes what a failed step spoilt.
    chunked_prefill: bool = True
    # A cache that shares prefixes may have sliding windows or recurrent states, though not both.
    window: int = 0  # tokens of the sliding window, or 0
    window_pages: int = 0
    states: int = 0  # slots for recurrent states, or 0
    message_ends: frozenset[int] = frozenset()  # tokens at which a state is worth caching
    # LongRoPE rotates all the keys of a longer sequence differently. It is 0 for any other model.
    short_rope_limit: int = 0
    # Where the rows of an image attend to each other, this is the most that one has. No span and no
    # cached prefix then ends inside an image. It is 0 for any other model.
    whole_image_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.pages * self.page_tokens


class Span(Struct, frozen=True, eq=False, gc=False):
    """One sequence's part of a step: a prefill chunk, or a decode token, and perhaps a draft.

    It covers the positions from `start` to `end`. Only the last `logits` of them yield logits.
    """

    sequence: int  # an id that no other sequence ever gets
    start: int
    tokens: tuple[int, ...]  # the last few may be a draft, or else the last one UNREAD
    logits: int
    pages: Sequence[int]  # the block table, from position 0 to `end` at least
    history: list[int]  # the tokens before `start`, and then any that are not this span's
    prompt_length: int  # the tokens that the encoder of an encoder-decoder reads
    adapter: Adapter | None = None
    cache_key: str | None = None
    long: bool = False  # whether the sequence is past the cache's `short_rope_limit`
    window_pages: Sequence[int] = ()  # like `pages`; those before the window are 0
    state: int | None = None  # the slot of its recurrent state at `start`; None at position 0
    saves: tuple[tuple[int, int], ...] = ()  # (position, slot) for each state to save
    images: Sequence[PlacedImage] = ()  # all those of its sequence
    bidirectional: Sequence[range] = ()  # the positions of each image that it computes whole

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def tokens_from(self, position: int) -> list[int]:
        """Returns the tokens from `position` to `end`, for a runner whose cache ends elsewhere."""
        return [*self.history[position : self.start], *self.tokens[max(0, position - self.start) :]]


class Copy(NamedTuple):
    source: int
    target: int


@dataclass(frozen=True)
class StepBatch:
    """One step's work, like vLLM's `SchedulerOutput`.

    A runner first makes the forks and the copies, whose sources belong to finished sequences, and
    then computes the spans.
    """

    spans: tuple[Span, ...]
    forks: tuple[Copy, ...] = ()  # between sequence ids, of whatever state is not in pages
    copies: tuple[Copy, ...] = ()  # between pages
    window_copies: tuple[Copy, ...] = ()
    began: float = 0.0  # when it was scheduled, by the scheduler's clock
