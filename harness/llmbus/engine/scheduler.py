"""Decides which tokens of which sequences the next step computes."""

import math
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import count

from llmbus.engine.batch import CacheSpec, Copy, History, Span, StepBatch
from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job
from llmbus.engine.pacing import Pacer, Room
from llmbus.engine.pages import BlockTable, PageTable
from llmbus.engine.snapshots import Snapshots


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


@dataclass(frozen=True)
class Budget:
    sequences: int
    tokens: int  # a step, when no stream is waiting for it
    tokens_beside_streams: int  # of prompts, at least, in a step that streams wait for
    time_slice: float | None = None
    free_rows: int = 0  # a step of this many costs little more than one; 0 for no drafts
    step_seconds: float = 0.0  # how long further tokens may make a step that streams wait for


class _Shares:
    """Keeps a request of many jobs from lengthening the steps that another request waits for.

    It has as many rows as the smallest other request that is streaming has jobs, and a few more.
    """

    def __init__(self, streaming: dict[str | int, int], spare: int) -> None:
        self._smallest = sorted(streaming.items(), key=lambda pair: pair[1])[:2]
        self._spare = spare
        self._granted: Counter[str | int] = Counter()

    def grant(self, sequence: Sequence, rows: int) -> int:
        """A first job gets what it would get as a request of its own."""
        request = sequence.request
        if sequence.place and (others := [n for other, n in self._smallest if other != request]):
            rows = max(0, min(rows, others[0] + self._spare - self._granted[request]))
        self._granted[request] += rows
        return rows


