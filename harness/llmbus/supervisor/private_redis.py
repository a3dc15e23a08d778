"""A Redis of llmbus's own, on loopback, with a random password and its data in one folder."""

import contextlib
import fcntl
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from llmbus.protocol import StartupError
from llmbus.supervisor.processes import ChildProcesses

_LOCK_SECONDS = 2  # The Redis of a process that was just killed has ended by then.


def _redis_program() -> Path:
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        cure = "install the package redis-server or redis"
        raise StartupError(f"redis-server is not installed; {cure}")
    return Path(program).absolute()


class PrivateRedis:
    """It syncs every write to disk before it answers, so a kill loses nothing."""

    def __init__(self, children: ChildProcesses, folder: Path, lock: int) -> None:
        """`lock` is the open lock file, which Redis holds too for as long as it lives."""
        self._children = children
        self._folder = folder
        self._lock = lock
        self.url = _address(folder / "url")
        self._process = self._start()

    def keep_running(self) -> None:
        """Starts Redis again if it was killed, and raises if it has stopped by itself."""
        status = self._process.poll()
        if status is not None and status > 0:
            log = self._folder / "redis.log"
            lines = log.read_text(errors="replace").splitlines() if log.is_file() else []
            cause = lines[-1] if lines else "run redis-server by hand to see why"
            raise StartupError(f"Redis has failed in {self._folder}: {cause}")
        if status is not None:
            self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        address = urlsplit(self.url)
        configuration = (
            f"bind 127.0.0.1\nport {address.port}\nrequirepass {address.password}\n"
            'loglevel warning\nlogfile redis.log\nsave ""\nappendonly yes\nappendfsync always\n'
        )
        process = self._children.start(
            [str(_redis_program()), "-"],
            cwd=self._folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[self._lock],
            umask=0o077,
        )
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(configuration.encode())
        return process


@contextlib.contextmanager
def private_redis(children: ChildProcesses, folder: Path) -> Iterator[PrivateRedis]:
    """Starts a Redis on the data in `folder`, unless another is using that."""
    with contextlib.ExitStack() as cleanup:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            lock = cleanup.enter_context((folder / "lock").open("w")).fileno()
            _acquire(lock, folder)
            redis = PrivateRedis(children, folder, lock)
        except OSError as error:
            problem = f"cannot keep data in {folder}: {error.strerror}"
            raise StartupError(f"{problem}; choose another --data-dir") from None
        yield redis


def _acquire(lock: int, folder: Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    cure = "stop it, or give this one another --data-dir and --port"
    raise StartupError(f"another `llmbus up` is using {folder}; {cure}")


def _address(file: Path) -> str:
    """Returns the URL in `file` if its port is free, so that waiting clients find Redis again."""
    file.touch(0o600)
    with contextlib.suppress(OSError, ValueError):
        url = file.read_text()
        if port := urlsplit(url).port:
            socket.create_server(("127.0.0.1", port)).close()
            return url
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"redis://default:{secrets.token_hex(12)}@127.0.0.1:{probe.getsockname()[1]}"
    file.write_text(url)
    return url
