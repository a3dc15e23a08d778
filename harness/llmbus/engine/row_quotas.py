"""Shares a step's rows fairly between requests, for the scheduler."""

from collections import Counter

from llmbus.engine.sequences import Sequence
from llmbus.protocol.requests import BACKGROUND


class RowQuotas:
    """Keeps a request of many jobs from slowing down the steps that other requests wait for.

    One request may make many sequences, as with `n`, beams or many texts to score. If they all ran
    at once, each step would be long, and another caller's single stream would crawl. So a request's
    quota of rows is `spare`, plus the job count of the smallest other request in decode. All jobs
    of background priority together get `background` rows.

    `streaming` maps each request that is in decode to its number of jobs. The quotas last one step.
    """

    def __init__(self, streaming: dict[str | int, int], spare: int, background: int) -> None:
        self._smallest = sorted(streaming.items(), key=lambda pair: pair[1])[:2]
        self._spare = spare
        self._background = background
        self._granted: Counter[str | int] = Counter()

    def grant(self, sequence: Sequence, rows: int) -> int:
        """Returns how many of `rows` the sequence may have, and charges them to its request.

        The request's quota never limits its first job, which is treated as a request of its own.
        """
        request = sequence.request
        if sequence.job_index and (
            others := [n for other, n in self._smallest if other != request]
        ):
            rows = max(0, min(rows, others[0] + self._spare - self._granted[request]))
        if sequence.job.priority <= BACKGROUND:
            rows = min(rows, self._background)
            self._background -= rows
        self._granted[request] += rows
        return rows
