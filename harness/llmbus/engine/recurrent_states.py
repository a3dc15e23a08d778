"""The page table for models with recurrent layers, such as Qwen3.5's delta rule.

A recurrent layer keeps one state for the whole text, in place of a key and a value for each token.
That state cannot be cut back to an earlier token, so whatever might go back to a position needs a
copy of the state that was saved there. States live in numbered slots. A runner reads a span's state
from one slot (`Span.state`), and saves it to others after any of its rows (`Span.saves`). That one
ability serves three purposes:

- Decoding: the state after a span is the one that the sequence's next span starts from.
- Speculative decoding: a state is saved after each draft token, and the sequence continues from the
  state of the last token that was accepted.
- Prefix caching: states are saved at page boundaries, and a cached prefix is a hit only as far as
  its last page that has a state. A state is too large to keep for every page. So a sequence keeps
  those at its branch points, where other prompts are likely to branch off, and its latest two.
"""

from collections import abc

from msgspec.structs import replace

from llmbus.engine.block_pool import BlockPool
from llmbus.engine.page_table import PageTable
from llmbus.engine.sequences import BlockTable, Sequence
from llmbus.engine.step_batch import CacheSpec, Span

FEWEST_SLOTS = 2  # one to read the state from, and one to write it to
SLOTS_PER_SEQUENCE = 7  # those two, three branch points, and the recent states
_RECENT_STATES = 2  # latest states that a sequence keeps, since its last tokens may be taken back
DRAFT_SLOTS = 8  # for all drafts of a step; each costs writing a state, and may evict one


