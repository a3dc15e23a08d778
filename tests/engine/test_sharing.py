"""Requests share the model, whatever their number of jobs."""

import asyncio
from collections import Counter

from llmbus.engine.jobs import Job, Output
from llmbus.engine.model_thread import Engine
from llmbus.engine.step_budget import StepBudget
from llmbus.protocol.requests import BACKGROUND
from tests.support.simulation import Simulation, uninterrupted


def test_a_newcomer_goes_before_the_further_jobs_of_another_request():
    simulation = Simulation(400, StepBudget(4, 16, 4))
    many = [simulation.add(Job([number] * 10, 3, request="many")) for number in range(64)]
    simulation.step()
    one = simulation.add(Job([99, 99], 1, request="one"))
    simulation.step()
    assert one.tokens == uninterrupted(one.job)
    simulation.finish()
    assert [s.tokens for s in many] == [uninterrupted(s.job) for s in many]


def test_two_requests_of_many_jobs_get_half_of_the_batch_each():
    simulation = Simulation(400, StepBudget(8, 64, 4))
    for request in "ab":
        for number in range(32):
            simulation.add(Job([number], 9, request=request))
        simulation.step()
    assert Counter(s.job.request for s in simulation.scheduler.running) == {"a": 4, "b": 4}


def test_many_jobs_lengthen_a_neighbours_step_by_a_few_rows_only():
    simulation = Simulation(400, StepBudget(64, 64, 4))
    many = {simulation.add(Job([number], 9, request="many")).id for number in range(32)}
    assert len(simulation.step()) == 32
    one = simulation.add(Job([99], 2, request="one"))
    for _ in range(2):
        stepped = {span.sequence for span in simulation.step()}
        assert one.id in stepped and len(stepped & many) == 1 + 4
    assert len(simulation.step()) == 32


def test_a_time_slice_is_not_lost_to_a_job_that_cannot_take_the_place():
    simulation = Simulation(400, StepBudget(2, 64, 64, time_slice=2), abilities={})
    for request in "aab":
        simulation.add(Job([1] * 10, 20, request=request))
    for _ in range(15):
        simulation.step()
    assert simulation.rows == 2 * (10 + 14), "a sequence was suspended, and computed again"


def test_a_resting_sequence_keeps_its_pages_and_holds_up_no_other():
    simulation = Simulation(100, StepBudget(4, 64, 64))
    paused, other = (simulation.add(Job([token] * 6, 5)) for token in (1, 2))
    simulation.step()
    assert [span.sequence for span in simulation.scheduler.schedule({paused.id}).spans] == [
        other.id
    ]
    assert [len(span.tokens) for span in simulation.step()] == [1, 1]


class InOrder:
    """A back end that knows nothing of requests, and ends one job a step."""

    def __init__(self):
        self.jobs, self.most = [], 0

    def add(self, job):
        self.jobs.append(job)
        self.most = max(self.most, len(self.jobs))

    def step(self):
        job = self.jobs.pop(0)
        return [Output(job, job.prompt, finish="stop")]


def test_a_thousand_jobs_reach_the_back_end_a_few_at_a_time_and_keep_their_order():
    backend = InOrder()

    async def main():
        engine = Engine(backend)
        try:
            return await engine.run_all([Job([number], 1) for number in range(1024)])
        finally:
            engine.stop()

    assert [output.tokens[0] for [output] in asyncio.run(main())] == list(range(1024))
    assert backend.most <= 64


def test_background_work_takes_short_steps_and_none_before_a_first_token():
    simulation = Simulation(400, StepBudget(64, 64, 4, background_tokens=16))
    idle = [simulation.add(Job([n] * 10, 6, priority=BACKGROUND)) for n in range(20)]
    for _ in range(3):
        assert 0 < sum(len(span.tokens) for span in simulation.step()) <= 16
    one = simulation.add(Job([99] * 30, 3))
    assert [span.sequence for span in simulation.step()] == [one.id]
    assert sum(len(span.tokens) for span in simulation.step() if span.sequence != one.id) == 4
    simulation.finish()
    assert [s.tokens for s in [*idle, one]] == [uninterrupted(s.job) for s in [*idle, one]]
