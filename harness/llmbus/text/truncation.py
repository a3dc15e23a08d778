"""The `Prompt` type, and the two ways in which `prompter.py` truncates one to fit the context."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmbus.media.pictures import PlacedImage
from llmbus.text.codec import Codec
from llmbus.text.markup import any_of
from llmbus.text.reasoning import ThinkingPlace


@dataclass(frozen=True)
class Prompt:
    """A prompt as text and as tokens. `truncated` counts the tokens that were dropped from it."""

    text: str  # The text is escaped, and the next `history` begins with it.
    ids: list[int]
    truncated: int = 0
    place: ThinkingPlace = ThinkingPlace.ANSWERING
    images: tuple[PlacedImage, ...] = ()

    @property
    def image_tokens(self) -> int:
        return sum(image.layout.tokens for image in self.images)


@dataclass(frozen=True)
class Rendering:
    """A conversation that can be rendered without some of its oldest turns."""

    turns: int  # This many old turns may be dropped.
    without: Callable[[int], str]  # This renders the conversation without that many turns.


def drop_oldest(turns: int, without: Callable[[int], Prompt], room: int) -> Prompt:
    """Drops the fewest old turns, at least one, that fit `room` tokens. If none do, drops all."""
    return without(bisect_left(range(turns), True, lo=1, key=lambda n: len(without(n).ids) <= room))


def drop_middle(whole: Prompt, codec: Codec, markers: Sequence[str], room: int) -> Prompt:
    """Drops tokens from the middle until `room` are left, or returns `whole` if it cannot.

    It spares control tokens, and text that matches the regular expressions in `markers`.
    """
    spared = [pattern for pattern in markers if pattern.replace("\\", "").strip()]
    text = codec.with_one_bos(whole.text)
    texts = re.split(f"({'|'.join([*spared, any_of(codec.controls)])})", text)
    pieces = [codec.encode(each, continues=bool(i)) if each else [] for i, each in enumerate(texts)]
    # Whatever framed the whole prompt frames the shorter one.
    bare = codec.encode(text)
    suffix = list(codec.tokenizer.suffix) if len(whole.ids) > len(bare) else []
    prefix = whole.ids[: max(0, len(whole.ids) - len(bare) - len(suffix))]

    content = sum(map(len, pieces[::2]))
    excess = len(prefix) + sum(map(len, pieces)) + len(suffix) - room
    if excess >= content:
        return whole
    start = (content - excess + 1) // 2
    end = start + max(excess, 0)
    seen = 0
    for index in range(0, len(pieces), 2):
        piece = pieces[index]
        head, tail = piece[: max(0, start - seen)], piece[max(0, end - seen) :]
        seen += len(piece)
        if len(head) + len(tail) < len(piece):
            pieces[index] = head + tail
            # The cut may have split a character.
            before, after = map(codec.tokenizer.decode, (head, tail))
            texts[index] = codec.escape(before.rstrip("\ufffd") + after.lstrip("\ufffd"))
    ids = [*prefix, *(token for piece in pieces for token in piece), *suffix]
    return Prompt("".join(texts), ids)
