"""Which outputs wait for later steps, and that joining them loses nothing."""

import asyncio
from collections import defaultdict

import pytest

from llmbus.engine.coalescing import OutputCoalescer
from llmbus.engine.jobs import Job, Output


def chunks_of(jobs, steps=5):
    """Gives all steps at once, so that no pause can end between them."""
    chunks = defaultdict(list)

    async def run():
        coalescer = OutputCoalescer(lambda output: chunks[output.job].append([*output.tokens]))
        for step in range(steps):
            finish = "length" if step == steps - 1 else None
            coalescer.add([Output(job, [step], finish=finish) for job in jobs])

    asyncio.run(run())
    return [chunks[job] for job in jobs]


@pytest.mark.parametrize(
    ("streams", "expected"), [(16, [[0], [1], [2], [3], [4]]), (17, [[0], [1, 2, 3], [4]])]
)
def test_only_many_streams_wait(streams, expected):
    assert chunks_of([Job([1], 5) for _ in range(streams)]) == streams * [expected]


def test_a_chat_beside_a_batch_gets_each_token_at_once():
    chat, *batch = chunks_of([Job([1], 5), *(Job([1], 5, priority=-1) for _ in range(200))])
    assert chat == [[0], [1], [2], [3], [4]]
    assert batch == 200 * [[[0], [1, 2, 3], [4]]]
