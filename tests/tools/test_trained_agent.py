"""SmolLM3-3B, which was trained to think and to call tools, on some of the benchmark's tasks."""

import asyncio
import re

import openai
import pytest

from benchmarks.agent_tasks import TASKS
from benchmarks.agents import MODES, attempt
from tests.support.commands import gateway
from tests.support.workers import thread_worker

pytestmark = pytest.mark.slow
PRODUCT = "What is 48271 * 3917?"


@pytest.fixture(scope="module")
def bus(server):
    flags = "HuggingFaceTB/SmolLM3-3B", "--bits", 8, "--temperature", 0, "--max-context", 4096
    with thread_worker(server.url, *flags, "--with-plugins", "calculate", "solve") as bus:
        yield bus


@pytest.mark.parametrize(
    "steering",
    [
        {"reasoning_effort": "none"},
        {"reasoning_effort": "high"},
        {"reasoning_effort": "high", "reasoning_budget": 30},
    ],
    ids=["off", "on", "budget"],
)
def test_the_turn_after_a_result_is_the_answer(bus, steering):
    reply = bus.ask(text=PRODUCT, **steering)
    assert [each["result"] for each in reply["tool_results"]] == ["189077507"]
    assert "189077507" in reply["text"].replace(",", "")
    assert not re.search(r"<\||</?think>|</?tool_", reply["text"] + reply.get("reasoning", ""))


def test_an_effort_makes_it_think_beside_a_system_text(bus):
    asked = {"text": "Is 91 prime?", "system": "Be brief.", "tool_choice": "none"}
    reply = bus.ask(**asked, reasoning_effort="high", reasoning_budget=40)
    assert reply["usage"]["reasoning_tokens"] == 40


@pytest.mark.parametrize("words", ["temperature in Cairo", "Lima and in Perth", "weather in Perth"])
def test_a_callers_tool_loop(bus, words):
    [task] = [task for task in TASKS if words in task.question]

    async def run(address):
        async with openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="unused") as client:
            return await attempt(
                client, task, MODES["off"] | {"temperature": 0, "model": bus.queue}
            )

    with gateway(bus=bus) as address:
        outcome = asyncio.run(run(address))
    assert (outcome["solved"], outcome["leaks"]) == (True, False), outcome
