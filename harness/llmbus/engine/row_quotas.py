"""How many of a step's rows each request may have."""

from collections import Counter

from llmbus.engine.sequences import Sequence
from llmbus.protocol.requests import BACKGROUND


class RowQuotas:
    """Keeps a request of many jobs from lengthening the steps that another request waits for.

    It has as many rows as the smallest other request that is streaming has jobs, and a few more.
    All work in the background together has `background` rows.
    """

    def __init__(self, streaming: dict[str | int, int], spare: int, background: int) -> None:
        self._smallest = sorted(streaming.items(), key=lambda pair: pair[1])[:2]
        self._spare = spare
        self._background = background
        self._granted: Counter[str | int] = Counter()

    def grant(self, sequence: Sequence, rows: int) -> int:
        """A first job gets what it would get as a request of its own."""
        request = sequence.request
        if sequence.place and (others := [n for other, n in self._smallest if other != request]):
            rows = max(0, min(rows, others[0] + self._spare - self._granted[request]))
        if sequence.job.priority <= BACKGROUND:
            rows = min(rows, self._background)
            self._background -= rows
        self._granted[request] += rows
        return rows
