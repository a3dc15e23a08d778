"""The scheduler and page table, driven by a model whose next token depends on every cached slot."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbus.engine.drafts import Drafter
from llmbus.engine.jobs import Job
from llmbus.engine.page_table import PageTable
from llmbus.engine.sequences import BlockTable
from llmbus.engine.step_budget import StepBudget
from llmbus.execution.budgets import step_budget
from llmbus.settings import Settings
from tests.support.simulation import PAGE, PAGED, RECURRENT, WINDOWED, Simulation, uninterrupted


def forced(sequence):
    """As a grammar's would be, though wrong now and then."""
    return sequence.tokens[-1:] * 4 if len(sequence.tokens) % 3 == 0 else []


adapters = st.sampled_from([None, SimpleNamespace(digest="a")])
jobs = st.builds(
    Job,
    prompt=st.builds(
        lambda shared, own: [1] * shared + own,
        st.integers(0, 14),
        st.lists(st.integers(0, 2), min_size=1, max_size=10),
    ),
    max_new_tokens=st.integers(1, 16),
    priority=st.integers(0, 1),
    adapter=adapters,
    branches=st.integers(0, 1),
    request=st.sampled_from([None, "a", "b"]),
)
# Jobs that go on from an ended one's tokens, as beams and a conversation's next turn do.
sequels = st.lists(
    st.tuples(st.lists(st.integers(0, 2), max_size=2), adapters), min_size=1, max_size=3
)
budgets = st.builds(
    StepBudget,
    sequences=st.integers(1, 5),
    tokens=st.integers(1, 20),
    min_prefill_tokens=st.integers(1, 8),
    time_slice=st.sampled_from([None, 2]),
    free_rows=st.sampled_from([0, 8]),
    step_seconds=st.sampled_from([0, 1.5]),
)


windowed = st.builds(
    lambda window, pages: PAGED | {"window": window, "window_pages": pages},
    st.integers(1, 6),
    st.integers(4, 20),
)
recurrent = st.builds(lambda slots: RECURRENT | {"states": slots}, st.integers(2, 20))
others = st.sampled_from(
    [PAGED, PAGED | {"short_rope_limit": 13}, {"forks": True, "chunked_prefill": False}, {}]
)


@settings(max_examples=900)
@given(
    st.integers(10, 30),
    budgets,
    windowed | recurrent | others,
    st.lists(jobs | sequels | st.sampled_from(["step"] * 4 + ["abort", "out of memory"])),
)
def test_any_history_gives_every_job_its_uninterrupted_tokens(pages, budget, abilities, actions):
    simulation, sequences = Simulation(pages, budget, abilities), []
    for action in actions:
        live = simulation.scheduler.running + simulation.scheduler.waiting
        if isinstance(action, Job):
            sequences.append(simulation.add(action))
            sequences[-1].drafter = Drafter(partial(forced, sequences[-1]))
        elif isinstance(action, list):
            while live and all(s in live for s in sequences):
                simulation.step()
                live = list(simulation.scheduler.sequences.values())
            for ended in [s for s in sequences if s not in live and len(s.tokens) < 34][-1:]:
                for more, adapter in action:
                    job = replace(ended.job, prompt=ended.tokens + more, adapter=adapter)
                    sequences.append(simulation.add(replace(job, max_new_tokens=3)))
        elif live and action == "step":
            simulation.step()
        elif live and (
            ended := live[0] if action == "abort" else simulation.step(out_of_memory=True)
        ):
            simulation.scheduler.remove(ended)
            sequences.remove(ended)
    simulation.finish()
    assert [s.tokens for s in sequences] == [uninterrupted(s.job) for s in sequences]
    table = simulation.table
    assert not simulation.scheduler.snapshots.drop_until(lambda: False)
    for pool in table, getattr(table, "windows", table), getattr(table, "slots", table):
        assert pool.available == pool.capacity, "something was never given back"
    assert not simulation.states, "a sequence was never released"


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=24), max_size=30))
def test_the_cache_returns_only_pages_that_hold_the_same_prefix(prompts):
    table, contents = PageTable(8, PAGE), {}
    for tokens in prompts:
        blocks = BlockTable(None)
        table.reuse_prefix(blocks, tokens, len(tokens))
        for index, page in enumerate(blocks.pages):
            assert contents[page] == tokens[: (index + 1) * PAGE]
        assert table.grow(blocks, len(tokens))
        contents |= {page: tokens[: (i + 1) * PAGE] for i, page in enumerate(blocks.pages)}
        table.cache_full_pages(blocks, tokens, len(tokens))
        table.release(blocks)
        table.reuse_prefix(blocks, tokens, len(tokens))
        assert blocks.shared == len(tokens) // PAGE
        table.release(blocks)


