"""Parses JSON, and what is almost JSON: Python's literals, bare keys and special quote tokens.

The keywords notation uses it, and so does `arguments.py` for values that stood between tags.
"""

import json
import re
from typing import Any

from llmbus.protocol.requests import MAX_DEPTH

ARGUMENTS_TOO_DEEP = f"a call's arguments may be nested at most {MAX_DEPTH} levels deep"
_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'""", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"""([^\s:=,()\[\]{}<>"'][^:=,()\[\]{}<>\n]{0,127})[:=]""")
_AFTER_A_STRING = re.compile(r"\s*+[,:=)\]}]")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


class Literals:
    """A parser that reads from `position` on, and raises ValueError.

    A string may stand between ordinary quotes, or between two of the marker `quote`.
    """

    def __init__(self, text: str, position: int = 0, quote: str = "") -> None:
        self._text = text
        self._quote = quote if len(quote) > 1 else ""
        self.position = position

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(ARGUMENTS_TOO_DEEP)
        if (string := self._string()) is not None:
            return string
        if self._take("["):
            items = []
            while not self._take("]"):
                items.append(self.value(depth + 1))
                self._comma("]")
            return items
        if self._take("{"):
            pairs = self.pairs("}", depth + 1)
            self._take("}")
            return pairs
        word = self._match(_WORD, "a value")[0]
        if word.lower() in _CONSTANTS:
            return _CONSTANTS[word.lower()]
        try:
            return json.loads(word, parse_constant=int)  # With `int` as the hook, NaN is refused.
        except ValueError:
            raise ValueError(f"{word[:40]} is no value; a string needs quotes") from None

    def pairs(self, closer: str, depth: int = 0) -> dict[str, Any]:
        """Reads keys and values up to `closer`, which it leaves unread."""
        pairs = {}
        while not self._at(closer):
            if (key := self._string()) is None:
                key = self._match(_BARE_KEY, "the name of an argument")[1].strip()
            elif not (self._take(":") or self._take("=")):
                raise self._expected(f"a value for {key[:40]}")
            if key in pairs:  # The second may be text, in a string that ended too early.
                raise ValueError(f"give {key[:40]} only once")
            pairs[key] = self.value(depth)
            self._comma(closer)
        return pairs

    def _string(self) -> str | None:
        if self._quote and self._take(self._quote):
            return self._up_to_quote()
        if not (self._at('"') or self._at("'")):
            return None
        body = self._match(_STRING, "a whole string")[0][1:-1]
        halves = _ESCAPE.sub(_unescape, body).encode("utf-16", "surrogatepass")
        return halves.decode("utf-16")  # JSON spells an emoji as two escapes.

    def _up_to_quote(self) -> str:
        """Reads a string in which nothing is escaped. A quote that no syntax follows is text."""
        start = self.position
        while (end := self._text.find(self._quote, self.position)) >= 0:
            before = self._text[self.position : end].rstrip()
            self.position = end + len(self._quote)
            if _AFTER_A_STRING.match(self._text, self.position):
                return self._text[start:end]
            # This quote may open the next string, if the model left this one open.
            if before.endswith(tuple(",:=[{")) or (not before and end > start):
                break
        self.position = start
        raise self._expected(f"a string that ends with {self._quote}")

    def _comma(self, closer: str) -> None:
        if not (self._take(",") or self._at(closer)):
            raise self._expected(f"a comma or {closer}")

    def _at(self, marker: str) -> bool:
        self._match(_SPACE, "")
        return self._text.startswith(marker, self.position)

    def _take(self, marker: str) -> bool:
        if found := self._at(marker):
            self.position += len(marker)
        return found

    def _match(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if not (found := pattern.match(self._text, self.position)):
            raise self._expected(what)
        self.position = found.end()
        return found

    def _expected(self, what: str) -> ValueError:
        return ValueError(f"expected {what} at {self._text[self.position :][:20]!r}")


def read_json(text: str, position: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, position)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the call is not valid JSON ({error})") from None


def read_literal(text: str) -> Any:
    literals = Literals(text)
    value = literals.value()
    if text[literals.position :].strip():
        raise ValueError("more follows the value")
    return value


def _unescape(found: re.Match[str]) -> str:
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])
