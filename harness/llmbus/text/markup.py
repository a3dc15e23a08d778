"""Helpers for the modules that learn a chat template's markup from what it renders."""

import os
import re
from collections.abc import Iterable

MARK = "\u2060"  # This is the WORD JOINER, which `codec.py` escapes control tokens with.
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_]*\]")
# These mark a tool's result where the template does not.
RESULT_TAGS = "<tool_response>\n{}\n</tool_response>"
_PART_OF_A_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


def placeholder(name: object) -> str:
    """Returns text to render in place of content. It is a valid identifier that filters keep."""
    return f"zq{name}qz"


USER, ANSWER, THOUGHT = map(placeholder, ("user", "answer", "thought"))


def shared_start(one: str, other: str) -> str:
    """Returns the common prefix of two texts, without half a tag at its end."""
    shared = os.path.commonprefix([one, other])  # noqa: RUF071
    return shared if shared in (one, other) else _PART_OF_A_TAG.sub("", shared)


def any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression that matches any of `texts`, and prefers the longest."""
    return "|".join(map(re.escape, sorted(set(texts), key=lambda t: (-len(t), t)))) or "(?!)"
