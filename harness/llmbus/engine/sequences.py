"""A job as the scheduler sees it, and what it holds of the cache."""

import math
from collections import deque
from dataclasses import dataclass, field

from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job


@dataclass
class BlockTable:
    """The pages of one sequence. The first `shared` of them are in the cache."""

    cache_key: str | None
    pages: list[int] = field(default_factory=list)
    shared: int = 0

    window: deque[int] = field(default_factory=deque)  # window pages, for those from `first` on
    first: int = 0

    state: int | None = None  # the slot that it goes on from
    own_slot: int | None = None  # the one that it can always write to
    saves: dict[int, int] = field(default_factory=dict)  # of the step in hand: position -> slot
    stops: set[int] = field(default_factory=set)  # positions that others are likely to start from
    recent: deque[int] = field(default_factory=deque)  # the keys of states kept only for a while


class Sequence:
    def __init__(self, job: Job, turn: int) -> None:
        self.id = turn
        self.job = job
        self.tokens = [*job.prompt, *job.generated]  # only ever grows, which `History` needs
        self.limit = len(self.tokens) + job.max_new_tokens
        self.blocks = BlockTable(job.cache_key)
        self.computed = 0  # tokens whose keys and values are in `blocks`
        # The first position whose logits are still wanted. Cached pages hold no logits.
        self.wanted = len(self.tokens) - 1 if job.score_from is None else job.score_from - 1
        self.turn = turn
        self.request = job.request or turn
        self.place = 0  # among the sequences of its request
        self.slice_began: float | None = None  # at its first output since it was admitted
        self.yielded = -math.inf  # when its last time slice ended
        self.drafter: Drafter | None = None
        self.draft: tuple[int, ...] = ()  # what this step computes behind `tokens`

    @property
    def rank(self) -> tuple[int, int, int]:
        """Every request's first job goes before any request's second."""
        return -self.job.priority, self.place, self.turn

    @property
    def inputs(self) -> int:
        """How many tokens go through the model. The last token of all never does."""
        return min(len(self.tokens), self.limit - 1)
