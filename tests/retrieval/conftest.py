from contextlib import contextmanager

import pytest

from llmbus import Client
from tests.support.encoders import CROSS_ENCODER, MINILM
from tests.support.workers import thread_worker


@pytest.fixture(scope="session")
def serving(server):
    @contextmanager
    def serving(*flags):
        with thread_worker(server.url, *flags) as bus, Client(bus.url, queue=bus.queue) as client:
            client.bus = bus
            yield client

    return serving


@pytest.fixture(scope="package")
def embedder(serving):
    with serving(MINILM, "--queue", "embeddings") as client:
        yield client


@pytest.fixture(scope="package")
def reranker(serving):
    with serving(CROSS_ENCODER, "--queue", "reranker") as client:
        yield client
