"""The limits of the scheduler's steps, which shrink for a while when memory runs out."""

from dataclasses import dataclass, replace

STEPS_TO_RECOVER = 32  # after which a budget that was halved for lack of memory is doubled


@dataclass(frozen=True)
class StepBudget:
    """The limits of a step. `execution/budgets.py` has the values for a CPU and for a GPU."""

    sequences: int  # that run at once, like vLLM's max_num_seqs
    tokens: int  # of prefill in a step, like vLLM's max_num_batched_tokens
    min_prefill_tokens: int  # the prefill that a step with streams allows, however slow
    # After running this many seconds, a sequence may be preempted for a waiting one of equal rank.
    time_slice: float | None = None
    free_rows: int = 0  # a step of this many rows costs little more than one; 0 turns drafts off
    step_seconds: float = 0.0  # the longest that prefill may make a step that has streams
    scored_rows: int | None = None  # the most rows of scored text, each of which needs logits
    # A step of background work alone has at most this many, since a new request must wait it out.
    background_tokens: int = 1 << 30

    def halved(self, sequences: int, rows: int) -> "StepBudget":
        """Returns the budget after a step of this size has run out of memory."""
        tokens = min(rows, self.tokens) // 2 or 1
        return replace(self, sequences=sequences // 2 or 1, tokens=tokens, free_rows=0)

    def doubled(self, full: "StepBudget") -> "StepBudget":
        """Returns twice this budget, or `full` itself if that is reached."""
        sequences, tokens = (
            min(2 * self.sequences, full.sequences),
            min(2 * self.tokens, full.tokens),
        )
        is_full = (sequences, tokens) == (full.sequences, full.tokens)
        return full if is_full else replace(self, sequences=sequences, tokens=tokens)
