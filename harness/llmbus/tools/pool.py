"""Keeps a few tool processes, and kills any whose call takes too long or is given up."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping
from typing import Any

from llmbus.protocol.requests import ToolOutcome
from llmbus.settings import Settings
from llmbus.tools.plugins import Plugin

MOST_PROCESSES = 4
_START_SECONDS = 60
_LINE_BYTES = 1 << 20


class ToolPool:
    def __init__(self, plugins: Mapping[str, Plugin], settings: Settings) -> None:
        self.plugins = plugins
        self._settings = settings
        self._idle: list[Process] = []
        self._slots = asyncio.Semaphore(MOST_PROCESSES)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolOutcome:
        line = json.dumps({"target": self.plugins[name].target, "arguments": arguments})
        async with self._slots:
            self._idle = [process for process in self._idle if process.returncode is None]
            is_new = not self._idle
            process = await self._spawn() if is_new else self._idle.pop()
            try:
                if is_new:
                    await _talk(process, b"", _START_SECONDS)
                answer = await _talk(process, line.encode() + b"\n", self._settings.tool_timeout)
                outcome = ToolOutcome(**json.loads(answer))
            except BaseException as error:
                await _kill(process)
                if isinstance(error, TimeoutError):
                    return ToolOutcome(error=f"no result within {self._settings.tool_timeout:g} s")
                if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
                    return ToolOutcome(error="the tool's process died")
                raise
            self._idle.append(process)
            return outcome

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _spawn(self) -> Process:
        settings = self._settings
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("LLMBUS_REDIS") and value != settings.redis_password
        }
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "llmbus.tools.child"),
            *(str(settings.tool_memory), str(settings.tool_timeout)),
            *(plugin.target for plugin in self.plugins.values()),
            stdin=PIPE,
            stdout=PIPE,
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            limit=_LINE_BYTES,
            start_new_session=True,  # so that whatever it starts can be killed with it
        )


async def _talk(process: Process, line: bytes, seconds: float) -> bytes:
    assert process.stdin and process.stdout
    async with asyncio.timeout(seconds):
        process.stdin.write(line)
        await process.stdin.drain()
        return await process.stdout.readuntil()


async def _kill(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
