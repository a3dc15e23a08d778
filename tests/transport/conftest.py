from contextlib import ExitStack

import pytest

from tests.support.relay import Relay
from tests.support.servers import RedisServer
from tests.support.workers import Bus, ProcessWorker


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def bus(server):
    return Bus(server.url)


@pytest.fixture
def spawn(stack):
    """Starts a worker process on a bus, and by default waits until it is ready."""

    def spawn(bus, *flags, wait=True, **options):
        worker = stack.enter_context(ProcessWorker(*bus.flags, *flags, **options))
        return worker.ready() if wait else worker

    return spawn


@pytest.fixture
def own_server(stack, tmp_path_factory):
    """Starts a server that the test may configure, stop and restart."""

    def own_server(*options, **named):
        folder = tmp_path_factory.mktemp("redis")
        return stack.enter_context(RedisServer(folder, *options, **named))

    return own_server


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay
