"""Matches and fills a dialect's markup, which has holes in it, such as `<function={name}>`."""

import re
from functools import lru_cache

HOLE = r"\{(?:name|id|key)\}"
_PIECES = re.compile(rf"{HOLE}|\w+|\S")
_FILLINGS = {
    "{name}": r"(?P<name>[\w.-]{1,128}+)",
    "{id}": r"[\w.:-]{1,128}+",
    "{key}": r'(?P<key>[^<>"\n]{1,128}?)',
}


@lru_cache(maxsize=256)
def loose_pattern(markup: str) -> re.Pattern[str]:
    """Returns a regular expression for `markup` that allows any white space between its pieces.

    Models take liberties with white space. A number matches any number, since it counts the calls.
    """
    fillings, parts = dict(_FILLINGS), []
    for piece in _PIECES.findall(markup):
        parts.append(r"\d+" if piece.isdecimal() else fillings.get(piece) or re.escape(piece))
        if piece in ("{name}", "{key}"):
            fillings[piece] = f"(?P={piece[1:-1]})"
    return re.compile("".join(rf"\s*+{part}" for part in parts))


def fill(markup: str, **values: str) -> str:
    return re.sub(HOLE, lambda hole: values.get(hole[0][1:-1], hole[0]), markup)


def escaped(text: str) -> str:
    """Returns a regular expression for `text` that both Python and a Lark grammar take."""
    return re.sub(
        r"[\s!-/:-@\[-`{-~]", lambda found: f"\\x{ord(found[0]):02x}", text, flags=re.ASCII
    )
