"""The process that runs plugins: one line of JSON in for each call, and one out."""

import asyncio
import contextlib
import inspect
import json
import math
import os
import pkgutil
import resource
import signal
import sys
from typing import Any

import msgspec

from llmbus.tools.plugins import argument_type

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
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a plugin prints is log, not answer
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    for target in targets:
        pkgutil.resolve_name(target)
    answers.write(b"ready\n")
    answers.flush()
    for line in calls:
        signal.alarm(math.ceil(seconds) + 5)  # ends a stuck call even if the worker is gone
        answer = json.dumps(_call(**json.loads(line)), ensure_ascii=False)
        signal.alarm(0)
        answers.write(answer.encode(errors="replace") + b"\n")
        answers.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
