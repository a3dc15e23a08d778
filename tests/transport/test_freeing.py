"""A request that has ended is freed at once. The collector counts objects, and not megabytes."""

import gc
import weakref

import pytest

from llmbus.transport.delivery import Delivery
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