class RecurrentPageTable(PageTable):
    def __init__(self, cache: CacheSpec) -> None:
        super().__init__(cache.pages, cache.page_tokens)
        self.slots = BlockPool(cache.states)
        self._message_ends = cache.message_ends
        self._draft_slots = 0  # slots that drafts have taken in the step being scheduled

    def on_admit(self, sequence: Sequence) -> None:
        """Keeps the states before the ends of the first message, the last one and the prompt.

        Those are the prefixes that later prompts share: a system prompt, or a whole conversation.
        """
        for positions in range(sequence.logits_from), reversed(range(sequence.logits_from)):
            ends = (p for p in positions if sequence.tokens[p] in self._message_ends)
            self._add_branch_point(sequence.blocks, next(ends, 0))
        self._add_branch_point(sequence.blocks, sequence.logits_from)

    def on_shared_prefill(
        self, sequence: Sequence, followers: abc.Sequence[Sequence], end: int
    ) -> None:
        """Sets a branch point where each follower's prompt diverges from this one, or ends."""
        for other in followers:
            for index in range(sequence.blocks.shared, end // self.page_tokens):
                page = self._tokens_of(sequence.keys, index)
                diverges = self._tokens_of(other.keys, index) != page
                if diverges or index == other.logits_from // self.page_tokens:
                    self._add_branch_point(sequence.blocks, index * self.page_tokens)
                    break

    def reuse_prefix(self, blocks: BlockTable, tokens: abc.Sequence[int], limit: int) -> None:
        cached = self._find_cached(blocks, tokens, limit)
        # Where this prompt diverges from a cached one, the next prompt is likely to diverge too.
        self._add_branch_point(blocks, (blocks.shared + len(cached)) * self.page_tokens)
        while cached and self.slots.lookup(self._prefix_ids[cached[-1]]) is None:
            cached.pop()
        if cached:
            self._share_all(blocks, cached)
            self._set_state(blocks, self.slots.lookup(self._prefix_ids[cached[-1]]))

    def fits(self, blocks: BlockTable, tokens: int, spare: int = 0) -> bool:
        has_slot = blocks.own_slot is not None or self.slots.available > 0
        return has_slot and super().fits(blocks, tokens, spare)

    def grow(self, blocks: BlockTable, tokens: int) -> bool:
        if not super().grow(blocks, tokens):
            return False
        if blocks.own_slot is None:
            blocks.own_slot = self.slots.allocate()
        return True

    def grow_for_draft(self, blocks: BlockTable, start: int, length: int) -> int:
        length = min(length, DRAFT_SLOTS - self._draft_slots, self.slots.available)
        length = super().grow_for_draft(blocks, start, length)
        blocks.saves |= {start + 1 + i: self.slots.allocate() for i in range(length)}
        self._draft_slots += length
        return length

    def fill_span(self, blocks: BlockTable, span: Span) -> Span:
        """Chooses the positions after which the runner saves the state, and a slot for each.

        They are the span's branch points and its last page boundary, while slots last, and its end.
        """
        assert blocks.own_slot is not None
        self._draft_slots = 0  # the step has all its drafts, so the count starts again
        end = span.end - len(blocks.saves)  # without its draft
        for position in sorted({*blocks.branch_points, end - end % self.page_tokens}):
            if span.start < position <= end and self.slots.available:
                blocks.saves[position] = self.slots.allocate()
        if end not in blocks.saves:
            blocks.saves[end] = self.slots.acquire(blocks.own_slot)
        return replace(span, state=blocks.state_slot, saves=tuple(sorted(blocks.saves.items())))

    def cache_full_pages(
        self, blocks: BlockTable, tokens: abc.Sequence[int], computed: int
    ) -> None:
        """Continues from the state at `computed`, and caches the states at page boundaries."""
        super().cache_full_pages(blocks, tokens, computed)
        self._set_state(blocks, blocks.saves[computed])
        for position, slot in sorted(blocks.saves.items()):
            pages, rest = divmod(position, self.page_tokens)
            if position <= computed and not rest and slot != blocks.own_slot:
                key = self._prefix_ids[blocks.pages[pages - 1]]
                if self.slots.cache(key, slot) == slot and position not in blocks.branch_points:
                    blocks.recent.append(key)
        self._drop_saves(blocks)
        while len(blocks.recent) > _RECENT_STATES:
            self.slots.evict(blocks.recent.popleft())

    def release(self, blocks: BlockTable) -> None:
        super().release(blocks)
        self._drop_saves(blocks)
        self._set_state(blocks, None)
        self._drop_own_slot(blocks)
        blocks.branch_points.clear()

    def release_shared(self, blocks: BlockTable) -> None:
        super().release_shared(blocks)
        self._drop_own_slot(blocks)

    def fork_start(self, blocks: BlockTable, tokens: abc.Sequence[int], limit: int) -> int:
        """Counts cached pages that have no state too, since a snapshot brings its own state."""
        return (blocks.shared + len(self._find_cached(blocks, tokens, limit))) * self.page_tokens

    def fork(
        self, blocks: BlockTable, tokens: abc.Sequence[int], source: BlockTable, at: int
    ) -> None:
        self._share_all(blocks, self._find_cached(blocks, tokens, at))
        self._set_state(blocks, source.state_slot)

    def _add_branch_point(self, blocks: BlockTable, position: int) -> None:
        """Adds a branch point at the last page boundary up to `position`, unless that is cached."""
        if position // self.page_tokens > blocks.shared:
            blocks.branch_points.add(position - position % self.page_tokens)

    def _set_state(self, blocks: BlockTable, slot: int | None) -> None:
        """Makes `slot` the state that the next span reads, and releases the one before."""
        before, blocks.state_slot = (
            blocks.state_slot,
            None if slot is None else self.slots.acquire(slot),
        )
        if before is not None:
            self.slots.release(before)

    def _drop_saves(self, blocks: BlockTable) -> None:
        for slot in blocks.saves.values():
            self.slots.release(slot)
        blocks.saves.clear()

    def _drop_own_slot(self, blocks: BlockTable) -> None:
        if blocks.own_slot is not None:
            self.slots.release(blocks.own_slot)
        blocks.own_slot = None
