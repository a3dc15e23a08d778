"""Sizes the prefill chunks of a step so that it ends in time for the streams that share it.

vLLM has a fixed budget of tokens for this. Here the budget is a time, and the step before is the
yardstick. A step costs a fixed amount, an amount for each row, and an amount for each key that a
row attends to. All three depend on the model and the machine. But whatever they are, a step with at
most k times the rows and k times the keys of the last one takes at most k times as long.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llmbus.engine.step_batch import Span

# This is added to each row's keys, to stand for its matmuls, which cost more than that in any
# model. Without it, a step at the very start of a text would allow the next one almost nothing.
_BASE_KEYS_PER_ROW = 512


@dataclass
class StepRoom:
    """The rows and the attended keys that can still be added to the step being scheduled."""

    rows: float
    keys: float
    guaranteed: int = 0  # rows allowed however long they take, so that prefill always advances

    def fitting(self, start: int, wanted: int) -> int:
        """Returns how many of `wanted` rows, from position `start` on, fit in the step."""
        rows = max(0, min(wanted, self.rows))
        rows = min(rows, self.keys / _keys_per_row(start, rows))
        return int(max(0, rows, min(wanted, self.guaranteed)))

    def take(self, start: int, rows: int) -> None:
        self.rows -= rows
        self.keys -= rows * _keys_per_row(start, rows)
        self.guaranteed -= rows


class Pacer:
    """Measures each step's size and duration, and scales them to a budget for the next step.

    Every step is measured, so the estimate is never stale, and it exists once there is a stream.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._rows = self._keys = 0.0
        self._seconds, self._ended = 0.0, -math.inf

    def measure(self, spans: Iterable[Span], began: float) -> None:
        """Notes that a step has ended. One that was launched ahead began when the last ended."""
        began, self._ended = max(began, self._ended), self._clock()
        self._seconds = self._ended - began
        self._rows, self._keys = _size(spans)

    def room(self, seconds: float, beside: Iterable[Span], least: int, most: int) -> StepRoom:
        """Returns the room left after the spans `beside`, in a step that is to last `seconds`.

        The room always allows `least` rows, and never more than `most`.
        """
        scale = seconds / self._seconds if self._seconds else 0
        rows, keys = _size(beside)
        return StepRoom(min(most, scale * self._rows - rows), scale * self._keys - keys, least)


def _size(spans: Iterable[Span]) -> tuple[float, float]:
    """Returns the rows of the spans, and the keys that those rows attend to in total."""
    rows = keys = 0.0
    for span in spans:
        length = len(span.tokens)
        rows += length
        keys += length * _keys_per_row(span.start, length)
    return rows, keys


def _keys_per_row(start: int, rows: float) -> float:
    """Returns the mean number of keys charged to each of `rows` rows from position `start` on."""
    return _BASE_KEYS_PER_ROW + start + rows / 2
