"""The prefix cache on llama.cpp. A slot is one of its sequences, with the tokens that it holds.

A slot keeps its tokens after its request has ended, for later prompts to start from. Slots are only
a cache: any of them may be emptied between steps, and what it held is then computed again.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne

from llmbus.backends.llamacpp.bindings import Context
from llmbus.engine.step_batch import Span


@dataclass(eq=False)
class Slot:
    number: int
    tokens: list[int] = field(default_factory=list)
    cache_key: str | None = None  # of the job that the tokens were computed for
    owner: int | None = None  # a sequence's id

    @property
    def idle(self) -> bool:
        return self.owner is None


class Slots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_age = OrderedDict.fromkeys(Slot(number) for number in range(context.sequences))
        self._by_owner: dict[int, Slot] = {}

    def claim(self, span: Span) -> Slot:
        """Returns a slot for the span, which holds the longest cached prefix that it can use."""
        slot = self._by_owner.get(span.sequence)
        if slot and len(slot.tokens) >= span.start and self._can_continue_from(slot, span.start):
            self._cut(slot, span.start)  # which drops a rejected draft
        else:
            slot = self._assign_slot(span)
        self._by_age.move_to_end(slot)
        return slot

    def release(self, sequence: int) -> None:
        if slot := self._by_owner.pop(sequence, None):
            slot.owner = None

    def evict(self, spare: Collection[Slot]) -> bool:
        """Empties the least recently used slot outside `spare`, or returns False if none is left.

        It prefers a slot that no running sequence owns.
        """
        filled = [slot for slot in self._by_age if slot.tokens and slot not in spare]
        if filled:
            self._cut(next((slot for slot in filled if slot.idle), filled[0]), 0)
        return bool(filled)

    def _can_continue_from(self, slot: Slot, length: int) -> bool:
        return length == len(slot.tokens) or self._context.can_cut(slot.number, length)

    def _assign_slot(self, span: Span) -> Slot:
        """Gives the span's sequence a new slot, filled from the slot that matches it best."""
        self.release(span.sequence)
        wanted = span.tokens_from(0)[: span.end - max(1, span.logits)]
        donor, length = self._best_donor(wanted, span.cache_key)
        if donor and donor.idle and length == len(donor.tokens):
            slot = donor  # as on the next turn of a conversation
        else:
            slot = next(slot for slot in self._by_age if slot.idle)
            self._cut(slot, length if slot is donor else 0)
            if donor and slot is not donor:
                self._context.copy(donor.number, slot.number, length)
                slot.tokens = wanted[:length]
        slot.owner, slot.cache_key = span.sequence, span.cache_key
        self._by_owner[span.sequence] = slot
        return slot

    def _best_donor(self, wanted: list[int], cache_key: str | None) -> tuple[Slot | None, int]:
        """Returns the slot that shares the longest usable prefix with `wanted`, and that length."""
        best, most = None, 0
        for slot in reversed(self._by_age):
            if slot.cache_key == cache_key and len(slot.tokens) > most:
                differences = compress(count(), map(ne, slot.tokens, wanted))
                length = next(differences, min(len(slot.tokens), len(wanted)))
                if length > most and self._can_continue_from(slot, length):
                    best, most = slot, length
        return best, most

    def _cut(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            self._context.cut(slot.number, length)
            del slot.tokens[length:]
