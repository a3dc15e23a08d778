"""The notation in which arguments are nested XML elements, each tag with a prefix before it."""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from llmbus.protocol.requests import MAX_DEPTH
from llmbus.text.dialects.arguments import ITEM, Childless, Items
from llmbus.text.dialects.literals import ARGUMENTS_TOO_DEEP
from llmbus.text.dialects.tags import Frame


@dataclass(frozen=True)
class Elements:
    """With the prefix `§`, that is `§<stops>§<item>Oslo§</item>§</stops>`.

    The prefix is a token of its own, so a value may hold any tag that lacks it.
    """

    name: ClassVar[str] = "elements"
    prefix: str

    @property
    def open(self) -> str:
        return self.prefix + "<{key}>"

    @property
    def close(self) -> str:
        return self.prefix + "</{key}>"

    @property
    def end_of_text(self) -> str:
        return self.prefix + "</"

    def read(self, text: str, position: int, frame: Frame) -> tuple[dict[str, Any], int]:
        children, position = self._children(text, position, 0)
        return _as_object(children), position

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(self._element(k, v) for k, v in arguments.items() if v is not None)

    def write_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return self.write(value)
        if isinstance(value, list):
            return "".join(self._element(ITEM, item) for item in value)
        return value if isinstance(value, str) else json.dumps(value)

    def _element(self, key: str, value: Any) -> str:
        return f"{self.prefix}<{key}>{self.write_value(value)}{self.prefix}</{key}>"

    def _children(self, text: str, position: int, depth: int) -> tuple[list[tuple[str, Any]], int]:
        """Returns the elements from `position` on, and the position behind them."""
        if depth > MAX_DEPTH:
            raise ValueError(ARGUMENTS_TOO_DEEP)
        prefix, children = re.escape(self.prefix), []
        opening = re.compile(rf"\s*+{prefix}<([^<>/\n][^<>\n]{{0,127}})>")
        closing = re.compile(rf"\s*+{prefix}</([^<>\n]{{1,128}})>")
        while opened := opening.match(text, position):
            key = opened[1]
            inner, position = self._children(text, opened.end(), depth + 1)
            if not inner:
                position = max(position, text.find(self.prefix, position))
            closed = closing.match(text, position)
            if not closed or closed[1] != key:
                raise ValueError(f"the argument {key} lacks its {self.prefix}</{key}>")
            value = _nested(inner) if inner else Childless(text[opened.end() : position])
            children.append((key, value))
            position = closed.end()
        return children, position


def _nested(children: list[tuple[str, Any]]) -> Items | dict[str, Any]:
    if all(key == ITEM for key, _ in children):
        return Items(value for _, value in children)
    return _as_object(children)


def _as_object(children: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs := dict(children)) < len(children):
        raise ValueError("give each argument only once")
    return pairs
