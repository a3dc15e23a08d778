"""The dialects in which a call is one JSON object, as in Hermes, Llama 3 and Mistral."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from llmbus.text.dialects.dialect import EXAMPLE, Call, Dialect, Schemas
from llmbus.text.dialects.literals import read_json
from llmbus.text.markup import TAG, any_of

NAME_KEY = '{"name":'
# Mistral 3 writes its calls in this form.
_NAME_THEN_ARGUMENTS = re.compile(r"([\w.-]{1,128})(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")


@dataclass(frozen=True)
class ObjectDialect(Dialect):
    """Parses each call as a whole JSON object, so that its keys may come in any order."""

    @property
    def lead(self) -> str:
        return self.first[: self.first.index("{")]

    def sure_openers(self, names: Collection[str]) -> tuple[str, ...]:
        """Adds each function's name to an opener that is bare JSON, which an answer may be too."""
        if NAME_KEY not in self.openers:
            return self.openers
        named = [f'{NAME_KEY}{space}"{name}"' for name in names for space in ("", " ")]
        return *named, *(opener for opener in self.openers if opener != NAME_KEY)

    def bare_openers(self, names: Collection[str]) -> list[str]:
        """Small models often write only the object, above all after thinking that was cut short."""
        return [f'{NAME_KEY} "{name}", "arguments":' for name in names]

    def parse(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Accepts objects or arrays of objects, with any of the markers around and between them."""
        if text.startswith("{") and not re.search(r'"(parameters|arguments)"\s*:', text):
            return [], text
        calls: list[Call] = []
        prose: list[str] = []
        for part in self._parts(text):
            if isinstance(part, str):
                prose.append(part)
            else:
                calls += map(_call, part if isinstance(part, list) else [part])
        return calls, "".join(prose).strip()

    def _parts(self, text: str) -> Iterator[str | list[Any] | dict[str, Any]]:
        """Yields each JSON value in `text`, and the prose between them as strings."""
        openers = tuple(opener for opener in self.openers if not opener.startswith("{"))
        markers = any_of([*openers, "</tool_call>", *TAG.findall(f"{self.lead} {self.last}")])
        gaps, opener = re.compile(rf"(?:[\s;,]|{markers})*+"), re.compile(any_of(openers))
        position, expected = 0, True
        while gap := gaps.match(text, position):
            expected = expected or gap[0].rstrip().endswith(openers)
            position = gap.end()
            named = _NAME_THEN_ARGUMENTS.match(text, position)
            if expected or text.startswith('{"', position):
                if not (named or text.startswith(("{", "["), position)):
                    raise ValueError(f"a call must be JSON, as in {self.write([EXAMPLE]).strip()}")
                value, position = read_json(text, named.end() if named else position)
                yield {"name": named[1], "arguments": value} if named else value
            elif position < len(text):
                end = found.start() if (found := opener.search(text, position)) else len(text)
                yield text[position:end]
                position = end
            else:
                return
            expected = False


def _call(value: Any) -> Call:
    # OpenAI nests a call in this way.
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('a call must be an object with a "name"')
    if value.keys().isdisjoint({"arguments", "parameters"}) and value.keys() - {
        "name",
        "id",
        "type",
    }:
        raise ValueError('a call must have its arguments under "arguments"')
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments, _ = read_json(arguments.strip(), 0)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    return Call(value["name"], arguments)
