import pytest

from tests.support.models import DEVICE
from tests.support.workers import thread_worker


@pytest.fixture(scope="session")
def tiny_flags(tiny):
    return [tiny, "--torch-dtype", "fp32", "--device", DEVICE, "--top-k", 0, "--top-p", 1]


@pytest.fixture(scope="session")
def babbler(server, tiny_flags):
    """A worker on a random model, which knows nothing of what a constraint demands."""
    with thread_worker(server.url, *tiny_flags, "--temperature", 1, "--max-new-tokens", 24) as bus:
        yield bus