@pytest.mark.parametrize("abilities", [PAGED, WINDOWED | {"window_pages": 50}, RECURRENT])
@pytest.mark.parametrize("own", [2, 12])
def test_prompts_that_arrive_together_compute_their_common_prefix_once(abilities, own):
    simulation = Simulation(200, StepBudget(8, 16, 16), abilities)
    for i in range(8):
        simulation.add(Job([1] * 40 + [3 + i] * own, 1))
    simulation.finish()
    assert simulation.rows == 40 + 8 * own


def first_start(simulation, prompt, new_tokens=1):
    simulation.add(Job(prompt, new_tokens))
    start = simulation.step()[0].start
    simulation.finish()
    return start


def test_states_are_kept_at_the_ends_of_the_first_message_the_last_and_the_reply():
    simulation = Simulation(200, StepBudget(8, 8, 8), RECURRENT)
    system, question, opening = [5] * 13 + [0], [6] * 30 + [0], [7] * 9
    first = simulation.add(Job(system + question + opening, 40))
    simulation.finish()
    assert first_start(simulation, system + [8] * 20) == 12
    assert first_start(simulation, system + question + [8] * 20) == 44  # its thoughts are dropped
    assert first_start(simulation, first.tokens + [8] * 20) == 92
    assert first_start(simulation, first.tokens[:-4] + [8] * 20) == 88  # some are taken back


def test_a_state_is_kept_where_two_texts_have_parted():
    simulation = Simulation(200, StepBudget(8, 64, 64), RECURRENT)
    assert [first_start(simulation, [5] * 22 + [own] * 20) for own in (6, 7, 8)] == [0, 0, 20]


def test_a_prefix_is_reused_as_far_as_its_window_is_cached():
    simulation = Simulation(200, StepBudget(8, 64, 64), WINDOWED)
    text = list(range(3, 103))  # twice what the window pages can hold
    assert first_start(simulation, text) == 0
    assert first_start(simulation, [*text[:80], 1, 1]) == 80
    assert first_start(simulation, [*text[:20], 1, 1]) == 0


def test_a_next_turn_computes_only_what_is_new():
    simulation = Simulation(100, StepBudget(8, 64, 64))
    first = simulation.add(Job([1] * 6, 5))
    simulation.finish()
    simulation.add(Job([*first.tokens, 2, 2], 1))
    [span] = simulation.step()
    assert (span.start, span.end) == (10, 13)


def test_a_snapshot_serves_no_other_adapter():
    simulation = Simulation(100, StepBudget(8, 64, 64))
    simulation.add(Job([1, 1], 1))
    simulation.finish()
    simulation.add(Job([1, 1, 1], 1, adapter=SimpleNamespace(digest="a")))
    assert simulation.step()[0].start == 0


def test_a_snapshot_is_not_used_once_the_pages_before_it_are_gone():
    simulation = Simulation(8, StepBudget(8, 64, 64))
    for prompt in [1] * 6, [2] * 28:
        simulation.add(Job(prompt, 1))
        simulation.finish()
    assert len(simulation.scheduler.snapshots.kept) == 1
    simulation.add(Job([1] * 7, 1))
    assert simulation.step()[0].start == 0


def test_snapshots_do_not_crowd_out_the_prefix_cache():
    simulation = Simulation(20, StepBudget(8, 64, 64))
    for prompt in [[1] * 41, *([2, token] for token in range(50))]:
        simulation.add(Job(prompt, 1))
        simulation.finish()
    simulation.add(Job([1] * 41, 1))
    assert simulation.step()[0].start == 40


def test_a_long_prompt_never_makes_a_stream_miss_a_step():
    simulation = Simulation(100, StepBudget(8, 64, 5))
    stream = simulation.add(Job([1], 100))
    simulation.step()
    simulation.add(Job([2] * 100, 1))
    for _ in range(20):
        own, chunk = simulation.step()
        assert (own.sequence, own.logits, chunk.end - chunk.start) == (stream.id, 1, 5)


def costing(fixed, row, key):
    """Seconds a step, from the seconds of an empty one, of a row, and of a key that one reads."""
    return lambda spans: fixed + sum(row + key * p for s in spans for p in range(s.start, s.end))


MACHINES = {
    "fast": costing(0.004, 0.0006, 2e-7),
    "slow": costing(0.03, 0.005, 7e-7),
    "bound by attention": costing(0.01, 0.001, 1.5e-6),
}


