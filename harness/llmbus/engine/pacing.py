"""How many tokens a step can take and still end in time, judged by the step before it.

A step costs a fixed amount, an amount a row, and an amount for each key that a row attends to. All
three depend on the model and the machine. But whatever they are, a step with at most k times the
rows and k times the keys of the last one takes at most k times as long.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from llmbus.engine.step_batch import Span

# Added to each row's keys. Any model spends more than this on a row's weights; without it, a step
# at the very start of a text would allow the next one almost nothing.
_KEYS_A_ROW = 512


@dataclass
class StepRoom:
    """What is left of a step."""

    rows: float
    keys: float
    granted: int = 0  # rows that it takes however long they last, so that prompts always advance

    def fitting(self, start: int, wanted: int) -> int:
        """How many of `wanted` rows from position `start` on there is room for."""
        rows = max(0, min(wanted, self.rows))
        rows = min(rows, self.keys / _keys_each(start, rows))
        return int(max(0, rows, min(wanted, self.granted)))

    def take(self, start: int, rows: int) -> None:
        self.rows -= rows
        self.keys -= rows * _keys_each(start, rows)
        self.granted -= rows


class Pacer:
    """Every step is measured, so the pace is never stale, nor unknown once there is a stream."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._rows = self._keys = 0.0
        self._began = self._ended = 0.0

    def begin(self, spans: Iterable[Span]) -> None:
        self._rows, self._keys = _size(spans)
        self._began = self._ended = self._clock()

    def advance(self) -> None:
        """The step has lasted until now, at least."""
        self._ended = self._clock()

    def room(self, seconds: float, beside: Iterable[Span], least: int, most: int) -> StepRoom:
        """For further rows in a step that is to last `seconds`."""
        scale = seconds / (self._ended - self._began) if self._ended > self._began else 0
        rows, keys = _size(beside)
        return StepRoom(min(most, scale * self._rows - rows), scale * self._keys - keys, least)


def _size(spans: Iterable[Span]) -> tuple[float, float]:
    rows = keys = 0.0
    for span in spans:
        rows += len(span.tokens)
        keys += len(span.tokens) * _keys_each(span.start, len(span.tokens))
    return rows, keys


def _keys_each(start: int, rows: float) -> float:
    return _KEYS_A_ROW + start + rows / 2
