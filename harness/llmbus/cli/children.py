"""Child processes that cannot outlive this one, even if it is killed, and a folder for them."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any, Self

# The read ends when this process does. The keeper then removes the folder, and kills its group:
# itself and the children.
_KEEPER = ["/bin/sh", "-c", "trap '' HUP INT TERM; read line; rm -rf \"$0\"; kill -s KILL 0"]


class Children:
    """They have a process group of their own, so Ctrl-C at the terminal does not reach them."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="llmbus-")
        keeper = [*_KEEPER, self.folder]
        self._keeper = subprocess.Popen(keeper, stdin=subprocess.PIPE, process_group=0)
        self._started: list[subprocess.Popen[bytes]] = []

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        self._started.append(subprocess.Popen(command, process_group=self._keeper.pid, **options))
        return self._started[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        for process in self._started:
            process.wait()
        self._keeper.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)
