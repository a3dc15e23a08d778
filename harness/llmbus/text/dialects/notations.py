"""The three notations in which a dialect may write a call's arguments.

Each has `write`, and a `read` that returns the arguments and the position behind them.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from llmbus.protocol.schemas import type_of
from llmbus.text.dialects.arguments import Unquoted
from llmbus.text.dialects.literals import Literals
from llmbus.text.dialects.patterns import fill, loose_pattern

Arguments = dict[str, Any]

_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")


def read_json(text: str, position: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, position)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the call is not valid JSON ({error})") from None


@dataclass(frozen=True)
class Json:
    """Arguments are a JSON object: `{"city": "Oslo", "days": 2}`."""

    name: ClassVar[str] = "json"

    def read(self, text: str, position: int) -> tuple[Arguments, int]:
        space = _SPACE.match(text, position)
        value, end = read_json(text, space.end() if space else position)
        if not isinstance(value, dict):
            raise ValueError("a call's arguments must be an object")
        return value, end

    def write(self, arguments: Arguments) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Keywords:
    """Arguments are pairs: `city="Oslo", days=2`, or Gemma's `city:<|"|>Oslo<|"|>,days:2`."""

    name: ClassVar[str] = "keywords"
    assign: str = "="
    comma: str = ", "
    quote: str = '"'
    closer: str = ")"

    @property
    def is_python(self) -> bool:
        return len(self.quote) == 1

    def read(self, text: str, position: int) -> tuple[Arguments, int]:
        literals = Literals(text, position, self.quote)
        return literals.pairs(self.closer), literals.position

    def write(self, arguments: Arguments) -> str:
        return self.comma.join(k + self.assign + self.write_value(v) for k, v in arguments.items())

    def write_value(self, value: Any) -> str:
        if self.is_python:
            return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
        if isinstance(value, dict):
            return "{" + self.write(value) + "}"
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.write_value, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Tags:
    """Each argument has tags: `<parameter=city>Oslo</parameter>`.

    A string is bare, and the rest JSON.
    """

    name: ClassVar[str] = "tags"
    open: str
    close: str
    # These are the opening tags of other JSON types, if a tag says which type it holds.
    others: tuple[tuple[str, str], ...] = ()
    cdata: bool = False

    @property
    def opens(self) -> Mapping[str, str]:
        return {"string": self.open, **dict(self.others)}

    def read(self, text: str, position: int) -> tuple[Arguments, int]:
        arguments = {}
        while opened := self._next_open(text, position):
            found, markup = opened
            end = text.find(self.close.strip(), found.end())
            value = text[found.end() : end]
            if end < 0 or self.open.partition("{key}")[0].strip() in value:
                raise ValueError(f"the argument {found['key']} lacks its {self.close.strip()}")
            arguments[found["key"].strip()] = self._value(value, markup)
            position = end + len(self.close.strip())
        return arguments, position

    def write(self, arguments: Arguments) -> str:
        return "".join(
            fill(self.open_for(type_of(value)), key=key) + self.write_value(value) + self.close
            for key, value in arguments.items()
        )

    def write_value(self, value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def open_for(self, kind: str) -> str:
        return self.opens.get(kind, self.open)

    def _next_open(self, text: str, position: int) -> tuple[re.Match[str], str] | None:
        for markup in self.opens.values():
            if found := loose_pattern(markup).match(text, position):
                return found, markup
        return None

    def _value(self, text: str, markup: str) -> str:
        """Strips only the template's own line breaks.

        An indent or a last newline is the value's.
        """
        text = text.removeprefix(markup[len(markup.rstrip()) :])
        text = text.removesuffix(self.close[: -len(self.close.lstrip())])
        if self.cdata and text.startswith("<![CDATA[") and text.endswith("]]>"):
            return text[9:-3]
        return text if self.others and markup == self.open else Unquoted(text)


Notation = Json | Keywords | Tags
