"""Rendering and tokenizing are bounded, end with their request, and hold up no other."""

import asyncio
import threading

import pytest

from llmbus import cpu_pools
from llmbus.cpu_pools import CpuPools, check_deadline
from llmbus.model_files.tokenizer import chat_template
from llmbus.protocol import RequestError, parsing
from tests.support.actors import Says, acting, tokenizer_for
from tests.support.models import CHATML
from tests.support.workers import PATIENCE

HUGE = 1 << 20
# The user's "spin" keeps it busy for hours.
SPINNER = (
    "{% if messages[-1].content == 'spin' %}{% for i in range(99999) %}{% for j in range(99999) %}"
    "{% set role = messages[0].role %}{% endfor %}{% endfor %}{% endif %}" + CHATML
)


class Endless:
    def __init__(self):
        self.began, self.ended = threading.Event(), threading.Event()

    def __call__(self):
        self.began.set()
        try:
            while True:
                check_deadline()
        finally:
            self.ended.set()


def test_work_is_ended_at_its_limit_and_names_the_cure(monkeypatch):
    monkeypatch.setattr(cpu_pools, "MAX_CPU_SECONDS", 0.01)
    work = Endless()
    with pytest.raises(RequestError, match="send fewer messages") as raised:
        asyncio.run(CpuPools().run(HUGE, work))
    assert raised.value.code == "too_large" and work.ended.is_set()


def test_slow_work_holds_up_no_quick_work_and_ends_with_its_request(monkeypatch):
    monkeypatch.setattr(cpu_pools, "MAX_CPU_SECONDS", 3600)

    async def main():
        shared, work = CpuPools(), Endless()
        slow = asyncio.create_task(shared.run(HUGE, work))
        assert await asyncio.to_thread(work.began.wait, PATIENCE)
        assert await shared.run(100_000, lambda: "quick") == "quick"
        assert not work.ended.is_set()
        slow.cancel()
        assert await asyncio.to_thread(work.ended.wait, PATIENCE)

    asyncio.run(main())


def test_short_work_that_turns_out_slow_leaves_the_event_loop():
    def work():
        while threading.current_thread() is threading.main_thread():
            check_deadline()
        return "done"

    assert asyncio.run(CpuPools().run(1, work)) == "done"


def test_a_template_that_never_ends_fails_its_own_request(start, monkeypatch):
    monkeypatch.setattr(cpu_pools, "MAX_CPU_SECONDS", 0.05)
    bus = start(load=acting(Says("hello"), tokenizer_for(SPINNER)))
    spun, other = bus.ask_all([{"text": "spin", "metadata": "x" * HUGE}, {"text": "hi"}])
    assert (spun["error"]["code"], other["text"]) == ("too_large", "hello")


@pytest.mark.parametrize(
    ("source", "length"), [("{{ x }}{{ x }}", 18), ("{{ (x | tojson(indent=4))[:1] }}", 51)]
)
def test_what_a_template_writes_is_limited(monkeypatch, source, length):
    def render():
        templates = chat_template.ChatTemplates({"default": source}, {})
        return templates.render([{}], None, prompt=True, x=[[[123]]])

    monkeypatch.setattr(chat_template, "MOST_CHARACTERS", length)
    assert render()
    monkeypatch.setattr(chat_template, "MOST_CHARACTERS", length - 1)
    with pytest.raises(ValueError, match="send less"):
        render()


def test_json_inside_the_arguments_of_calls_is_measured_too(start, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_CONTAINERS", 1000)
    bus = start()

    def ask(lists):
        call = {"function": {"name": "f", "arguments": f'{{"a": {[[]] * lists}}}'}}
        messages = [{"role": "assistant", "tool_calls": [call, call]}]
        return bus.ask(op="tokenize", messages=messages)

    assert "tokens" in ask(498)
    assert "1,002 lists and objects in calls' arguments" in ask(499)["error"]["message"]
