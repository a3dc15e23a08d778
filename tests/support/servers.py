"""Real Redis servers on loopback."""

import os
import socket
import subprocess
import time

import psutil
import redis

# `REDIS_SERVER=valkey-server make test` runs the suite on Valkey.
PROGRAM = os.environ.get("REDIS_SERVER", "redis-server")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    """Returns the first true value of `condition`. The limit only ends a test that hangs."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"gave up waiting for {condition}"
        time.sleep(min(0.02, 0.002 + waited / 8))  # most waits are over in a few milliseconds
    return value


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(is_gone, processes)))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    def __init__(self, folder, *options, port=None, config=None):
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._command = [PROGRAM, *([str(config)] if config else []), "--bind", "127.0.0.1"]
        self._command += ["--port", str(self.port), "--save", "", "--dir", str(folder)]
        self._command += map(str, options)
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, f"{self._command} did not start"
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def client(self, **options):
        return redis.Redis("127.0.0.1", self.port, **{"socket_timeout": 60} | options)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
