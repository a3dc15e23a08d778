"""Collects the rules and lexemes of a Lark grammar over markup and text, for `tool_calls.py`."""

import json
import re
from collections.abc import Collection, Iterable, Mapping

from llmbus.protocol.schemas import Schema
from llmbus.text.dialects.patterns import escaped
from llmbus.text.markup import TAG, any_of

ITSELF = "\0"  # JSON escapes this character, so no schema can bring it into a rule.
ANY = "(?s:.*)"
_HOLES = {"{id}": "/[a-zA-Z0-9]{9}/", "{key}": r"""/[^\s<>"'=:,()\[\]{}]{1,64}/"""}
_COUNTER = r"(?<![\w.])\d+(?![\w.])"


class Lark:
    """Builds a grammar. Its methods add rules to `lines`, and return a Lark expression for them."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """Markup that is one of `tokens` must be generated as that token."""
        self.lines: list[str] = []
        self.asked = 0  # This counts equal rules too, which share a line.
        self.tokens = tokens
        self._at_tokens = re.compile(f"({any_of(tokens)})").split
        self._names: dict[str, str] = {}

    def rule(self, options: Iterable[str]) -> str:
        return self._define("r", " | ".join(options))

    def lexeme(self, body: str) -> str:
        return self._define("T", body)

    def _define(self, kind: str, body: str) -> str:
        """Returns the name of a rule or lexeme, in whose `body` `ITSELF` stands for that name."""
        self.asked += 1
        if (name := self._names.get(kind + body)) is None:
            name = self._names[kind + body] = f"{kind}{len(self.lines)}"
            self.lines.append(f"{name}: {body.replace(ITSELF, name)}")
        return name

    def markup(self, markup: str, **values: str) -> str:
        """Returns the expression for a dialect's markup, with its holes filled from `values`."""
        # Text is joined into one lexeme where it can be, since the lexer never backs up.
        parts, text = [], ""
        for index, piece in enumerate(self._at_tokens(markup)):
            for bit in [piece] if index % 2 else re.split(rf"(\{{\w+\}}|{_COUNTER})", piece):
                if bit in ("{name}", "{key}") and bit[1:-1] in values:
                    text += values[bit[1:-1]]
                elif index % 2 or bit in _HOLES or bit.isdecimal():
                    special = f"<[{self.tokens[bit]}]>" if index % 2 else _HOLES.get(bit)
                    parts += [quoted(text)] * bool(text) + [special or "/[0-9]{1,2}/"]
                    text = ""
                else:
                    text += bit
        return " ".join([*parts, quoted(text)] if text or not parts else parts)

    def has_token(self, markup: str) -> bool:
        return len(self._at_tokens(markup)) > 1

    def spelled(self, marker: str) -> str:
        """Returns the expression for `marker` in plain tokens, or "" if that is mere text."""
        is_token = any(map(TAG.fullmatch, self._at_tokens(marker)[1::2]))
        return "" if is_token else escaped(marker)

    def literal(self, text: str) -> str:
        pieces = filter(None, self._at_tokens(text))
        return " ".join(f"<[{self.tokens[p]}]>" if p in self.tokens else quoted(p) for p in pieces)

    def text(self, schema: Schema, close: str, *refused: str, opening: str = "") -> str:
        """Returns the expression for `opening`, any text without `close`, and `close`.

        The text matches none of the regular expressions `refused`.
        """
        plain, behind = self.cut(close)
        length = f"(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"
        text = without(length, [*holding(self.spelled(close)), *refused])
        return f"{self.lexeme(f'{quoted(opening)} {text} {quoted(plain)}')} {behind}"

    def cut(self, close: str) -> tuple[str, str]:
        """Returns the part of `close` that joins a text's lexeme, and the expression for the rest.

        The rest begins with its first special token.
        """
        plain = self._at_tokens(close)[0]
        return plain, self.markup(close[len(plain) :])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def holding(*patterns: str) -> list[str]:
    """Returns regular expressions for the texts that hold one of `patterns`, which may be empty."""
    return [f"{ANY}(?:{pattern}){ANY}" for pattern in patterns if pattern]


def without(pattern: str, refused: Collection[str]) -> str:
    return f"(/{pattern}/{and_not(refused)})"


def and_not(refused: Collection[str]) -> str:
    return f" & ~/{'|'.join(dict.fromkeys(refused))}/" if refused else ""
