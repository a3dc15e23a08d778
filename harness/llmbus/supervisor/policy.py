"""Decides which models to load and which to unload. It knows only numbers, and starts nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Phase = Literal["unloaded", "loading", "ready", "stopping"]

# A busy model keeps its place for twice the time that it took to load, within these limits.
_SHORTEST_TURN, _LONGEST_TURN = 5.0, 60.0


@dataclass(eq=False)
class Residence:
    """A model's claim on memory. Times are those of `time.monotonic`."""

    needs: int  # the bytes that it is expected to take
    takes: int = 0  # the bytes that its process has now
    phase: Phase = "unloaded"
    wanted_since: float | None = None  # This is set while it is not loaded and should be.
    not_before: float = 0  # It may not start again before this, after a failure.
    is_busy: bool = False
    used_at: float = 0
    started_at: float = 0
    ready_at: float = 0

    @property
    def memory(self) -> int:
        return max(self.needs, self.takes)

    def may_make_way(self, now: float) -> bool:
        """A model that gave way at once would spend all its time loading."""
        turn = min(_LONGEST_TURN, max(_SHORTEST_TURN, 2 * (self.ready_at - self.started_at)))
        return self.phase == "ready" and (not self.is_busy or now >= self.ready_at + turn)


class Changes(NamedTuple):
    load: list[Residence]
    unload: list[Residence]  # These have been idle for too long.
    make_way: list[Residence]


def decide(models: Sequence[Residence], memory: int, keep_alive: float, now: float) -> Changes:
    """Models are loaded in the order in which they were first wanted, so that none starves.

    One that is larger than `memory` runs alone.
    """
    present = [each for each in models if each.phase != "unloaded"]
    idle = [each for each in present if each.phase == "ready" and not each.is_busy]
    unload = [each for each in idle if keep_alive and now >= each.used_at + keep_alive]
    due = [each for each in models if each.phase == "unloaded" and now >= each.not_before]
    line = [each for each in due if each.wanted_since is not None]
    line.sort(key=lambda each: each.wanted_since or 0)
    load = []
    while line and _fit([*present, line[0]], memory):
        present.append(line[0])
        load.append(line.pop(0))

    # Room is made for the first in line. With nobody in line, caches may still have grown too far.
    staying = [each for each in present if each.phase != "stopping" and each not in unload]
    staying += line[:1]
    candidates = [each for each in staying if each.may_make_way(now)]
    candidates.sort(key=lambda each: (each.used_at, each.ready_at))
    for count in range(len(candidates) + 1):
        if _fit([each for each in staying if each not in candidates[:count]], memory):
            return Changes(load, unload, candidates[:count])
    return Changes(load, unload, [])


def _fit(models: Sequence[Residence], memory: int) -> bool:
    return len(models) <= 1 or sum(each.memory for each in models) <= memory
