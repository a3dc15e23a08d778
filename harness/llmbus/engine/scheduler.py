"""Continuous batching: decides which tokens of which sequences the next step computes.

As in vLLM's V1 scheduler, prefill and decode share a step, and a sequence only counts the tokens
that it has computed. Each call of `schedule` does this:

- It admits waiting sequences, by rank, while there are pages for all their known tokens.
- When pages run out, it preempts the worst-ranked sequence, which later recomputes whatever the
  prefix cache has lost.
- It gives each stream (a sequence in decode) one row.
- It fills the rest of the step with prefill chunks, and then with drafts.

`pacing.py` limits how long a step takes, `row_quotas.py` how much of it one request gets, and
`draft_planner.py` chooses the drafts. The step loop runs the batch, and reports each span's result
to `record`. On a GPU it records UNREAD before it has the token, so that the next step can be
scheduled while this one runs.
"""

import math
import time
from bisect import insort
from collections.abc import Callable, Container
from dataclasses import replace
from itertools import count
from operator import attrgetter

from llmbus.engine.draft_planner import DraftPlanner
from llmbus.engine.jobs import Job
from llmbus.engine.mtp_pacing import MtpCost
from llmbus.engine.pacing import Pacer, StepRoom
from llmbus.engine.page_table import PageTable
from llmbus.engine.recurrent_states import RecurrentPageTable
from llmbus.engine.row_quotas import RowQuotas
from llmbus.engine.sequences import Sequence
from llmbus.engine.sliding_windows import SlidingWindowPageTable
from llmbus.engine.snapshots import Snapshots
from llmbus.engine.stats import EngineStats
from llmbus.engine.step_batch import UNDRAFTED, UNREAD, CacheSpec, Span, StepBatch
from llmbus.engine.step_budget import STEPS_TO_RECOVER, StepBudget

_rank = attrgetter("rank")
ReadyUntil = Callable[[Sequence], int]


