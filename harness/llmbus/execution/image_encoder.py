"""Turns the pictures of running sequences into embeddings, a slice of work at a time.

The step loop gives it a share of each step, so streams go on while a tower runs. A picture is
decoded on another thread, and only when the prefix cache does not cover it. Its embeddings stay in
a cache, like vLLM's encoder cache, so a second question about it runs no tower.
"""

import time
from collections import OrderedDict, abc
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from PIL.Image import Image
from torch import Tensor

from llmbus.engine.jobs import Adapter, Job
from llmbus.engine.sequences import Sequence
from llmbus.host_resources import is_out_of_memory
from llmbus.media.pictures import ImageLayout, PlacedImage
from llmbus.protocol import RequestError
from llmbus.protocol.requests import BACKGROUND

CACHE_BYTES = 128 << 20  # Embeddings that a running sequence needs may go beyond this.
_DECODED_AHEAD = 2

Slices = abc.Generator[None, None, Tensor]


class Tower(Protocol):
    """A model's vision encoder, with the projection into its decoder."""

    def variant(self, adapter: Adapter | None) -> str:
        """Names the weights that an adapter's jobs get. Raises RequestError if there are none."""

    def pixels(self, image: Image, layout: ImageLayout) -> Any:
        """Scales and cuts a picture as `encode` takes it. This runs on another thread."""

    def encode(self, pixels: Any, layout: ImageLayout, adapter: Adapter | None) -> Slices:
        """Yields after each short slice of work, and returns [image tokens, width] in fp32."""


class ImageEncoder:
    """Encodes one picture at a time, that of the best-ranked sequence first."""

    def __init__(self, tower: Tower) -> None:
        self._tower = tower
        self._decoding = ThreadPoolExecutor(1, "pictures")
        self._names: WeakKeyDictionary[PlacedImage, str] = WeakKeyDictionary()
        self._pixels: dict[str, Future[Any]] = {}
        self._begun: dict[str, Slices] = {}  # A more urgent picture may interrupt another.
        self._embeddings: OrderedDict[str, Tensor] = OrderedDict()  # The latest is the last.
        self._bytes = 0
        self.encoded = 0  # This counts the runs of the tower.

    def admit(self, job: Job) -> None:
        """Names the embeddings of a job's images, or raises RequestError if it can have none."""
        for image in job.images:
            self._names[image] = image.picture.name + self._tower.variant(job.adapter)

    def embeddings(self, image: PlacedImage) -> Tensor:
        self._embeddings.move_to_end(self._names[image])
        return self._embeddings[self._names[image]]

    def ready_until(self, sequence: Sequence) -> int:
        """Returns the position at which a sequence's prefill must wait for the tower."""
        waiting = (each for each in _ahead(sequence) if self._names[each] not in self._embeddings)
        first = next(waiting, None)
        return max(sequence.computed, first.positions[0]) if first else sequence.input_length

    @property
    def decoding(self) -> list[Future[Any]]:
        """Returns what an idle step loop can wait for."""
        return [] if self._begun else list(self._pixels.values())

    def advance(
        self, running: abc.Sequence[Sequence], seconds: float
    ) -> list[tuple[Sequence, RequestError]]:
        """Works for about `seconds`, and returns the sequences whose pictures have failed."""
        needed = {self._names[each] for sequence in running for each in _ahead(sequence)}
        if not (needed or self._begun or self._pixels):
            return []
        missing: dict[str, tuple[Sequence, PlacedImage]] = {}
        for sequence in running:
            for image in _ahead(sequence):
                if self._names[image] not in self._embeddings:
                    missing.setdefault(self._names[image], (sequence, image))
        self._begun = {name: slices for name, slices in self._begun.items() if name in missing}
        self._decode_ahead({name: image for name, (_, image) in missing.items()})
        if not missing:
            return []
        name, (sequence, image) = next(iter(missing.items()))
        if sequence.job.priority <= BACKGROUND < running[0].job.priority:
            seconds = 0
        try:
            self._work_on(image, sequence.job.adapter, seconds)
        except Exception as error:
            self._pixels.pop(name, None)
            self._begun.pop(name, None)
            return [(sequence, _as_request_error(error))]
        self._evict(spared=needed)
        return []

    def _decode_ahead(self, missing: dict[str, PlacedImage]) -> None:
        def pixels(image: PlacedImage) -> Any:
            return self._tower.pixels(image.picture.decode(), image.layout)

        soon = list(islice((name for name in missing if name not in self._begun), _DECODED_AHEAD))
        for name in self._pixels.keys() - soon:
            self._pixels.pop(name).cancel()
        for name in soon:
            if name not in self._pixels:
                self._pixels[name] = self._decoding.submit(pixels, missing[name])

    def _work_on(self, image: PlacedImage, adapter: Adapter | None, seconds: float) -> None:
        name, deadline = self._names[image], time.monotonic() + seconds
        if name not in self._begun:
            if not self._pixels[name].done():
                return
            pixels = self._pixels.pop(name).result()
            self._begun[name] = self._tower.encode(pixels, image.layout, adapter)
        try:
            next(self._begun[name])
            while time.monotonic() < deadline:
                next(self._begun[name])
        except StopIteration as finished:
            del self._begun[name]
            self._embeddings[name] = finished.value
            self._bytes += finished.value.nbytes
            self.encoded += 1

    def _evict(self, spared: abc.Container[str]) -> None:
        for name in list(self._embeddings) if self._bytes > CACHE_BYTES else ():
            if self._bytes > CACHE_BYTES and name not in spared:
                self._bytes -= self._embeddings.pop(name).nbytes


def _ahead(sequence: Sequence) -> abc.Iterator[PlacedImage]:
    """Yields the images of which the sequence has yet to compute some rows."""
    return (image for image in sequence.job.images if image.positions[-1] >= sequence.computed)


def _as_request_error(error: Exception) -> RequestError:
    """Returns the error of a picture's own request. Raises any that means a broken model."""
    if isinstance(error, RequestError):
        return error
    if not is_out_of_memory(error):
        raise error
    cure = "send a smaller one, or give the worker a lower --max-image-tokens"
    return RequestError("internal", f"memory ran out with this image; {cure}")
