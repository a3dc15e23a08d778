"""Decides for the scheduler which streams get a draft, and from which source.

Forced tokens come first, and then a long repetition of earlier text. Both are free and likely to
hold. Next is the model's MTP layer, where it has one and that pays, and last a short repetition.
"""

from llmbus.engine.mtp_pacing import Acceptance, MtpCost
from llmbus.engine.recurrent_states import DRAFT_SLOTS
from llmbus.engine.sequences import Sequence
from llmbus.engine.step_batch import UNDRAFTED


class DraftPlanner:
    """In each method, `free_rows` is how many rows a step can have at little cost."""

    def __init__(self, mtp: MtpCost | None) -> None:
        self._mtp = mtp
        self._acceptance = Acceptance()  # of all streams, for a new one to start from

    def may_draft(self, streams: list[Sequence], free_rows: int) -> bool:
        is_forced = (s.drafter.forced for s in streams if s.drafter)
        return 2 * len(streams) <= free_rows or any(is_forced)

    def expects_drafts(self, streams: list[Sequence], free_rows: int) -> bool:
        """Returns whether enough of these are likely to get a draft once their tokens are read.

        Asking counts down a drafter's pause, as the step that it stands for would have.
        """
        if 2 * len(streams) > free_rows:
            return False
        count = len(streams)
        drafting = sum(
            bool(self._mtp_length(s, count, free_rows // count - 1))
            or bool(s.drafter and s.drafter.propose(s.tokens, 1))
            for s in streams
        )
        return 4 * drafting >= max(1, count)

    def propose(
        self, sequence: Sequence, streams: int, most: int, most_forced: int
    ) -> tuple[int, ...]:
        """Returns a draft for one of `streams` streams. One from the MTP layer is all UNDRAFTED."""
        assert sequence.drafter
        draft = sequence.drafter.propose(sequence.tokens, most, most_forced)
        # In its first step, a sequence may still lack the page that a fork copies for it.
        if not self._mtp or sequence.slice_began is None:
            return draft
        if draft and sequence.drafter.is_confident(sequence.tokens):
            return draft
        return (UNDRAFTED,) * self._mtp_length(sequence, streams, most) or draft

    def record(self, sequence: Sequence, accepted: int) -> None:
        """Tells the source of the sequence's draft how many of its tokens were accepted."""
        if sequence.draft_is_mtp and sequence.acceptance:
            for acceptance in sequence.acceptance, self._acceptance:
                acceptance.record(len(sequence.draft), accepted, len(sequence.tokens))
        elif sequence.drafter:
            sequence.drafter.record_acceptance(len(sequence.draft), accepted)

    def _mtp_length(self, sequence: Sequence, streams: int, most: int) -> int:
        if not (self._mtp and sequence.drafter):
            return 0
        position = len(sequence.tokens)
        sequence.acceptance = sequence.acceptance or self._acceptance.inherited(position)
        most = min(most, DRAFT_SLOTS // streams)
        return sequence.acceptance.length(self._mtp, streams, most, position)
