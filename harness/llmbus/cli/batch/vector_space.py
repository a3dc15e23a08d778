"""Keeps the embeddings of one output comparable with each other."""

import json
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from llmbus.cli.batch.columns import values_of
from llmbus.cli.batch.row_results import RowResult
from llmbus.client.batch.rows import Row
from llmbus.client.shapes import as_floats
from llmbus.protocol import LlmbusError

_SAME = 0.999  # the cosine of one text's vectors from one model, in any float type


class MixedSpacesError(LlmbusError):
    def __init__(self, row: Row) -> None:
        problem = f"line {row.line} is now embedded by another model than the output's other rows"
        super().__init__(f"{problem}; serve that model again, or pass --overwrite to start anew")


class VectorSpace:
    def __init__(self) -> None:
        self._name: str | None = None
        self._unnamed: tuple[Row, Any] | None = None  # an embedding that came without a name

    def note(self, row: Row, values: Mapping[str, Any]) -> None:
        """It is for a row that the output has already."""
        self._name = self._name or values.get("vector_space")
        if values.get("embedding"):
            self._unnamed = self._unnamed or (row, values["embedding"])

    async def identify(self, ask: Callable[[Row], Awaitable[RowResult]]) -> None:
        """An output that does not name its space shows it by the vector of one row."""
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
        if result.reply.embeddings:
            self._name = self._name or result.reply.vector_space
            if result.reply.vector_space != self._name:
                raise MixedSpacesError(row)


def _first(embedding: Any) -> list[float]:
    """A table holds a list as its JSON, and a row with several texts has a list of vectors."""
    if isinstance(embedding, str):
        return _first(json.loads(embedding)) if embedding.startswith("[") else as_floats(embedding)
    return _first(embedding[0]) if isinstance(embedding[0], list | str) else list(embedding)


def _cosine(one: list[float], other: list[float]) -> float:
    if len(one) != len(other):
        return 0.0
    product = sum(a * b for a, b in zip(one, other, strict=True))
    return product / (math.hypot(*one) * math.hypot(*other) or 1)
