"""Makes a prompt fit the context."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llmbus.text.codec import Codec
from llmbus.text.markup import any_of
from llmbus.text.reasoning import Place


@dataclass(frozen=True)
class Prompt:
    text: str  # escaped; the beginning of the next `history`
    ids: list[int]
    truncated: int = 0
    place: Place = Place.ANSWERING


@dataclass(frozen=True)
class Rendering:
    turns: int  # old ones, which may be dropped
    without: Callable[[int], str]  # the conversation without that many of them


def drop_oldest(turns: int, without: Callable[[int], Prompt], room: int) -> Prompt:
    """Drops the fewest of `turns` that bring the prompt within `room`, or all of them."""
    return without(bisect_left(range(turns), True, lo=1, key=lambda n: len(without(n).ids) <= room))


def drop_middle(whole: Prompt, codec: Codec, markers: Sequence[str], room: int) -> Prompt:
    """Drops tokens from the middle, sparing control tokens and the `markers` patterns."""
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
