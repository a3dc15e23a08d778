"""The notations in which a dialect may write a call's arguments. Two have files of their own.

Each has `write`, and a `read` that returns the arguments and the position behind them. Its
`end_of_text` is the marker that ends a string in which nothing is escaped, if it has such strings.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from llmbus.text.dialects.elements import Elements
from llmbus.text.dialects.literals import Literals, read_json
from llmbus.text.dialects.tags import Frame, Tags

Arguments = dict[str, Any]

_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Json:
    """Arguments are a JSON object: `{"city": "Oslo", "days": 2}`."""

    name: ClassVar[str] = "json"
    end_of_text: ClassVar[str] = ""

    def read(self, text: str, position: int, frame: Frame) -> tuple[Arguments, int]:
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

    @property
    def end_of_text(self) -> str:
        return "" if self.is_python else self.quote

    def read(self, text: str, position: int, frame: Frame) -> tuple[Arguments, int]:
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


Notation = Json | Keywords | Tags | Elements
