"""The loop that a child of a `ProcessPool` (`processes.py`) runs."""

import contextlib
import ctypes
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

_PR_SET_PDEATHSIG = 1


def serve(memory: int, answer: Callable[..., Any], prepare: Callable[[], object] = tuple) -> None:
    """Calls `answer` for each input line, which holds its keyword arguments as JSON.

    The process may use `memory` bytes. The loop ends when the parent does.
    """
    # A process group lets the parent kill whatever this process starts. A session would do that
    # too, but Linux shares the cores among sessions, and would then ignore this process's niceness.
    os.setpgrp()
    # Work in progress would not notice that the parent has been killed, so Linux ends it.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Whatever the work prints goes to the log, and not into an answer.
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    prepare()
    answers.write(b"ready\n")
    answers.flush()
    for line in calls:
        text = json.dumps(answer(**json.loads(line)), ensure_ascii=False)
        answers.write(text.encode(errors="replace") + b"\n")
        answers.flush()
