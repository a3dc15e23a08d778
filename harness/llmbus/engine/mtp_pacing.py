"""Chooses how many tokens a multi-token prediction (MTP) layer drafts for a stream.

Unlike a draft from earlier text, each such token costs a pass through that layer and a head. So the
length is the one that should give the most tokens for the time, at the measured acceptance.
"""

from dataclasses import dataclass

LONGEST_DRAFT = 4  # The layer reads its own output from the second token on, and soon drifts.
_USUAL_RATE = 0.8  # It is assumed until there is a measurement.
_MEMORY = 0.97  # the weight that is left to earlier results after each new one
_PRIOR_TRIALS = 6.0  # the weight of the rate that a stream starts with
_LEAST_GAIN = 1.03  # The costs are estimates, so a smaller gain may be none.
_LONGEST_PAUSE = 128  # tokens
_PAUSE_GROWTH = 1.4  # Doubling would leave a stream that half pays paused for much of its time.


@dataclass(frozen=True)
class MtpCost:
    """What a drafted token costs, as shares of a plain step of one stream."""

    drafting: float  # the pass that drafts it, which all the streams share
    row: float  # any further row of a step, such as the one that verifies it

    def best_length(self, rate: float, streams: int, most: int) -> int:
        """Returns the best length up to `most`, for streams that all accept at this rate."""
        each = (self.drafting + streams * self.row) / (1 + (streams - 1) * self.row)
        best, best_gain, tokens = 0, _LEAST_GAIN, 1.0
        for length in range(1, min(most, LONGEST_DRAFT) + 1):
            tokens += rate**length
            if (gain := tokens / (1 + length * each)) > best_gain:
                best, best_gain = length, gain
        return best


@dataclass
class Acceptance:
    """How often a drafted token has lately been accepted, given that those before it were."""

    rate: float = _USUAL_RATE
    trials: float = _PRIOR_TRIALS
    pause: float = 0  # tokens from one trial to the next, while drafts do not pay
    tried_at: int = 0  # the length of the text after the last trial

    def inherited(self, position: int) -> "Acceptance":
        """Returns the estimate for a new stream, which its own results soon outweigh."""
        return Acceptance(self.rate, _PRIOR_TRIALS, self.pause, position)

    def record(self, proposed: int, accepted: int, position: int) -> None:
        """Counts a draft's tokens up to the first miss, since those after it were never tried."""
        for is_hit in [True] * accepted + [False] * (accepted < proposed):
            self.trials = _MEMORY * self.trials + 1
            self.rate += (is_hit - self.rate) / self.trials
        self.pause = 0 if accepted else min(_LONGEST_PAUSE, _PAUSE_GROWTH * max(1, self.pause))
        self.tried_at = position

    def length(self, cost: MtpCost, streams: int, most: int, position: int) -> int:
        """Returns the length of the next draft, for a text of `position` tokens.

        Where none pays, one token is still tried after each pause, to see whether that has changed.
        """
        if length := cost.best_length(self.rate, streams, most):
            return length
        is_due = position >= self.tried_at + self.pause
        return int(is_due and cost.best_length(_USUAL_RATE, streams, most) > 0)
