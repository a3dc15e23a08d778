"""Shares a step's rows fairly between requests, for the scheduler."""

from collections import Counter
from collections.abc import Mapping, Sized

from llmbus.engine.sequences import Sequence
from llmbus.protocol.requests import BACKGROUND


class RowQuotas:
    """Keeps a request of many jobs from slowing down the steps that other requests wait for.

    One request may make many sequences, as with `n`, beams or many texts to score. If they all ran
    at once, each step would be long, and another caller's single stream would crawl. So a request's
    quota of rows is `spare`, plus the job count of the smallest other request in decode. All jobs
    of background priority together get `spare` rows beside other work, and `background` alone.

    `requests` has the jobs of each request. The quotas last one step.
    """

    def __init__(
        self, active: list[Sequence], requests: Mapping[object, Sized], spare: int, background: int
    ) -> None:
        self._limits_any = any(s.job_index or s.job.priority <= BACKGROUND for s in active)
        foreground = [s for s in active if s.job.priority > BACKGROUND] if self._limits_any else []
        streams = [
            s for s in foreground if s.input_length - s.computed == 1 and s.job.score_from is None
        ]
        streaming = {s.request: len(requests[s.request]) for s in streams}
        self._smallest = sorted(streaming.items(), key=lambda pair: pair[1])[:2]
        self._spare = spare
        self._background = spare if foreground else background
        if any(s.slice_began is None for s in foreground):  # a request awaits its first token
            self._background = 0
        self._granted: Counter[str | int] = Counter()

    def grant_streams(self, streams: list[Sequence]) -> list[Sequence]:
        """Returns those of the sequences in decode that get their row."""
        return [s for s in streams if self.grant(s, 1)] if self._limits_any else streams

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

    def with_whole_images(self, sequence: Sequence, rows: int) -> int:
        """Returns the rows that a sequence gets in place of `rows`, so that they cut no image.

        They stop before the image, or else take all of it, since it may never fit a step's room.
        Background work beside a stream first saves up its rows, and so keeps its quota on average.
        """
        if not (image := sequence.blocks.image_cut_by(sequence.computed + rows)):
            return rows
        if image.start > sequence.computed:
            return image.start - sequence.computed
        sequence.saved_rows += rows
        beside_a_stream = self._smallest and sequence.job.priority <= BACKGROUND
        if beside_a_stream and sequence.saved_rows < len(image):
            return 0
        sequence.saved_rows = 0
        return len(image)
