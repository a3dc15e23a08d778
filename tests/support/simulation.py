"""Drives the scheduler with a made-up model, and checks each step against what a runner needs."""

from collections import Counter

from llmbus.engine.scheduler import Scheduler
from llmbus.engine.step_batch import CacheSpec

PAGE = 4
PAGED = {"shares_prefix": True, "rolls_back": True, "forks": True}
WINDOWED = PAGED | {"window": 6, "window_pages": 12}
RECURRENT = PAGED | {"states": 30, "message_ends": frozenset({0})}


def next_token(tokens):
    return (tokens[-1] + (len(tokens) % 7 == 0)) % 3  # repetitive, so that drafts often hold


def uninterrupted(job):
    tokens = list(job.prompt)
    for _ in range(job.max_new_tokens):
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    """A runner that has only what its cache declares: slots in pages, or a state a sequence."""

    def __init__(self, pages, budget, abilities=PAGED):
        self.now = 0
        self.cache = CacheSpec(pages, PAGE, **abilities)
        self.scheduler = Scheduler(self.cache, budget, self.release, clock=lambda: self.now)
        self.table = self.scheduler.table
        self.slots = {}
        self.window_slots = {}
        self.recurrent = {}  # by slot, the tokens that its state has been through
        self.states = {}  # by sequence, the tokens that it has been through
        self.rows = 0

    def add(self, job):
        return self.scheduler.add(job)

    def release(self, sequence):
        self.states.pop(sequence, None)

    def step(self, *, out_of_memory=False):
        batch = self.scheduler.schedule()
        assert batch.spans
        self.check_pages()
        self.now += self.seconds(batch.spans)
        for source, target in batch.forks:
            self.states[target] = self.states[source]
        for slots, copies in (self.slots, batch.copies), (self.window_slots, batch.window_copies):
            for source, target in copies:
                slots |= {(target, slot): slots.get((source, slot)) for slot in range(PAGE)}
        self.check_writes(batch.spans)
        before = dict(self.states)
        texts = [self.compute(span) for span in batch.spans]
        if out_of_memory:  # with everything written and nothing recorded, which is the worst case
            self.states = self.states if self.cache.chunked_prefill else before
            return self.scheduler.back_off(batch)
        self.scheduler.pacer.measure(batch.spans, batch.began)
        for span, text in zip(batch.spans, texts, strict=True):
            sequence, new = self.scheduler.sequences[span.sequence], []
            for guess in [*sequence.draft, None] if span.logits else []:
                new.append(next_token(sequence.tokens + new))
                if new[-1] != guess:
                    break
            self.scheduler.record(span, new)
            assert span.tokens_from(0) == text, "the batch changed with its sequence"
            if len(sequence.tokens) >= sequence.limit:
                self.scheduler.finish(sequence)
        return batch.spans

    def seconds(self, spans):
        return 1

    def compute(self, span):
        sequence, tokens = self.scheduler.sequences[span.sequence], span.tokens_from(0)
        assert tokens == [*sequence.tokens, *sequence.draft][: span.end]
        assert len(tokens) == span.end > span.start
        assert span.logits or self.cache.chunked_prefill
        self.rows += len(span.tokens)
        self.check_images(span, sequence.job.images)
        if not self.cache.shares_prefix:
            assert self.states.get(span.sequence, []) == tokens[: span.start]
        self.states[span.sequence] = tokens
        if limit := self.cache.short_rope_limit:
            assert span.long == (max(sequence.input_length, span.end) > limit)

        def content(end):
            pictures = [i.picture.name for i in sequence.job.images if i.positions[0] < end]
            return sequence.job.adapter, span.long, tokens[:end], pictures

        def attend(slots, pages, first):
            for position in range(first, span.end):
                slot = pages[position // PAGE], position % PAGE
                if position >= span.start:
                    assert position // PAGE >= sequence.blocks.shared, "wrote to a shared page"
                    slots[slot] = content(position + 1)
                assert slots[slot] == content(position + 1)

        if self.cache.shares_prefix:
            attend(self.slots, span.pages, 0)
        if self.cache.window:
            attend(self.window_slots, span.window_pages, max(0, span.start + 1 - self.cache.window))
            assert (
                len(sequence.blocks.window_pages) <= 4 + -(-self.cache.whole_image_tokens // PAGE)
                and max(span.window_pages) < self.cache.window_pages
            )
        if self.cache.states:
            assert self.recurrent.get(span.state, content(0)) == content(span.start)
            for position, slot in span.saves:
                assert span.start < position <= span.end and slot < self.cache.states
                self.recurrent[slot] = content(position)
        return tokens

    def check_images(self, span, images):
        """An image whose rows attend to each other lies wholly inside a span, or outside it."""
        own = range(span.start, span.end)
        met = [list(i.positions) for i in images if any(p in own for p in i.positions)]
        assert list(map(list, span.bidirectional)) == met
        assert all(position in own for positions in met for position in positions)

    def check_writes(self, spans):
        """A runner may compute the spans in any order, or at once."""
        written = Counter(slot for span in spans for _, slot in span.saves)
        assert set(written.values()) <= {1}
        for span in spans:
            assert span.state not in written.keys() - dict(span.saves).values()

    def check_pages(self):
        running = self.scheduler.running
        assert len(running) <= self.scheduler.budget.sequences
        assert not any(sequence.blocks.pages for sequence in self.scheduler.waiting)
        tables = [each.blocks for each in (*running, *self.scheduler.snapshots.kept)]
        users = Counter(page for blocks in tables for page in blocks.pages)
        assert self.table.available == self.table.capacity - len(users)
        for blocks in tables:
            assert all(users[page] == 1 for page in blocks.pages[blocks.shared :])

    def finish(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")
