"""A page table for recurrent models, whose state cannot be cut back to an earlier token.

A runner reads a span's state from one slot, and writes it after any of its rows to others. That one
ability gives the sequence's own next state, a way back from a wrong draft, and the prefix cache:
states at the ends of pages are kept, and a prefix is reused as far as the last of them.
"""

from collections.abc import Sequence as Many
from dataclasses import replace

from llmbus.engine.page_table import PageTable
from llmbus.engine.pool import Pool
from llmbus.engine.sequences import BlockTable, Sequence
from llmbus.engine.step_batch import CacheSpec, Span

FEWEST_SLOTS = 2  # one to go on from, and one to write to
SLOTS_A_SEQUENCE = 7  # those two, the three where it expects others to start, and its recent ones
_RECENT = 2  # of its latest states that a sequence keeps: its last few tokens may be taken back
DRAFT_SLOTS = 8  # in a step. Each costs the writing of a state, and may evict one


class StateTable(PageTable):
    def __init__(self, cache: CacheSpec) -> None:
        super().__init__(cache.pages, cache.page_tokens)
        self.slots = Pool(cache.states)
        self._message_ends = cache.message_ends
        self._drafted = 0

    def begin(self, sequence: Sequence) -> None:
        """Expects others to share its first message, all its messages, or its whole prompt."""
        for positions in range(sequence.wanted), reversed(range(sequence.wanted)):
            ends = (p for p in positions if sequence.tokens[p] in self._message_ends)
            self._stop_at(sequence.blocks, next(ends, 0))
        self._stop_at(sequence.blocks, sequence.wanted)

    def lead(self, sequence: Sequence, followers: Many[Sequence], end: int) -> None:
        """Keeps the state where each parts from it."""
        for other in followers:
            for index in range(sequence.blocks.shared, end // self.page_tokens):
                alike = self._tokens_of(other.tokens, index) == self._tokens_of(
                    sequence.tokens, index
                )
                if not alike or index == other.wanted // self.page_tokens:
                    self._stop_at(sequence.blocks, index * self.page_tokens)
                    break

    def reuse(self, blocks: BlockTable, tokens: Many[int], limit: int) -> None:
        cached = self._cached(blocks, tokens, limit)
        # Where it parts from an earlier text, the next is likely to part too.
        self._stop_at(blocks, (blocks.shared + len(cached)) * self.page_tokens)
        while cached and self.slots.find(self._serials[cached[-1]]) is None:
            cached.pop()
        if cached:
            self._share_all(blocks, cached)
            self._go_on_from(blocks, self.slots.find(self._serials[cached[-1]]))

    def fits(self, blocks: BlockTable, tokens: int, spare: int = 0) -> bool:
        has_slot = blocks.own_slot is not None or self.slots.available > 0
        return has_slot and super().fits(blocks, tokens, spare)

    def grow(self, blocks: BlockTable, tokens: int) -> bool:
        if not super().grow(blocks, tokens):
            return False
        if blocks.own_slot is None:
            blocks.own_slot = self.slots.take()
        return True

    def grow_for_draft(self, blocks: BlockTable, start: int, length: int) -> int:
        length = min(length, DRAFT_SLOTS - self._drafted, self.slots.available)
        length = super().grow_for_draft(blocks, start, length)
        blocks.saves |= {start + 1 + i: self.slots.take() for i in range(length)}
        self._drafted += length
        return length

    def locate(self, blocks: BlockTable, span: Span) -> Span:
        assert blocks.own_slot is not None
        self._drafted = 0  # the step is settled
        end = span.end - len(blocks.saves)  # without its draft
        for position in sorted({*blocks.stops, end - end % self.page_tokens}):
            if span.start < position <= end and self.slots.available:
                blocks.saves[position] = self.slots.take()
        if end not in blocks.saves:
            blocks.saves[end] = self.slots.use(blocks.own_slot)
        return replace(span, state=blocks.state, saves=tuple(sorted(blocks.saves.items())))

    def publish(self, blocks: BlockTable, tokens: Many[int], computed: int) -> None:
        super().publish(blocks, tokens, computed)
        self._go_on_from(blocks, blocks.saves[computed])
        for position, slot in sorted(blocks.saves.items()):
            pages, rest = divmod(position, self.page_tokens)
            if position <= computed and not rest and slot != blocks.own_slot:
                key = self._serials[blocks.pages[pages - 1]]
                if self.slots.keep(key, slot) == slot and position not in blocks.stops:
                    blocks.recent.append(key)
        self._drop_saves(blocks)
        while len(blocks.recent) > _RECENT:
            self.slots.forget(blocks.recent.popleft())

    def release(self, blocks: BlockTable) -> None:
        super().release(blocks)
        self._drop_saves(blocks)
        self._go_on_from(blocks, None)
        self._drop_own_slot(blocks)
        blocks.stops.clear()

    def release_shared(self, blocks: BlockTable) -> None:
        super().release_shared(blocks)
        self._drop_own_slot(blocks)

    def fork_start(self, blocks: BlockTable, tokens: Many[int], limit: int) -> int:
        """A fork brings its own state, so the pages need none."""
        return (blocks.shared + len(self._cached(blocks, tokens, limit))) * self.page_tokens

    def fork(self, blocks: BlockTable, tokens: Many[int], source: BlockTable, at: int) -> None:
        self._share_all(blocks, self._cached(blocks, tokens, at))
        self._go_on_from(blocks, source.state)

    def _stop_at(self, blocks: BlockTable, position: int) -> None:
        if position // self.page_tokens > blocks.shared:
            blocks.stops.add(position - position % self.page_tokens)

    def _go_on_from(self, blocks: BlockTable, slot: int | None) -> None:
        before, blocks.state = blocks.state, None if slot is None else self.slots.use(slot)
        if before is not None:
            self.slots.leave(before)

    def _drop_saves(self, blocks: BlockTable) -> None:
        for slot in blocks.saves.values():
            self.slots.leave(slot)
        blocks.saves.clear()

    def _drop_own_slot(self, blocks: BlockTable) -> None:
        if blocks.own_slot is not None:
            self.slots.leave(blocks.own_slot)
        blocks.own_slot = None
