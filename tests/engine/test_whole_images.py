"""Images whose rows attend to each other. The simulation fails any span that cuts one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbus.engine.jobs import Job
from llmbus.engine.step_budget import StepBudget
from llmbus.media.pictures import PlacedImage
from llmbus.protocol.requests import BACKGROUND
from tests.engine.test_scheduler import budgets
from tests.support.simulation import PAGED, WINDOWED, Simulation, uninterrupted

SIZES = {"a": 13, "b": 13, "c": 5}
WHOLE = {"whole_image_tokens": 13}


def job_of(*parts, new=3, **fields):
    """A number stands for so many tokens of text, and a letter for a picture and its end token."""
    prompt, images = [], []
    for part in parts:
        if part in SIZES:
            positions = range(len(prompt), len(prompt) + SIZES[part])
            images.append(PlacedImage(SimpleNamespace(name=part), None, positions))
        prompt += [7] * SIZES[part] + [8] if part in SIZES else [1] * part
    return Job(prompt, new, images=images, **fields)


jobs = st.builds(
    lambda parts, **fields: job_of(*parts, **fields),
    st.lists(st.sampled_from([1, 3, 8, *SIZES]), min_size=1, max_size=3),
    new=st.integers(1, 8),
    priority=st.sampled_from([0, 1, BACKGROUND]),
    request=st.sampled_from([None, "a"]),
)
windowed = st.builds(
    lambda window, pages: PAGED | {"window": window, "window_pages": pages},
    st.integers(1, 6),
    st.integers(7, 24),
)


@settings(max_examples=200)
@given(
    st.integers(18, 40),
    st.builds(replace, budgets, background_tokens=st.integers(1, 20)),
    windowed | st.just(PAGED),
    st.lists(jobs | st.sampled_from(["step"] * 4 + ["out of memory", "sequel"])),
)
def test_any_history_computes_each_image_whole_and_ends(pages, budget, abilities, actions):
    simulation, sequences = Simulation(pages, budget, abilities | WHOLE), []
    for action in actions:
        if isinstance(action, Job):
            sequences.append(simulation.add(action))
        elif action == "sequel":
            simulation.finish()
            for ended in [s for s in sequences if len(s.tokens) < 54][-1:]:
                first = len(ended.tokens) - 1  # A picture begins where its snapshot ends.
                more = job_of(first, "a")
                prompt = ended.tokens[:first] + more.prompt[first:]
                job = replace(more, prompt=prompt, images=[*ended.job.images, *more.images])
                sequences.append(simulation.add(job))
        elif simulation.scheduler.sequences:
            failed = simulation.step(out_of_memory=action != "step")
            if failed and action != "step":
                simulation.scheduler.remove(failed)
                sequences.remove(failed)
    simulation.finish()
    assert [s.tokens for s in sequences] == [uninterrupted(s.job) for s in sequences]


def lengths(simulation, sequence, steps):
    """The rows that the sequence gets in each of the next steps."""
    batches = (simulation.step() for _ in range(steps))
    return [sum(len(s.tokens) for s in spans if s.sequence == sequence.id) for spans in batches]


@pytest.mark.parametrize(
    ("priority", "rows"), [(0, [2, 13, 4, 1]), (BACKGROUND, [2, 0, 0, 0, 13, 4, 1])]
)
def test_beside_a_stream_only_background_work_saves_up_for_an_image(priority, rows):
    simulation = Simulation(100, StepBudget(4, 64, 4), PAGED | WHOLE)
    simulation.add(Job([2], 30))
    simulation.step()
    sequence = simulation.add(job_of(2, "a", 3, priority=priority))
    assert lengths(simulation, sequence, len(rows)) == rows


@pytest.mark.parametrize("abilities", [PAGED, WINDOWED | {"window_pages": 50}])
def test_a_cached_prefix_ends_before_an_image_or_after_it(abilities):
    simulation = Simulation(100, StepBudget(4, 64, 4), abilities | WHOLE)
    simulation.add(job_of(5, "a", 9))
    simulation.finish()
    for parts, start in ((5, "a", 6), 24), ((5, "a", "c"), 4), ((5, "b", 9), 4):
        simulation.add(job_of(*parts))
        assert simulation.step()[0].start == start
        simulation.finish()


def test_an_image_that_never_fits_in_memory_fails_its_job():
    simulation = Simulation(100, StepBudget(4, 64, 4), PAGED | WHOLE)
    sequence = simulation.add(job_of("a", 20))
    failures = [simulation.step(out_of_memory=True) for _ in range(3)]
    assert failures == [None, None, sequence]
