"""Tools for reading a template's markup off what it renders."""

import os
import re
from collections.abc import Iterable

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_]*\]")
_PART_OF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def stand_in(name: object) -> str:
    """Text to render in place of content. It passes for an identifier, and no filter changes it."""
    return f"zq{name}qz"


USER, ANSWER, THOUGHT = map(stand_in, ("user", "answer", "thought"))


def shared_start(one: str, other: str) -> str:
    """Their common beginning, without half a tag at its end."""
    shared = os.path.commonprefix([one, other])  # noqa: RUF071
    return shared if shared in (one, other) else _PART_OF_A_TAG.sub("", shared)


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for any of `texts`, preferring the longest."""
    return "|".join(map(re.escape, sorted(set(texts), key=lambda t: (-len(t), t)))) or "(?!)"
