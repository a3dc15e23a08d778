"""A pool of child processes for work that may have to be killed: plugins and grammar trials.

A request to a child is one line, and so is its answer. `serving.py` is the child's side.
"""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence

_START_SECONDS = 60
_LINE_BYTES = 16 << 20


class ProcessDied(Exception):
    """The process ended instead of answering."""


class ProcessNotStarted(ProcessDied):
    """The process never became ready, which is no fault of the work that it was to do."""


class ProcessPool:
    """Starts up to `max_processes` children as they are needed, and reuses idle ones."""

    def __init__(
        self, module: str, arguments: Sequence[str], max_processes: int, secret: str | None
    ) -> None:
        """`module` must call `serving.serve`. It inherits no variable whose value is `secret`."""
        self._command = (sys.executable, "-P", "-m", module, *arguments)
        self._secret = secret
        self._idle: list[Process] = []
        self._slots = asyncio.Semaphore(max_processes)

    async def ask(self, line: bytes, seconds: float | None) -> bytes:
        """Sends `line` to a child and returns its answer.

        The child is killed if the caller is cancelled, or after `seconds`, which raises
        TimeoutError.
        """
        async with self._slots:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            answer = await _exchange(process, line + b"\n", seconds)
            self._idle.append(process)
            return answer

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _start(self) -> Process:
        try:
            process = await self._spawn()
            await _exchange(process, b"", _START_SECONDS)
        except (ProcessDied, OSError) as error:  # A timeout is an OSError too.
            raise ProcessNotStarted from error
        return process

    async def _spawn(self) -> Process:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("LLMBUS_REDIS") and value != self._secret
        }
        return await asyncio.create_subprocess_exec(
            *self._command,
            stdin=PIPE,
            stdout=PIPE,
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            limit=_LINE_BYTES,
        )


async def _exchange(process: Process, line: bytes, seconds: float | None) -> bytes:
    assert process.stdin and process.stdout
    try:
        async with asyncio.timeout(seconds):
            process.stdin.write(line)
            await process.stdin.drain()
            return await process.stdout.readuntil()
    except BaseException as error:
        await _kill(process)
        if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
            raise ProcessDied from None
        raise


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        process.kill()  # It may not have made its process group yet.
    await process.wait()
