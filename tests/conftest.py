import compileall
import os
import signal
import sys
import tempfile
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from llmbus.host_resources import thread_count
from llmbus.settings import Settings
from tests.support.scripted import scripted
from tests.support.servers import RedisServer
from tests.support.workers import ROOT, thread_worker

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A run in the background ignores these, and so would the processes that tests send them to.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Every worker of the run shares one cache, and the user's own is left alone.
_WEIGHT_CACHE = tempfile.TemporaryDirectory(prefix="llmbus-weights-")
os.environ["LLMBUS_WEIGHT_CACHE"] = _WEIGHT_CACHE.name

# No test finds the user's own `llmbus up`.
_STATE = tempfile.TemporaryDirectory(prefix="llmbus-state-")
os.environ["XDG_STATE_HOME"] = _STATE.name

# Before anything imports Triton, as torch may.
if os.environ.get("LLMBUS_TEST_DEVICE", "cpu") == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile llmbus anew."""
    if not hasattr(config, "workerinput"):  # once, and not again in each process of xdist
        for folder in ("harness", "tests/support"):
            compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.fixture(autouse=True)
def all_threads():
    """A tiny model takes only one thread, and torch would keep that number for the next test."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count(Settings()))


@pytest.fixture
def gpu():
    """The real one under `make test-gpu`, and otherwise a stand-in."""
    from tests.support.models import DEVICE

    with ExitStack() as stack:
        if DEVICE == "cpu":
            from tests.support.stand_in import StandIn

            stack.enter_context(StandIn())
        yield "cuda:0"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as running:
        yield running


@pytest.fixture
def start(server):
    """Starts a worker in this process, by default on the scripted model, and returns its bus."""
    with ExitStack() as workers:

        def start(*flags, load=None, **options):
            worker = thread_worker(server.url, *flags, load=load or scripted(), **options)
            return workers.enter_context(worker)

        yield start


@pytest.fixture(scope="session")
def smol(server):
    """The bus of a worker on the real model: fp32 and greedy, so that outputs can be compared."""
    from tests.support.models import DEVICE, SMOL

    flags = [SMOL, "--torch-dtype", "fp32", "--device", DEVICE, "--temperature", 0]
    with thread_worker(server.url, *flags, "--max-new-tokens", 64) as bus:
        yield bus


@pytest.fixture
def unrounded(monkeypatch):
    """The torch kernels keep activations in fp32 on integer weights too, as transformers does."""
    monkeypatch.setattr("llmbus.kernels.torch_kernels._round_activations", lambda x, _: x)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from tests.support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))
