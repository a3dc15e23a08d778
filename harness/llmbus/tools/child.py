"""The child process that runs plugins for `pool.py`. Each call and each outcome is a JSON line."""

import asyncio
import inspect
import json
import math
import pkgutil
import signal
import sys
from typing import Any

import msgspec

from llmbus.tools.plugins import argument_type
from llmbus.tools.serving import serve

MAX_RESULT_CHARACTERS = 8000


def _call(target: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        function = pkgutil.resolve_name(target)
        checked = msgspec.convert(arguments, argument_type(function), strict=False)
        value = function(**msgspec.structs.asdict(checked))
        if inspect.iscoroutine(value):
            value = asyncio.run(value)
        value = msgspec.to_builtins(value, enc_hook=str)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        too_long = len(text) > MAX_RESULT_CHARACTERS
        return {"value": text[:MAX_RESULT_CHARACTERS] + " [cut]" if too_long else value}
    except MemoryError:
        return {"error": "the tool ran out of memory"}
    except Exception as error:
        return {"error": (str(error) or type(error).__name__)[:MAX_RESULT_CHARACTERS]}


def main(memory: int, seconds: float, targets: list[str]) -> None:
    def call(target: str, arguments: dict[str, Any]) -> dict[str, Any]:
        signal.alarm(math.ceil(seconds) + 5)  # Off Linux, only this ends an orphan's stuck call.
        outcome = _call(target, arguments)
        signal.alarm(0)
        return outcome

    serve(memory, call, prepare=lambda: list(map(pkgutil.resolve_name, targets)))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