class Scheduler:
    """Keeps the running and the waiting sequences, and makes a `StepBatch` of them each step."""

    def __init__(
        self,
        cache: CacheSpec,
        budget: StepBudget,
        release: Callable[[int], None],
        clock: Callable[[], float] = time.monotonic,
        mtp: MtpCost | None = None,
    ) -> None:
        """`release` is called with the id of each sequence whose state the runner may drop."""
        self.cache = cache
        self.table = _table_for(cache)
        self.snapshots = Snapshots(cache, self.table, release)
        self.budget = self._full_budget = budget
        self._steps_at_budget = 0
        self.running: list[Sequence] = []  # best rank first
        self.waiting: list[Sequence] = []  # best rank first; these hold no pages
        self.sequences: dict[int, Sequence] = {}  # running and waiting, by id
        self._requests: dict[object, list[Sequence]] = {}
        self._release = release
        self._clock = clock
        self._arrivals = count()
        self.pacer = Pacer(clock)
        self._drafts = DraftPlanner(mtp)
        table = self.table
        self.stats = EngineStats(lambda: 1 - table.available / max(1, cache.pages))

    def add(self, job: Job) -> Sequence:
        sequence = Sequence(job, next(self._arrivals), bool(self.cache.whole_image_tokens))
        self.sequences[sequence.id] = sequence
        siblings = self._requests.setdefault(sequence.request, [])
        sequence.job_index = len(siblings)
        siblings.append(sequence)
        insort(self.waiting, sequence, key=_rank)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
        self._forget(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Removes a finished sequence, and keeps a snapshot of it if a later one may fork it."""
        unshared = sequence.computed - sequence.blocks.shared * self.table.page_tokens
        # One page is cheap to keep. A whole state is worth keeping only for a beam, which the next
        # round of the search continues.
        is_cheap = self.cache.shares_prefix and not self.cache.states
        if self.cache.forks and unshared and (is_cheap or sequence.job.branches):
            self.running.remove(sequence)
            self._forget(sequence)
            self.snapshots.keep(sequence.id, sequence.keys[: sequence.computed], sequence.blocks)
        else:
            self.remove(sequence)

    def schedule(self, paused: Container[int] = (), ready: ReadyUntil | None = None) -> StepBatch:
        """Returns the next step: a token for each stream, then prefill chunks, then drafts.

        The sequences whose ids are in `paused` keep their pages, and sit this step out. `ready`
        says how far a prompt with images has its embeddings.
        """
        self._restore_budget()
        has_long_rope = self.cache.short_rope_limit
        for sequence in list(self.running):
            if has_long_rope and sequence.blocks.cache_key != self._cache_key(sequence):
                self._preempt(sequence)
            elif sequence.input_length - sequence.computed > 1:
                self._skip_cached(sequence)
        before = set(self.running)
        self._admit()
        self._grow_running()
        active = [s for s in self.running if s.id not in paused]
        # Forks come only now, since making room may drop a snapshot or preempt a new sequence.
        forks = self.snapshots.fork([s for s in active if s not in before])
        spare, background = self.budget.min_prefill_tokens, self.budget.background_tokens
        quotas = RowQuotas(active, self._requests, spare, background)
        streams = [s for s in active if s.input_length - s.computed == 1]
        if ready:  # A prompt's one remaining row may be the last of an image.
            streams = [s for s in streams if not s.job.images or ready(s) > s.computed]
        streams = quotas.grant_streams(streams)
        spans = [self._span(sequence, 1) for sequence in streams]
        if len(spans) < len(active) or self._drafts.may_draft(streams, self.budget.free_rows):
            spans = self._with_prefill_and_drafts(spans, active, quotas, ready)
        table, sequences = self.table, self.sequences
        if self.cache.window or self.cache.states:
            spans = [table.fill_span(sequences[span.sequence].blocks, span) for span in spans]
        if spans:
            self.stats.batch_sizes[len(spans)] += 1
        return StepBatch(tuple(spans), *forks, self._clock())

    def expects_drafts(self, streams: list[Sequence]) -> bool:
        """Returns whether enough of these are likely to get a draft once their tokens are read."""
        if self.waiting or len(streams) < len(self.running):  # A prompt will take the free rows.
            return False
        return self.cache.rolls_back and self._drafts.expects_drafts(streams, self.budget.free_rows)

    def record(self, span: Span, tokens: list[int]) -> None:
        """Advances a sequence after `span` has been computed and has yielded `tokens`."""
        sequence = self.sequences[span.sequence]
        sequence.extend(tokens)
        sequence.computed = computed = len(sequence.tokens) - 1 if tokens else span.end
        sequence.logits_from = max(sequence.logits_from, computed)
        if sequence.draft:
            self._drafts.record(sequence, len(tokens) - 1)
            self.stats.drafted += len(sequence.draft)
            self.stats.accepted += max(0, len(tokens) - 1)
        sequence.draft = ()
        if span.logits and sequence.slice_began is None:
            sequence.slice_began = self._clock()
        if self.cache.shares_prefix:
            self.table.cache_full_pages(sequence.blocks, sequence.keys, computed)

    def move_to_back(self, sequence: Sequence) -> None:
        """Moves a running sequence behind the others of its rank. It keeps its pages."""
        sequence.arrival = next(self._arrivals)
        self.running.sort(key=_rank)

    def back_off(self, batch: StepBatch) -> Sequence | None:
        """Recovers from a step that ran out of memory, and may have left anything half written.

        It preempts the running sequences, which start again from the prefix cache, and halves the
        budget. If the step was already as small as can be, it returns the step's one sequence,
        which the caller must fail.
        """
        running, rows = list(self.running), sum(len(span.tokens) for span in batch.spans)
        had_snapshots, self._steps_at_budget = bool(self.snapshots.kept), 0
        self.snapshots.drop_until(lambda: False)
        chunked = {span.sequence for span in batch.spans if len(span.tokens) > 1}
        prompts = [sequence for sequence in running if sequence.id in chunked]
        if not self.cache.chunked_prefill and 0 < len(prompts) < len(running):
            # Without chunked prefill, the streams would have to recompute their whole texts in one
            # piece. So the first remedy is to preempt only the prompts.
            for sequence in prompts:
                self._preempt(sequence)
            self.budget = replace(self.budget, sequences=len(self.running))
            return None
        for sequence in running:
            sequence.draft = ()
            self._preempt(sequence)
        if not any(span.sequence in self.sequences for span in batch.spans):
            return None  # Its jobs had all ended, so the failure says nothing about the others.
        fewest = max((len(run) for span in batch.spans for run in span.bidirectional), default=1)
        is_smallest = rows == fewest or not self.cache.chunked_prefill
        if len(running) == 1 and not had_snapshots and is_smallest:
            self.budget = self._full_budget
            return running[0]
        self.budget = self.budget.halved(len(running), rows)
        return None

    def _restore_budget(self) -> None:
        """Doubles a budget that was halved for lack of memory, once enough steps have passed."""
        self._steps_at_budget += 1
        if self.budget is not self._full_budget and self._steps_at_budget >= STEPS_TO_RECOVER:
            self.budget, self._steps_at_budget = self.budget.doubled(self._full_budget), 0

    def _forget(self, sequence: Sequence) -> None:
        """Drops a sequence from the indexes, and moves the other jobs of its request up."""
        del self.sequences[sequence.id]
        siblings = self._requests[sequence.request]
        siblings.remove(sequence)
        if not siblings:
            del self._requests[sequence.request]
            return
        for index, sibling in enumerate(siblings):
            sibling.job_index = index
        if sequence.job_index == 0:  # the request has had its turn, so it queues again
            siblings[0].arrival = next(self._arrivals)
        self.running.sort(key=_rank)
        self.waiting.sort(key=_rank)

    def _with_prefill_and_drafts(
        self,
        decode: list[Span],
        active: list[Sequence],
        quotas: RowQuotas,
        ready: ReadyUntil | None,
    ) -> list[Span]:
        """Returns the streams' spans, with whatever else the step has room for."""
        room = self._room(beside=decode)
        spans = decode + self._prefill_spans(active, room, quotas, ready)
        if not (self.cache.rolls_back and self.budget.free_rows):
            return spans
        # A guess is worth only the rows that cost little, in a step without prefill. A token that
        # a grammar forces is worth any row that is left.
        is_decode_only = decode and len(spans) == len(decode) and not self.waiting
        guessed_rows = self.budget.free_rows // len(decode) - 1 if is_decode_only else 0
        return [self._with_draft(span, len(decode), guessed_rows, room) for span in spans]

    def _room(self, beside: list[Span]) -> StepRoom:
        """Returns the room for prefill and drafts in a step whose decode spans are `beside`."""
        budget = self.budget
        if not beside:
            return StepRoom(budget.tokens, keys=math.inf)
        # Many streams may fill the step's time by themselves. Prefill then gets half of the rows.
        least = min(max(budget.min_prefill_tokens, len(beside)), budget.tokens)
        return self.pacer.room(budget.step_seconds, beside, least=least, most=budget.tokens)

    def _prefill_spans(
        self, active: list[Sequence], room: StepRoom, quotas: RowQuotas, ready: ReadyUntil | None
    ) -> list[Span]:
        """Returns the prefill chunks of the `active` sequences, by rank, until the step is full."""
        # Where several prompts have the same next page, only the first computes it. The others
        # wait, and find it in the prefix cache.
        by_next_page: dict[object, list[Sequence]] = {}
        for sequence in active:
            if sequence.input_length - sequence.computed != 1:
                key = self._next_page_key(sequence) or sequence
                by_next_page.setdefault(key, []).append(sequence)
        spans: list[Span] = []
        for sequence, *followers in by_next_page.values():
            end = min(sequence.input_length, self.table.allocated_end(sequence.blocks))
            if ready and sequence.job.images:
                end = min(end, ready(sequence))
            if self.budget.scored_rows and sequence.job.score_from is not None:
                logits_left = max(0, self.budget.scored_rows - sum(span.logits for span in spans))
                end = min(end, max(sequence.computed, sequence.logits_from) + logits_left)
            left = quotas.grant(sequence, end - sequence.computed)
            if length := quotas.with_whole_images(sequence, room.fitting(sequence.computed, left)):
                if not self.cache.chunked_prefill:
                    length = max(length, sequence.logits_from + 1 - sequence.computed)
                room.take(sequence.computed, length)
                spans.append(self._span(sequence, length))
                self.table.on_shared_prefill(sequence, followers, spans[-1].end)
            if length < left:
                break
        return spans

    def _span(self, sequence: Sequence, length: int) -> Span:
        """Returns a span of the sequence's next `length` tokens, followed by its draft."""
        job, start, blocks = sequence.job, sequence.computed, sequence.blocks
        tokens = (*sequence.tokens[start : start + length], *sequence.draft)
        first_logits = sequence.logits_from if sequence.logits_from > start else start
        images = blocks.whole_images
        return Span(
            sequence.id,
            start,
            tokens,
            max(0, start + len(tokens) - first_logits),
            blocks.pages[:],
            sequence.tokens,
            job.score_from or len(job.prompt),
            job.adapter,
            blocks.cache_key,
            self._is_long(sequence),
            images=job.images,
            bidirectional=images and [r for r in images if start <= r.start < start + length],
        )

    def _with_draft(self, span: Span, streams: int, guessed_rows: int, room: StepRoom) -> Span:
        """Returns the span with any draft appended. `guessed_rows` limits all but forced ones."""
        sequence = self.sequences[span.sequence]
        if not sequence.drafter or span.end < len(sequence.tokens) or span.tokens[-1] == UNREAD:
            return span
        most = sequence.limit - len(sequence.tokens) - 1
        if self.cache.short_rope_limit and not span.long:
            most = min(most, self.cache.short_rope_limit - span.end)
        forced_rows = room.fitting(span.end, most)
        draft = self._drafts.propose(sequence, streams, min(most, guessed_rows), forced_rows)
        length = draft and self.table.grow_for_draft(sequence.blocks, span.end, len(draft))
        if not length:
            return span
        room.take(span.end, length)
        sequence.draft, sequence.draft_is_mtp = draft[:length], draft[0] == UNDRAFTED
        return self._span(sequence, len(span.tokens))

    def _admit(self) -> None:
        """Starts waiting sequences in order of rank, and preempts running ones that rank lower."""
        while self.waiting:
            first = self.waiting[0]
            if len(self.running) < self.budget.sequences and self._reserve_pages(first):
                insort(self.running, self.waiting.pop(0), key=_rank)
            elif not self._preempt_for(first):
                return

    def _reserve_pages(self, sequence: Sequence) -> bool:
        """Allocates pages for all the sequence's known tokens, and returns whether they fit.

        It leaves one page free for each running sequence, which may be about to need it.
        """
        blocks, spare = sequence.blocks, len(self.running)
        blocks.cache_key = self._cache_key(sequence)
        self.table.reuse_prefix(blocks, sequence.keys, sequence.logits_from)
        if not self.snapshots.drop_until(
            lambda: self.table.fits(blocks, sequence.input_length, spare)
        ):
            self.table.release(blocks)
            return False
        sequence.computed = blocks.shared * self.table.page_tokens
        self.table.on_admit(sequence)
        return self.table.grow(blocks, sequence.input_length)

    def _preempt_for(self, first: Sequence) -> bool:
        """Preempts one sequence in favour of `first`, and returns False if none has to yield.

        The victim has a lower priority, or is a later job within its request, or else is the equal
        of `first` and has used up its time slice.
        """
        if self.running[-1].rank[:2] > first.rank[:2]:
            self._preempt(self.running[-1])
            return True
        if self.budget.time_slice is None:
            return False
        over = self._clock() - self.budget.time_slice
        # Without this test, one new sequence would rotate the whole batch in every slice.
        if first.slice_ended > over:
            return False
        for sequence in self.running:
            began = sequence.slice_began
            if sequence.rank[:2] == first.rank[:2] and began is not None and began <= over:
                sequence.arrival, sequence.slice_ended = next(self._arrivals), self._clock()
                self._preempt(sequence)
                return True
        return False

    def _grow_running(self) -> None:
        """Gives each running sequence its next pages, and preempts the worst-ranked for them."""
        allocated_end = self.table.allocated_end
        for sequence in [s for s in self.running if s.input_length > allocated_end(s.blocks)]:
            while sequence.blocks.pages and not self._grow(sequence):
                self._preempt(self.running[-1])

    def _grow(self, sequence: Sequence) -> bool:
        self.snapshots.drop_until(lambda: self.table.fits(sequence.blocks, sequence.input_length))
        return self.table.grow(sequence.blocks, sequence.input_length)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.table.release(sequence.blocks)
        self._release(sequence.id)

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's pages and queues it again, as vLLM's preemption by recompute does."""
        self._stop_running(sequence)
        self.stats.preemptions += 1
        sequence.computed = 0
        sequence.slice_began = None
        insort(self.waiting, sequence, key=_rank)

    def _skip_cached(self, sequence: Sequence) -> None:
        """Skips the part of a prefill that other sequences have cached since it was admitted."""
        self.table.reuse_prefix(sequence.blocks, sequence.keys, sequence.logits_from)
        sequence.computed = max(sequence.computed, sequence.blocks.shared * self.table.page_tokens)

    def _next_page_key(self, sequence: Sequence) -> tuple[object, ...] | None:
        """Returns the key of the page that a prefill fills next, if the cache could supply it."""
        end = (sequence.blocks.shared + 1) * self.table.page_tokens
        if not self.cache.shares_prefix or end > sequence.logits_from:
            return None
        return self.table.next_key(sequence.blocks, sequence.keys)

    def _is_long(self, sequence: Sequence) -> bool:
        """Returns whether the sequence is past LongRoPE's switch, which changes all its keys."""
        return 0 < self.cache.short_rope_limit < sequence.input_length

    def _cache_key(self, sequence: Sequence) -> str | None:
        key = sequence.job.cache_key
        return f"{key or ''}/long" if self._is_long(sequence) else key


def _table_for(cache: CacheSpec) -> PageTable:
    if cache.states:
        return RecurrentPageTable(cache)
    if cache.window:
        return SlidingWindowPageTable(cache)
    return PageTable(cache.pages, cache.page_tokens)
