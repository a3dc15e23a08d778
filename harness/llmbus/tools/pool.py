"""Runs a model's plugin calls in child processes, for `worker/generate/completion.py`."""

import json
from collections.abc import Mapping
from typing import Any

from llmbus.protocol.requests import ToolOutcome
from llmbus.settings import ToolSettings
from llmbus.tools.plugins import Plugin
from llmbus.tools.processes import ProcessDied, ProcessPool

MAX_PROCESSES = 4


class ToolPool:
    """Calls plugins by name. A timeout or a crash becomes an error that the model can read."""

    def __init__(
        self, plugins: Mapping[str, Plugin], settings: ToolSettings, secret: str | None
    ) -> None:
        self.plugins = plugins
        self._seconds = settings.tool_timeout
        arguments = [str(settings.tool_memory), str(self._seconds)]
        arguments += [plugin.target for plugin in plugins.values()]
        self._processes = ProcessPool("llmbus.tools.child", arguments, MAX_PROCESSES, secret)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> ToolOutcome:
        line = json.dumps({"target": self.plugins[name].target, "arguments": arguments})
        try:
            answer = await self._processes.ask(line.encode(), self._seconds)
        except TimeoutError:
            return ToolOutcome(error=f"no result within {self._seconds:g} s")
        except ProcessDied:
            return ToolOutcome(error="the tool's process died")
        return ToolOutcome(**json.loads(answer))

    async def close(self) -> None:
        await self._processes.close()
