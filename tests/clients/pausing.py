"""A worker on the scripted model that waits before each `^`, until SIGUSR1 lets it write one."""

import time
from dataclasses import replace

from tests.support.scripted import ByteTokenizer, ScriptedBackend, obey, scripted, serve


class PausingBackend(ScriptedBackend):
    def step(self):
        if any(left[-1] == ord("^") for _, left in self._running.values()):
            if not self.hurried:
                time.sleep(0.01)
                return []
            self.hurried = False
        return super().step()


def load(settings):
    return replace(scripted()(settings), backend=load.backend)


if __name__ == "__main__":
    load.backend = PausingBackend(ByteTokenizer(), obey)
    serve(load)
