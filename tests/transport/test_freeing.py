"""A request that has ended is freed at once. The collector counts objects, and not megabytes."""

import gc
import weakref

import pytest

from llmbus.protocol import RequestError
from llmbus.transport.delivery import Delivery
from tests.support.scripted import ScriptedBackend
from tests.support.servers import wait_until


@pytest.fixture
def messages(monkeypatch):
    """What workers have read, for as long as anything but a cycle could free it."""
    found, begin = [], Delivery.__init__

    def recorded(self, incoming, *arguments, **options):
        found.append(weakref.ref(incoming))
        begin(self, incoming, *arguments, **options)

    monkeypatch.setattr(Delivery, "__init__", recorded)
    gc.disable()
    yield found
    gc.enable()


@pytest.mark.parametrize(
    "message",
    [{"text": "hi"}, {"text": "7" * 100_000}, {"text": "hi", "more": [[]] * 200_000}, b'{"te'],
    ids=["answered", "too long", "too much", "broken"],
)
def test_no_cycle_holds_an_ended_request(start, messages, message):
    bus = start()
    bus.result(bus.submit(message))
    bus.ask(message)
    ended = list(messages)
    bus.result(bus.submit(text="hi"))  # a transport's variables may still name its latest
    bus.ask(text="hi")
    assert len(ended) == 2
    wait_until(lambda: not any(reference() for reference in ended))


@pytest.mark.parametrize("n", [1, 4])
def test_no_cycle_holds_a_request_that_failed_in_the_engine(start, messages, monkeypatch, n):
    def refuse(self, job):
        raise RequestError("bad_request", "this job cannot run")

    bus = start()
    with monkeypatch.context() as patch:
        patch.setattr(ScriptedBackend, "add", refuse)
        reply = bus.result(bus.submit(text="hi", n=n, temperature=1))
    assert reply["error"]["message"] == "this job cannot run"
    (ended,) = messages
    bus.result(bus.submit(text="hi"))
    wait_until(lambda: not ended())
