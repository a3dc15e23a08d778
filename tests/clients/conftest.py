"""This environment has no llmbus. Workers and gateways are processes of the project's own."""

import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.servers import RedisServer, free_port, wait_until

WORKER, AGENT, SCRIPTED = "llmbus.cli serve", "tests.clients.agent", "tests.support.scripted"


class Site:
    def __init__(self, server, prefix=()):
        """Each process is started behind the words in `prefix`."""
        self.server, self._prefix = server, prefix

    @contextmanager
    def _process(self, module, flags, sign_of_life):
        command = [*self._prefix, os.environ["LLMBUS_PYTHON"], "-m", *module.split()]
        command += map(str, flags)
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen([*command, "--redis-url", self.server.url], stderr=log) as process,
        ):

            def logged():
                return os.pread(log.fileno(), 1 << 24, 0).decode()

            def ready():
                wait_until(lambda: sign_of_life(logged()) or process.poll() is not None, 600)
                assert process.poll() is None, logged()
                return process

            process.ready, process.logged = ready, logged
            try:
                yield process
            finally:
                process.kill()
            assert "Traceback" not in logged(), logged()

    def worker(self, module, model, queue, *flags):
        flags = model, "--queue", queue, "--redis_in", queue, "--lease", 2, *flags
        return self._process(module, flags, lambda log: "ready after" in log)

    @contextmanager
    def gateway(self, *flags, port=None):
        port = port or free_port()
        flags = "--port", port, *flags
        with self._process("llmbus.cli gateway", flags, lambda log: "serving" in log) as process:
            process.port, process.address = port, f"http://127.0.0.1:{port}"
            yield process.ready()


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield Site(server)


@pytest.fixture(scope="module")
def address(site):
    """Of a gateway with the key `secret`. `default` is a real model, and `agent` a scripted one."""
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct", "default", "--temperature", 0
    workers = [
        site.worker(WORKER, *smol, "--max-new-tokens", 40),
        site.worker(WORKER, "sentence-transformers/all-MiniLM-L6-v2", "embeddings"),
        site.worker(AGENT, "agent", "agent"),
    ]
    queues = [f"--queue={name}" for name in ("default", "embeddings", "agent")]
    with ExitStack() as stack:
        for process in list(map(stack.enter_context, workers)):
            process.ready()
        yield stack.enter_context(site.gateway("--api-key", "secret", *queues)).address
