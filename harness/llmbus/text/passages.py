"""Frames and truncates the input of a pooling model, which is one text or a pair of texts.

`worker/retrieval.py` uses it, with the frames that the model's tokenizer gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llmbus.protocol.requests import Truncate


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around texts, as in `[CLS] a [SEP] b [SEP]`.

    Each part is a token id, or None for the next text, together with its token type.
    """

    parts: Sequence[tuple[int | None, int]]

    @property
    def added(self) -> int:
        return sum(token is not None for token, _ in self.parts)

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """Returns the ids of the framed texts, and the token type of each id."""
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
    """Truncates one text or a pair to `room` tokens.

    Of a pair, the longer text is cut first, as in transformers. A text loses its end, unless `how`
    is "oldest" or "middle".
    """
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
