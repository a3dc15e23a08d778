"""The child's side of `processes.py`."""

import contextlib
import json
import os
import resource
from collections.abc import Callable
from typing import Any


def serve(memory: int, answer: Callable[..., Any], prepare: Callable[[], object] = tuple) -> None:
    """Each line holds the keyword arguments of `answer`. Ends when the parent does."""
    # So that whatever it starts can be killed with it. A session would do that too, but Linux
    # shares the cores among sessions, and would then ignore how nice this process is.
    os.setpgrp()
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the work prints is log, not answer
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    prepare()
    answers.write(b"ready\n")
    answers.flush()
    for line in calls:
        text = json.dumps(answer(**json.loads(line)), ensure_ascii=False)
        answers.write(text.encode(errors="replace") + b"\n")
        answers.flush()