class Scheduler:
    def __init__(
        self,
        cache: CacheSpec,
        budget: Budget,
        release: Callable[[int], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`release` hears the id of each sequence whose cached state is no longer needed."""
        self.cache = cache
        self.table = PageTable(cache.pages, cache.page_tokens)
        self.snapshots = Snapshots(self.table, release)
        self.budget = budget
        self.running: list[Sequence] = []  # best rank first
        self.waiting: list[Sequence] = []  # likewise; these hold no pages
        self.sequences: dict[int, Sequence] = {}  # both, by id
        self._requests: dict[object, list[Sequence]] = {}
        self._release = release
        self._clock = clock
        self._turns = count()
        self._pacer = Pacer(clock)

    def add(self, job: Job) -> Sequence:
        sequence = Sequence(job, next(self._turns))
        self.sequences[sequence.id] = sequence
        siblings = self._requests.setdefault(sequence.request, [])
        sequence.place = len(siblings)
        siblings.append(sequence)
        insort(self.waiting, sequence, key=_rank)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        else:
            self.waiting.remove(sequence)
        self._forget(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Removes a sequence that has ended well, so that others may go on from its tokens."""
        unshared = sequence.computed - sequence.blocks.shared * self.table.page_tokens
        # One page is cheap to keep. A whole state is worth it only for a beam, which will go on.
        worth_keeping = self.cache.shares_prefix or sequence.job.branches
        if self.cache.forks and unshared and worth_keeping:
            self.running.remove(sequence)
            self._forget(sequence)
            self.snapshots.keep(sequence.id, sequence.tokens[: sequence.computed], sequence.blocks)
        else:
            self.remove(sequence)

    def schedule(self, resting: Container[int] = ()) -> StepBatch:
        """Running streams get their token first; prompts fill the rest of the step in chunks.

        The `resting` sequences keep their pages, and sit this step out.
        """
        before = set(self.running)
        self._admit()
        self._make_room()
        active = [s for s in self.running if s.id not in resting]
        # Only now, since making room may drop a snapshot or suspend a newcomer.
        forks, copies = self._fork([s for s in active if s not in before])
        shares = self._shares(active)
        streams = [s for s in active if s.inputs - s.computed == 1 and shares.grant(s, 1)]
        spans = [self._span(sequence, 1) for sequence in streams]
        room = self._room(beside=spans)
        spans += self._chunks(active, room, shares)
        if self.cache.rolls_back and self.budget.free_rows:
            # A guess is worth only a row that is free; a forced token is worth any that is left.
            quiet = len(spans) == len(streams) and not self.waiting
            guesses = self.budget.free_rows // len(streams) - 1 if streams and quiet else 0
            spans = [self._with_draft(span, guesses, room) for span in spans]
        self._pacer.begin(spans)
        return StepBatch(tuple(spans), tuple(forks), tuple(copies))

    def record(self, span: Span, tokens: list[int]) -> None:
        """Notes that `span` was computed and yielded `tokens`."""
        sequence = self.sequences[span.sequence]
        self._pacer.advance()
        sequence.tokens += tokens
        sequence.computed = len(sequence.tokens) - 1 if tokens else span.end
        sequence.wanted = max(sequence.wanted, sequence.computed)
        if sequence.draft and sequence.drafter:
            sequence.drafter.learn(len(sequence.draft), len(tokens) - 1)
        sequence.draft = ()
        if span.logits and sequence.slice_began is None:
            sequence.slice_began = self._clock()
        if self.cache.shares_prefix:
            self.table.publish(sequence.blocks, sequence.tokens, sequence.computed)

    def _forget(self, sequence: Sequence) -> None:
        del self.sequences[sequence.id]
        siblings = self._requests[sequence.request]
        siblings.remove(sequence)
        if not siblings:
            del self._requests[sequence.request]
            return
        for place, sibling in enumerate(siblings):
            sibling.place = place
        if sequence.place == 0:  # the request has had its turn
            siblings[0].turn = next(self._turns)
        self.running.sort(key=_rank)
        self.waiting.sort(key=_rank)

    def _shares(self, active: list[Sequence]) -> _Shares:
        streaming = {
            s.request: len(self._requests[s.request])
            for s in active
            if s.inputs - s.computed == 1 and s.job.score_from is None
        }
        return _Shares(streaming, self.budget.tokens_beside_streams)

    def _room(self, beside: list[Span]) -> Room:
        budget = self.budget
        if not beside:
            return Room(budget.tokens, keys=math.inf)
        # So many streams may fill the time by themselves. Prompts then get half of the step.
        least = min(max(budget.tokens_beside_streams, len(beside)), budget.tokens)
        return self._pacer.room(budget.step_seconds, beside, least=least, most=budget.tokens)

    def _chunks(self, active: list[Sequence], room: Room, shares: _Shares) -> list[Span]:
        """Of prompts, by rank, until the step is full."""
        spans = []
        filling: set[tuple[object, ...]] = set()
        for sequence in active:
            if sequence.inputs - sequence.computed == 1:
                continue
            self._catch_up(sequence)
            # Of prompts that go on alike, one computes the page and the rest find it cached.
            next_page = self._next_page(sequence)
            if next_page in filling:
                continue
            if next_page is not None:
                filling.add(next_page)
            left = shares.grant(sequence, sequence.inputs - sequence.computed)
            if length := room.fitting(sequence.computed, left):
                if not self.cache.takes_chunks:
                    length = max(length, sequence.wanted + 1 - sequence.computed)
                room.take(sequence.computed, length)
                spans.append(self._span(sequence, length))
            if length < left:
                break
        return spans

    def _span(self, sequence: Sequence, length: int) -> Span:
        """Its next `length` tokens, and its draft."""
        job, start = sequence.job, sequence.computed
        tokens = (*sequence.tokens[start : start + length], *sequence.draft)
        return Span(
            sequence.id,
            start,
            tokens,
            logits=max(0, start + len(tokens) - max(start, sequence.wanted)),
            pages=tuple(sequence.blocks.pages),
            history=History(sequence.tokens, start),
            prompt_length=job.score_from or len(job.prompt),
            adapter=job.adapter,
            cache_key=sequence.blocks.cache_key,
        )

    def _with_draft(self, span: Span, guesses: int, room: Room) -> Span:
        sequence = self.sequences[span.sequence]
        if sequence.drafter is None or span.end < len(sequence.tokens):
            return span
        most = sequence.limit - len(sequence.tokens) - 1
        draft = sequence.drafter.propose(
            sequence.tokens, min(most, guesses), most_forced=room.fitting(span.end, most)
        )
        if not draft or not self.table.grow(sequence.blocks, span.end + len(draft)):
            return span
        room.take(span.end, len(draft))
        sequence.draft = draft
        return self._span(sequence, len(span.tokens))

    def _admit(self) -> None:
        while self.waiting:
            first = self.waiting[0]
            if len(self.running) < self.budget.sequences and self._place(first):
                insort(self.running, self.waiting.pop(0), key=_rank)
            elif not self._give_way_to(first):
                return

    def _place(self, sequence: Sequence) -> bool:
        """Reserves pages for all known tokens, unless running sequences are about to need them."""
        self.table.reuse(sequence.blocks, sequence.tokens, sequence.wanted)
        missing = self.table.missing(sequence.blocks, sequence.inputs)
        if not self.snapshots.make_available(missing + len(self.running)):
            self.table.release(sequence.blocks)
            return False
        sequence.computed = sequence.blocks.shared * self.table.page_tokens
        return self.table.grow(sequence.blocks, sequence.inputs)

    def _give_way_to(self, first: Sequence) -> bool:
        """Suspends work of lower priority or a later place, or whose time slice is over."""
        if self.running[-1].rank[:2] > first.rank[:2]:
            self._suspend(self.running[-1])
            return True
        if self.budget.time_slice is None:
            return False
        over = self._clock() - self.budget.time_slice
        if first.yielded > over:  # or one newcomer would rotate the whole batch, every slice
            return False
        for sequence in self.running:
            began = sequence.slice_began
            if sequence.rank[:2] == first.rank[:2] and began is not None and began <= over:
                sequence.turn, sequence.yielded = next(self._turns), self._clock()
                self._suspend(sequence)
                return True
        return False

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence.blocks.pages and not self._grow(sequence):
                self._suspend(self.running[-1])

    def _grow(self, sequence: Sequence) -> bool:
        self.snapshots.make_available(self.table.missing(sequence.blocks, sequence.inputs))
        return self.table.grow(sequence.blocks, sequence.inputs)

    def _fork(self, newcomers: list[Sequence]) -> tuple[list[Copy], list[Copy]]:
        """Starts each from a snapshot, if one fits. Returns the forks and the page copies."""
        forks, copies = [], []
        for sequence in newcomers:
            blocks = sequence.blocks
            snapshot = self.snapshots.find(
                blocks.cache_key, sequence.tokens, sequence.computed, sequence.wanted
            )
            if snapshot is None:
                continue
            sequence.computed = len(snapshot.tokens)
            forks.append(Copy(snapshot.sequence, sequence.id))
            if self.cache.shares_prefix:
                copies.append(Copy(snapshot.blocks.pages[0], blocks.pages[blocks.shared]))
        return forks, copies

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.table.release(sequence.blocks)
        self._release(sequence.id)

    def _suspend(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        sequence.computed = 0
        sequence.slice_began = None
        insort(self.waiting, sequence, key=_rank)

    def _catch_up(self, sequence: Sequence) -> None:
        """Swaps reserved pages for any that others have cached since."""
        self.table.reuse(sequence.blocks, sequence.tokens, sequence.wanted)
        sequence.computed = max(sequence.computed, sequence.blocks.shared * self.table.page_tokens)

    def _next_page(self, sequence: Sequence) -> tuple[object, ...] | None:
        """What identifies the page that `sequence` fills next, if the cache could supply it."""
        end = (sequence.blocks.shared + 1) * self.table.page_tokens
        if not self.cache.shares_prefix or end > sequence.wanted:
            return None
        return self.table.next_key(sequence.blocks, sequence.tokens)


def _rank(sequence: Sequence) -> tuple[int, int, int]:
    return sequence.rank
