"""Turns tokens into text as they arrive, and finds markers in that text.

Both classes hold back only what might yet change. `transcript.py` uses the detokenizer, and
`output_parser.py` the scanner.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from llmbus.text.codec import Tokenizer
from llmbus.text.markup import any_of

_REPLACEMENT = "\ufffd"
_SPELLED = _REPLACEMENT.encode()
_REPLACEMENT_TOKENS = 3  # U+FFFD has three bytes, and so at most three tokens.
_USUAL_WINDOW = 8
_LONGEST_WINDOW = 64


class IncrementalDetokenizer:
    """Decodes each token behind a window of earlier ones, since its text depends on them."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[int, bytes] = {}
        self._window = list(context[-_USUAL_WINDOW:])
        self._given = 0  # This many characters of the window's text have been returned.
        self._restart(finished=True)

    def push(self, token: int) -> str:
        """Returns the text that `token` adds. An unfinished character waits for its last byte."""
        self._window.append(token)
        text = whole = self._tokenizer.decode(self._window)
        # An unfinished character also decodes to U+FFFD, so only the bytes tell the two apart.
        if text.endswith(_REPLACEMENT) and not self._bytes(_REPLACEMENT_TOKENS).endswith(_SPELLED):
            whole = text.rstrip(_REPLACEMENT)
        new = whole[self._given :]
        self._given = max(self._given, len(whole))
        if len(self._window) > (_USUAL_WINDOW if whole == text else _LONGEST_WINDOW):
            self._restart(finished=whole == text)
        return new

    def _restart(self, *, finished: bool) -> None:
        """Shrinks the window to its last few tokens."""
        # Begin at a character's first byte: a broken run of bytes spoils the ones that follow it.
        for keep in range(1, _USUAL_WINDOW):
            text = self._tokenizer.decode(self._window[-keep:])
            if text.startswith(_REPLACEMENT):
                if self._bytes(keep).startswith(_SPELLED):
                    break
            elif text:
                break
        self._window = self._window[-keep:]
        self._given = len(text if finished else text.rstrip(_REPLACEMENT))

    def _bytes(self, count: int) -> bytes:
        """Returns the bytes that the last `count` tokens spell."""
        known = self._spellings
        for token in (tokens := self._window[-count:]):
            if token not in known:
                piece = self._tokenizer.decode([token])
                is_partial = _REPLACEMENT in piece
                known[token] = self._tokenizer.token_bytes(token) if is_partial else piece.encode()
        return b"".join(map(known.__getitem__, tokens))


class MarkerScanner:
    """Finds the first of some markers in text that arrives in pieces."""

    def __init__(self, markers: Collection[str]) -> None:
        self._pattern, self._beginnings = _compile(frozenset(markers))
        self._longest = max(map(len, markers), default=0)
        self._initials = {marker[:1] for marker in markers}
        self._held = ""

    def passes(self, text: str) -> bool:
        """Returns whether this is some text that `push` would give back whole, at a glance."""
        return bool(text) and not self._held and self._initials.isdisjoint(text)

    def push(self, text: str) -> tuple[str, str | None, str]:
        """Returns the text that surely precedes any marker, a marker or None, and the rest."""
        text = self._held + text
        if found := self._pattern.search(text):
            # The one that ends first wins, as it would if the text came a character at a time.
            while earlier := self._pattern.search(text, 0, found.end() - 1):
                found = earlier
            self._held = ""
            return text[: found.start()], found[0], text[found.end() :]
        near_end = range(max(0, len(text) - self._longest), len(text))
        safe = next((i for i in near_end if text[i:] in self._beginnings), len(text))
        self._held = text[safe:]
        return text[:safe], None, ""

    def flush(self) -> str:
        """Returns the text that was held back because a marker might have begun in it."""
        held, self._held = self._held, ""
        return held


@lru_cache(maxsize=32)
def _compile(markers: frozenset[str]) -> tuple[re.Pattern[str], frozenset[str]]:
    beginnings = frozenset(marker[:end] for marker in markers for end in range(1, len(marker)))
    return re.compile(any_of(markers)), beginnings