def four_streams(seconds):
    """On a CPU's real budget. It skips the check of every slot, which long prompts make slow."""
    simulation = Simulation(4000, step_budget(Settings(no_speculation=True), on_cpu=True))
    simulation.seconds = seconds
    simulation.compute = lambda span: span.tokens_from(0)
    simulation.check_pages = lambda: None
    return simulation, [Job([token] * 10, 2000) for token in range(3, 7)]


def read_beside_streams(simulation, prompt):
    """The length of each step, from the one before the prompt came until it has been read."""
    times = [simulation.now]
    simulation.step()
    times.append(simulation.now)
    sequence = simulation.add(Job(prompt, 1))
    while sequence.id in simulation.scheduler.sequences:
        simulation.step()
        times.append(simulation.now)
    return [later - earlier for earlier, later in pairwise(times)]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("before", ["nothing", "most of the prompt", "a faster phase"])
def test_any_two_steps_beside_a_long_prompt_last_under_300_ms(machine, before):
    simulation, streams = four_streams(MACHINES[machine])
    if before == "most of the prompt":  # so it starts where tokens are dear, after cheap ones
        for prompt in [7] * 3500, [8] * 384:
            simulation.add(Job(prompt, 1))
            simulation.finish()
    elif before == "a faster phase":
        simulation.seconds = lambda spans: MACHINES[machine](spans) / 5
        simulation.add(Job([8] * 800, 1))
        simulation.finish()
        simulation.seconds = MACHINES[machine]
    for job in streams:
        simulation.add(job)
    steps = read_beside_streams(simulation, [7] * 4000)[1:]
    assert max(first + second for first, second in pairwise(steps)) < 0.26  # leaves 40 for noise
    assert sum(steps) / len(steps) > 0.1, "steps shorter than they need be slow the prompt"


def test_a_prompt_advances_even_where_streams_alone_overrun_the_step():
    simulation, streams = four_streams(costing(0.2, 0.02, 0))
    for job in streams:
        simulation.add(job)
    assert len(read_beside_streams(simulation, [7] * 80)) == 1 + 10


def test_prompts_get_half_of_a_step_that_many_streams_fill():
    simulation, _ = four_streams(costing(0.2, 0.02, 0))
    for _ in range(40):
        simulation.add(Job([3], 2000))
    assert len(read_beside_streams(simulation, [7] * 80)) == 1 + 2


def test_higher_priority_suspends_lower_work_at_once():
    simulation = Simulation(100, StepBudget(1, 64, 64))
    simulation.add(Job([1], 100))
    simulation.step()
    urgent = simulation.add(Job([2], 3, priority=1))
    assert [span.sequence for _ in range(3) for span in simulation.step()] == [urgent.id] * 3


def test_a_short_job_behind_a_full_batch_of_long_ones_starts_within_one_slice():
    def steps_waited(time_slice):
        simulation = Simulation(3000, StepBudget(4, 64, 64, time_slice))
        for _ in range(4):
            simulation.add(Job([1], 2000))
        simulation.step()
        short = simulation.add(Job([2], 3))
        steps = ([span.sequence for span in simulation.step()] for _ in range(50))
        return next((i for i, sequences in enumerate(steps) if short.id in sequences), None)

    assert steps_waited(time_slice=10) == 10
    assert steps_waited(time_slice=None) is None


def test_one_waiting_job_suspends_one_running_job_a_slice():
    simulation = Simulation(3000, StepBudget(8, 64, 64, time_slice=10))
    for _ in range(9):
        simulation.add(Job([1], 2000))
    waiting = []
    for _ in range(35):
        simulation.step()
        waiting += simulation.scheduler.waiting
    assert len(set(waiting)) == 4


def test_forced_tokens_take_what_prompts_leave_of_a_busy_step():
    simulation = Simulation(100, StepBudget(16, 64, 10, free_rows=8))
    streams = [simulation.add(Job([1], 100)) for _ in range(12)]
    simulation.step()
    for stream in streams:
        stream.drafter = Drafter(lambda: [1, 1, 1])
    simulation.add(Job([2] * 5, 1))
    assert [len(span.tokens) for span in simulation.step()] == [1 + 3, 1 + 3, 1 + 1, *[1] * 9, 5]


def test_drafts_back_off_when_they_miss():
    drafter, tokens = Drafter(), [1, 2, 3, 4] * 3
    assert drafter.propose(tokens, 7) == (1, 2)
    drafter.record_acceptance(proposed=2, accepted=2)
    assert drafter.propose(tokens, 7) == (1, 2, 3, 4)
    proposals = 0
    for _ in range(100):
        if draft := drafter.propose(tokens, 7):
            proposals += 1
            drafter.record_acceptance(len(draft), accepted=0)
    assert proposals <= 11
