"""The scheduler's state for one job: its tokens, its rank and its block table."""

import hashlib
import math
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job
from llmbus.engine.mtp_pacing import Acceptance


def page_array(pages: Iterable[int] = ()) -> "array[int]":
    """Returns pages as the kernels read them, so that a step copies bytes and converts nothing."""
    return array("i", pages)


@dataclass
class BlockTable:
    """What one sequence holds of the KV cache."""

    cache_key: str | None
    pages: "array[int]" = field(default_factory=page_array)  # in the order of the text
    shared: int = 0  # how many of the first pages are in the prefix cache, and so read-only
    # The positions of each image that must be computed whole; see `CacheSpec.whole_image_tokens`.
    whole_images: tuple[range, ...] = ()

    # For sliding-window layers; see `sliding_windows.py`.
    window_pages: "array[int]" = field(default_factory=page_array)
    window_start: int = 0  # the index in `pages` that the first window page belongs to

    # For recurrent layers; see `recurrent_states.py`.
    state_slot: int | None = None  # the slot of the recurrent state that the next span reads
    own_slot: int | None = None  # a slot reserved for it, so that it can always write a state
    saves: dict[int, int] = field(default_factory=dict)  # position -> slot, in the current step
    # Positions whose states stay cached, for other prompts to start from.
    branch_points: set[int] = field(default_factory=set)
    # The prefix ids of its latest cached states, which newer ones replace.
    recent: deque[int] = field(default_factory=deque)

    def image_cut_by(self, end: int) -> range | None:
        """Returns the whole image that a span or a prefix with this end would cut, if any."""
        return next((each for each in self.whole_images if each.start < end < each.stop), None)


class Sequence:
    """A job inside the scheduler, like vLLM's `Request`."""

    def __init__(self, job: Job, arrival: int, whole_images: bool = False) -> None:
        self.id = arrival
        self.job = job
        self.tokens = [*job.prompt, *job.generated]  # only ever grows, which `Span.history` needs
        # The caches know a sequence by these. Without images, they are the very list of tokens.
        self.keys = _with_image_keys(self.tokens, job) if job.images else self.tokens
        self.limit = len(self.tokens) + job.max_new_tokens  # the length at which it ends
        # How many of the known tokens go through the model. A job's very last token never does.
        self.input_length = min(len(self.tokens), self.limit - 1)
        self.blocks = BlockTable(job.cache_key)
        if whole_images:
            runs = (range(each.positions[0], each.positions[-1] + 1) for each in job.images)
            self.blocks.whole_images = tuple(runs)
        self.saved_rows = 0  # what it was granted and has saved up for such an image
        self.computed = 0  # tokens whose keys and values are in `blocks`
        # The first position whose logits are still needed. The prefix cache holds no logits, so a
        # hit cannot go past this position.
        self.logits_from = len(self.tokens) - 1 if job.score_from is None else job.score_from - 1
        self.arrival = arrival  # its order in the queue; a new number sends it to the back
        self.request = job.request or arrival
        self.job_index = 0  # how many unfinished jobs of its request are ahead of it
        self.slice_began: float | None = None  # the time of its first output since admission
        self.slice_ended = -math.inf  # when its last time slice ended
        self.drafter: Drafter | None = None
        self.draft: tuple[int, ...] = ()  # what the current step computes after `tokens`
        self.draft_is_mtp = False
        self.acceptance: Acceptance | None = None  # of its drafts from the MTP layer

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if self.keys is not self.tokens:
            self.keys += tokens
        self.input_length = min(len(self.tokens), self.limit - 1)

    def fill_in(self, token: int) -> None:
        """Replaces the UNREAD at the end with the token that it stood for."""
        self.tokens[-1] = self.keys[-1] = token

    @property
    def rank(self) -> tuple[int, int, int]:
        """Sorts by priority, then every request's first job before any second, then by arrival."""
        return -self.job.priority, self.job_index, self.arrival


def _with_image_keys(tokens: list[int], job: Job) -> list[int]:
    """Returns the tokens with a negative number for each image token, which names its picture.

    All images have the same tokens, and would otherwise share their cached prefixes.
    """
    keys = list(tokens)
    for image in job.images:
        key = ~int.from_bytes(hashlib.sha256(image.picture.name.encode()).digest())
        for position in image.positions:
            keys[position] = key
    return keys
