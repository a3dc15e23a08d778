"""Child processes that cannot outlive this one, and the relay of a worker's output."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import termios
import threading
from collections.abc import Sequence
from typing import Any, Self

WORKER_COMMAND = (sys.executable, "-P", "-m", "llmbus.cli", "serve")
_KEPT_BYTES = 4000  # This much of a worker's log is kept, to say why it has died.
# The keeper is a shell that reads a pipe from this process, so its read ends when this process
# does. It then removes the folder and kills its process group: itself and the children.
_KEEPER = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; rm -rf \"$0\"; kill -s KILL 0"]
_LINE_START = re.compile(rb"(?<=[\r\n])(?=[^\r\n])")


class ChildProcesses:
    """Children that are killed when the block or this process ends, however that happens.

    They have a process group of their own, so Ctrl-C at the terminal does not reach them.
    """

    def __init__(self, scratch: str = "") -> None:
        """`scratch` is a folder that is to be removed even if this process is killed."""
        self._keeper = subprocess.Popen([*_KEEPER, scratch], stdin=subprocess.PIPE, process_group=0)
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, process_group=self._keeper.pid, **options)
        self._started = [each for each in self._started if each.returncode is None] + [process]
        return process

    def start_worker(
        self, command: Sequence[str], redis_url: str, label: str = "", **options: Any
    ) -> tuple[subprocess.Popen[bytes], "WorkerLog"]:
        log = WorkerLog(label)
        # The URL is not an argument, since other users would see its password.
        options["env"] = os.environ | {"LLMBUS_REDIS_URL": redis_url}
        options |= {"stdin": subprocess.DEVNULL, "stdout": log.sink, "stderr": log.sink}
        try:
            return self.start(command, **options), log
        finally:
            log.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        for process in self._started:
            process.wait()
        self._keeper.communicate()


class WorkerLog:
    """Passes a worker's output on while it is `shown`, with `label` before each line."""

    def __init__(self, label: str) -> None:
        self.shown = True
        self.tail = b""
        self._label = label.encode()
        if sys.stderr.isatty():  # Download bars are drawn only on a terminal.
            self._source, self.sink = os.openpty()
            rows, columns = termios.tcgetwinsize(sys.stderr)
            termios.tcsetwinsize(self.sink, (rows, max(0, columns - len(label))))
        else:
            self._source, self.sink = os.pipe()
        self._thread = threading.Thread(target=self._relay, daemon=True)

    def start(self) -> None:
        os.close(self.sink)
        self._thread.start()

    def finish(self) -> None:
        self._thread.join(2)

    def last_error(self) -> str:
        """Returns the last error that the worker logged, in either format, or its last line."""
        lines = self.tail.decode(errors="replace").strip().splitlines() or ["it wrote nothing"]
        for line in reversed(lines):
            if found := re.match(r"\S+ \S+ ERROR +(.*)", line):
                return found[1]
            with contextlib.suppress(ValueError, TypeError, KeyError):
                if (event := json.loads(line))["level"] == "error":
                    return str(event["message"])
        return lines[-1]

    def _relay(self) -> None:
        with contextlib.suppress(OSError):  # A pseudo-terminal ends with an error.
            while data := os.read(self._source, 65536):
                before, self.tail = self.tail[-1:] or b"\n", (self.tail + data)[-_KEPT_BYTES:]
                if self.shown:
                    with contextlib.suppress(OSError):  # Nobody reads it, but the worker goes on.
                        labelled = self._label.join(_LINE_START.split(before + data))
                        os.write(sys.stderr.fileno(), labelled[1:])
        os.close(self._source)
