"""How long the drafts of an MTP layer are, and when another source has the step."""

import random

import pytest

from llmbus.engine.draft_planner import DraftPlanner
from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job
from llmbus.engine.mtp_pacing import Acceptance, MtpCost
from llmbus.engine.sequences import Sequence
from llmbus.engine.step_batch import UNDRAFTED

COST = MtpCost(drafting=0.1, row=0.2)


def gain(rate, acceptance, tokens=4000):
    """Returns the speed at this rate of acceptance, if the costs are exact."""
    dice, position, steps = random.Random(0), 0, 0
    while position < tokens:
        length, accepted = acceptance.length(COST, 1, 7, position), 0
        while accepted < length and dice.random() < rate:
            accepted += 1
        position += 1 + accepted
        steps += 1 + length * (COST.drafting + COST.row)
        if length:
            acceptance.record(length, accepted, position)
    return position / steps


@pytest.mark.parametrize("rate", [0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 0.95])
def test_the_measured_rate_gives_nearly_the_best_fixed_length(rate):
    best = max(sum(rate**n for n in range(k + 1)) / (1 + 0.3 * k) for k in range(5))
    assert gain(rate, Acceptance()) > (0.975 if rate else 0.995) * best


def test_short_replies_inherit_a_pause():
    gain(0, paused := Acceptance())
    assert gain(0, paused.inherited(0), tokens=50) == 1


def test_more_streams_and_dearer_rows_get_shorter_drafts_and_then_no_trials():
    assert [COST.best_length(0.8, streams, 7) for streams in (1, 4, 40)] == [3, 1, 0]
    assert Acceptance().length(MtpCost(0.1, 0.8), 1, 7, position=999) == 0


def test_forced_tokens_and_long_repetitions_come_before_the_layer():
    def proposed(tokens, forced=None, cost=COST):
        sequence = Sequence(Job(tokens, 9), 0)
        sequence.drafter, sequence.slice_began = Drafter(forced), 0.0
        return DraftPlanner(cost).propose(sequence, streams=1, most=7, most_forced=7)

    short, long = [1, 2, 3, 4, 5, 1, 2, 3], [*range(20), *range(12)]
    assert proposed(short, forced=lambda: [9]) == (9,)
    assert proposed(long) == (12, 13)
    assert proposed(short) == (UNDRAFTED,) * 3
    assert proposed(short, cost=MtpCost(1, 1)) == (4, 5)
