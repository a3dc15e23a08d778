"""Lets the output parser tell a control token from plain tokens that spell the same text.

A thought may quote `</think>` letter by letter, and that must not end it. So the parser sees each
character of a real control token as a lone surrogate, which no decoded text can hold. Its markers
are disguised in the same way, and so match only real tokens. A disguise keeps a text's length, so
the parser's positions are still those of the transcript.
"""

import re
from collections.abc import Mapping
from typing import Any

from llmbus.text.markup import MARK, any_of

_SURROGATES = range(0xD800, 0xE000)
_DISGUISED = re.compile("[\ud800-\udfff]+")


class ControlTokens:
    """The tokens that count only as themselves in a model's output, and never as its text."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._spellings = {token: text for text, token in ids.items()}
        self._to_disguise = dict(zip(map(ord, sorted({*"".join(ids)})), _SURROGATES, strict=False))
        self._to_plain = {surrogate: code for code, surrogate in self._to_disguise.items()}
        self._spelled = re.compile(any_of(ids))
        self._escaped = re.compile(any_of(map(_with_mark, ids)))

    def disguise_piece(self, piece: str, token: int | None) -> str:
        """Returns the `piece` of text that `token` added, disguised if it is a control token."""
        spelling = None if token is None else self._spellings.get(token)
        return piece.replace(spelling, self._disguise(spelling)) if spelling else piece

    def disguise_marker(self, marker: str) -> str:
        return self._spelled.sub(lambda found: self._disguise(found[0]), marker)

    def forms_of(self, stop_word: str) -> set[str]:
        """Returns the ways to write a caller's stop word, which may be only a part of a token."""
        return {stop_word, self.disguise_marker(stop_word), self._disguise(stop_word)}

    def restore(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._to_plain)

    def drop(self, text: str) -> str:
        return text if text.isascii() else _DISGUISED.sub("", text)

    def escape_spelled(self, text: str) -> str:
        """Restores the real tokens and marks the spelled ones, which a dialect then passes over."""
        return self.restore(self._spelled.sub(lambda found: _with_mark(found[0]), text))

    def unescape(self, value: Any) -> Any:
        """Removes the marks of `escape_spelled` from every string in a JSON value."""
        if isinstance(value, str):
            return self._escaped.sub(lambda found: found[0].replace(MARK, ""), value)
        if isinstance(value, dict):
            return {self.unescape(key): self.unescape(item) for key, item in value.items()}
        return list(map(self.unescape, value)) if isinstance(value, list) else value

    def _disguise(self, text: str) -> str:
        return text.translate(self._to_disguise)


def _with_mark(token: str) -> str:
    return token[:1] + MARK + token[1:]


NO_CONTROLS = ControlTokens({})
