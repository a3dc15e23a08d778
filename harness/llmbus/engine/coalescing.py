"""Joins the outputs of several steps where many streams are fast, for `model_thread.py`.

An output costs the event loop, Redis and the reader far more than a token does. So passing on many
begins a pause, during which each job's tokens gather. All go on together, in one round trip.
"""

import asyncio
from collections.abc import Callable
from weakref import WeakSet

from msgspec.structs import replace

from llmbus.engine.jobs import Job, Output

_FEW_STREAMS = 16  # Up to this many never wait.
_OUTPUTS_A_SECOND = 2000
_LONGEST_PAUSE = 0.1


class OutputCoalescer:
    """Lives on the event loop. A job's first output and its last are passed on at once.

    So are all outputs of a few jobs that outrank the rest, such as a chat beside a batch.
    """

    def __init__(self, pass_on: Callable[[Output], None]) -> None:
        self._pass_on = pass_on
        self._loop = asyncio.get_running_loop()
        self._begun = WeakSet[Job]()
        self._held: dict[Job, list[Output]] = {}
        self._is_paused = False

    def add(self, outputs: list[Output]) -> None:
        """Takes the outputs of one step."""
        priorities = [output.job.priority for output in outputs]
        highest = max(priorities)
        urgent = highest if priorities.count(highest) <= _FEW_STREAMS < len(outputs) else None
        for output in outputs:
            held = self._held.get(job := output.job)
            goes_on = output.tokens and not output.finish
            may_wait = self._is_paused and goes_on and job.priority != urgent
            if may_wait and held:
                held.append(output)
            elif may_wait and job in self._begun:
                self._held[job] = [output]
            else:
                if held:
                    self._pass_on(_joined(self._held.pop(job)))
                self._begun.add(job)
                self._pass_on(output)
        if not self._is_paused:
            self._pause_after(len(outputs))

    def _release(self) -> None:
        waiting, self._held = self._held, {}
        for held in waiting.values():
            self._pass_on(_joined(held))
        self._pause_after(len(waiting))

    def _pause_after(self, outputs: int) -> None:
        seconds = min(_LONGEST_PAUSE, (outputs - _FEW_STREAMS) / _OUTPUTS_A_SECOND)
        self._is_paused = seconds > 0
        if self._is_paused:
            self._loop.call_later(seconds, self._release)


def _joined(outputs: list[Output]) -> Output:
    tokens = [token for each in outputs for token in each.tokens]
    scores = [score for each in outputs for score in each.scores]
    return replace(outputs[-1], tokens=tokens, scores=scores)
