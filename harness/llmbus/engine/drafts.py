"""Proposes the draft tokens for speculative decoding that cost nothing to make.

The scheduler appends a draft to a sequence's span, and the model verifies it in the same step.
"""

from collections.abc import Callable, Sequence

_NGRAM = 3
_LONG_REPETITION = 10  # tokens
_LONGEST_DRAFT = 7
_LONGEST_PAUSE = 16  # steps


class Drafter:
    """Drafts the tokens that a grammar forces, or else looks them up in the text by n-gram.

    An n-gram draft is what followed the sequence's last three tokens when they last occurred. Such
    drafts grow while they are accepted whole. After misses they pause for longer and longer, so
    text that does not repeat costs almost nothing.
    """

    def __init__(self, forced: Callable[[], Sequence[int]] | None = None) -> None:
        self.forced = forced
        # This maps each n-gram of the text to the position after its last occurrence.
        self._ngram_ends: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM
        self._length = 2  # of the next n-gram draft
        self._pause = 0  # steps left without a draft
        self._backoff = 0  # the pause after the next miss
        self._from_ngram = False  # whether the last draft came from an n-gram

    def propose(self, tokens: Sequence[int], most: int, most_forced: int = 0) -> tuple[int, ...]:
        """Returns a draft of up to `most` tokens, or up to `most_forced` if a grammar forces them.

        Forced tokens are all but sure to be accepted, which is why they have a limit of their own.
        """
        forced = self.forced() if self.forced and most_forced > 0 else ()
        self._from_ngram = not forced
        if forced:
            return tuple(forced[:most_forced])
        return self._ngram_draft(tokens, most) if most > 0 else ()

    def is_confident(self, tokens: Sequence[int]) -> bool:
        """Returns whether the draft just proposed is forced, or continues a long repetition."""
        if not self._from_ngram:
            return True
        end = self._ngram_ends.get(tuple(tokens[-_NGRAM:]), 0)
        return tokens[max(0, end - _LONG_REPETITION) : end] == tokens[-_LONG_REPETITION:]

    def record_acceptance(self, proposed: int, accepted: int) -> None:
        """Adapts the length of n-gram drafts, and the pause between them, to the last result."""
        if not self._from_ngram:
            return
        grown = 2 * self._length if accepted == proposed else self._length // 2
        self._length = min(_LONGEST_DRAFT, max(2, grown))
        if accepted:
            self._backoff = 0
        else:
            self._pause = self._backoff
            self._backoff = min(_LONGEST_PAUSE, 2 * self._backoff + 1)

    def _ngram_draft(self, tokens: Sequence[int], most: int) -> tuple[int, ...]:
        """Returns the tokens that followed the previous occurrence of the last n-gram."""
        if self._pause:
            self._pause -= 1
            return ()
        for end in range(self._indexed, len(tokens)):
            self._ngram_ends[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        start = self._ngram_ends.get(tuple(tokens[-_NGRAM:]))
        return () if start is None else tuple(tokens[start : start + min(most, self._length)])
