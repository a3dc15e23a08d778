"""The tokens of a text, or a pair of texts, for a model that reads them and writes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmbus.protocol.requests import Truncate


@dataclass(frozen=True)
class Frame:
    """What a tokenizer puts around texts: a token id, or None for the next text; and its type."""

    parts: Sequence[tuple[int | None, int]]

    @property
    def added(self) -> int:
        return sum(token is not None for token, _ in self.parts)

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """The ids, and the type of each."""
        ids: list[int] = []
        types: list[int] = []
        left = iter(texts)
        for token, kind in self.parts:
            more = next(left) if token is None else [token]
            ids += more
            types += [kind] * len(more)
        return ids, types


class Frames(NamedTuple):
    single: Frame
    pair: Frame


def cut(texts: Sequence[list[int]], room: int, how: Truncate) -> list[list[int]]:
    """Of a pair the longer gives way first, as in transformers. By default a text loses its end."""
    lengths = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        is_first = len(texts[0]) <= len(texts[1])
        lengths = [shorter, room - shorter] if is_first else [room - shorter, shorter]
    return [_shortened(ids, length, how) for ids, length in zip(texts, lengths, strict=True)]


def _shortened(ids: list[int], length: int, how: Truncate) -> list[int]:
    if len(ids) <= length:
        return ids
    tail = length if how == "oldest" else length // 2 if how == "middle" else 0
    return ids[: length - tail] + ids[len(ids) - tail :]
