"""Keeps a few child processes for work that may have to be killed: a line in, and a line out."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence

_START_SECONDS = 60
_LINE_BYTES = 16 << 20


class Died(Exception):
    """The process ended instead of answering."""


class NotStarted(Died):
    """Which is no fault of the work."""


class Processes:
    def __init__(
        self, module: str, arguments: Sequence[str], most: int, secret: str | None
    ) -> None:
        """`module` serves with `tools.serving.serve`. It gets no variable that holds `secret`."""
        self._command = (sys.executable, "-P", "-m", module, *arguments)
        self._secret = secret
        self._idle: list[Process] = []
        self._slots = asyncio.Semaphore(most)

    async def ask(self, line: bytes, seconds: float | None) -> bytes:
        """Kills the process if it takes too long (TimeoutError), or if the caller gives up."""
        async with self._slots:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await self._start()
            answer = await _talk(process, line + b"\n", seconds)
            self._idle.append(process)
            return answer

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _start(self) -> Process:
        try:
            process = await self._spawn()
            await _talk(process, b"", _START_SECONDS)
        except (Died, OSError) as error:  # a timeout is an OSError too
            raise NotStarted from error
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


async def _talk(process: Process, line: bytes, seconds: float | None) -> bytes:
    assert process.stdin and process.stdout
    try:
        async with asyncio.timeout(seconds):
            process.stdin.write(line)
            await process.stdin.drain()
            return await process.stdout.readuntil()
    except BaseException as error:
        await _kill(process)
        if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
            raise Died from None
        raise


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        process.kill()  # if it has not made its group yet
    await process.wait()
