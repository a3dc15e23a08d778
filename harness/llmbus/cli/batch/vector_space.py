"""Keeps a batch from mixing the embeddings of two models, which could not be compared."""

import json
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from llmbus.cli.batch.columns import values_of
from llmbus.cli.batch.row_results import RowResult
from llmbus.client.batch.rows import Row
from llmbus.client.shapes import as_floats
from llmbus.protocol import LlmbusError

_SAME = 0.999  # One model's vectors for one text have at least this cosine, in any float type.


class MixedSpacesError(LlmbusError):
    def __init__(self, row: Row) -> None:
        problem = f"line {row.line} is now embedded by another model than the output's other rows"
        super().__init__(f"{problem}; serve that model again, or pass --overwrite to start anew")


class VectorSpace:
    """Tracks the `vector_space` of an output's embeddings, across every start of the batch."""

    def __init__(self) -> None:
        self._name: str | None = None
        # This is a stored row with its embedding, in case no row names the space.
        self._unnamed: tuple[Row, Any] | None = None

    def remember(self, row: Row, values: Mapping[str, Any]) -> None:
        """Learns the space from a row that the output has already."""
        self._name = self._name or values.get("vector_space")
        if values.get("embedding"):
            self._unnamed = self._unnamed or (row, values["embedding"])

    async def identify(self, ask: Callable[[Row], Awaitable[RowResult]]) -> None:
        """Finds the space of an old output that does not name it, by embedding one row again.

        Raises MixedSpacesError if the new vector differs from the stored one.
        """
        if self._name or not self._unnamed:
            return
        row, then = self._unnamed
        if (result := await ask(row)).problem:
            problem = f"line {row.line} fails now, so its model cannot be compared"
            raise LlmbusError(f"{problem}: {result.problem.message}")
        if _cosine(_first(then), _first(values_of(result)["embedding"])) < _SAME:
            raise MixedSpacesError(row)
        self._name = result.reply.vector_space

    def check(self, row: Row, result: RowResult) -> None:
        """Raises MixedSpacesError if a new result is in another space than the output."""
        if result.reply.embeddings:
            self._name = self._name or result.reply.vector_space
            if result.reply.vector_space != self._name:
                raise MixedSpacesError(row)


def _first(embedding: Any) -> list[float]:
    """Returns the first vector of a result, which may be base64, JSON text or a list of vectors."""
    if isinstance(embedding, str):
        return _first(json.loads(embedding)) if embedding.startswith("[") else as_floats(embedding)
    return _first(embedding[0]) if isinstance(embedding[0], list | str) else list(embedding)


def _cosine(one: list[float], other: list[float]) -> float:
    if len(one) != len(other):
        return 0.0
    product = sum(a * b for a, b in zip(one, other, strict=True))
    return product / (math.hypot(*one) * math.hypot(*other) or 1)
