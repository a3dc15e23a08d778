"""Writes a Lark grammar for tool calls whose arguments fit their schemas, for `compiling.py`."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from llmbus.grammars.json_schemas import JSON_STYLE
from llmbus.grammars.lark import Lark, holding, quoted
from llmbus.grammars.tagged_strings import Keys, TaggedStrings
from llmbus.protocol import RequestError
from llmbus.protocol.schemas import (
    ANNOTATIONS,
    Schema,
    branches,
    is_free_text,
    type_of,
    types_of,
    values_of,
)
from llmbus.text.dialects.arguments import ITEM
from llmbus.text.dialects.dialect import MAX_CALLS, Dialect, Schemas
from llmbus.text.dialects.elements import Elements
from llmbus.text.dialects.notations import Json, Keywords
from llmbus.text.dialects.patterns import escaped
from llmbus.text.dialects.tags import Tags

_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items"}
# Beyond these limits a value is plain JSON, which every notation's parser accepts too.
_MAX_NESTING, _MAX_RULES = 4, 2000


def calls_grammar(
    dialect: Dialect, schemas: Schemas, tokens: Mapping[str, int], *, several: bool
) -> str:
    """Returns the grammar of all that follows the dialect's `lead`.

    Markup that is one of `tokens` must be generated as that token, and not spelled out.
    """
    lark = Lark(tokens)
    rules = _Arguments(lark, dialect)
    arguments = {name: rules.of(name, schema) for name, schema in schemas.items() if schema}
    if free := [name for name in schemas if name not in arguments]:
        arguments |= dict.fromkeys(free, rules.of(free[0], {}))

    def any_call(head: str) -> str:
        return lark.rule(f"{lark.markup(head, name=n)} {rule}" for n, rule in arguments.items())

    start = any_call(dialect.first.removeprefix(dialect.lead))
    if several and dialect.then:
        start += f" {any_call(dialect.then)}{{0,{MAX_CALLS - 1}}}"
    return "\n".join([f"start: {start} {lark.markup(dialect.last)}", *lark.lines])


class _Arguments:
    """Writes the rules for the arguments of calls. Its methods return a Lark expression."""

    def __init__(self, lark: Lark, dialect: Dialect) -> None:
        self._lark = lark
        self._notation = dialect.notation
        self._strings = TaggedStrings(lark, dialect)
        self._root: Schema = {}
        # These are the rules for any value, by depth of nesting.
        self._any_value: dict[int, str] = {}

    def of(self, function: str, schema: Schema) -> str:
        """Returns the rule for the arguments of one function."""
        self._root = schema = {"type": "object", **schema}
        if isinstance(self._notation, Json):
            return self._json(schema)
        shapes = branches(schema, schema)
        for shape in shapes:
            if unknown := shape.keys() - _OBJECT_KEYWORDS - ANNOTATIONS:
                problem = f"{min(unknown)}, at the top of {function}'s parameters"
                raise RequestError("unsupported", f"this model's calls cannot be held to {problem}")
        return self._lark.rule(self._pairs(shape, 0) for shape in shapes)

    def _pairs(self, schema: Schema, depth: int) -> str:
        """Returns the rule for an object's pairs in order, of which optional ones may be absent."""
        notation = self._notation
        comma = quoted(notation.comma) + " " if isinstance(notation, Keywords) else ""
        required = schema.get("required") or []
        fields = dict.fromkeys(required, True) | (schema.get("properties") or {})
        if not fields and (others := schema.get("additionalProperties", True)) is not False:
            pair = self._pair(None, others, depth)
            return self._lark.rule([f"({pair} ({comma}{pair})*)?"])
        keys = list(dict.fromkeys([*(schema.get("properties") or {}), *required]))
        if isinstance(notation, Keywords) and not notation.is_python:
            keys.sort(key=str.lower)  # Gemma's template shows it the keys in this order.
        # The rules are built from the last key backwards. Both match the pairs from a key on:
        # `fresh` if no pair came before, and `going_on`, with a comma, if one did.
        fresh = going_on = '""'
        for place, key in reversed(list(enumerate(keys))):
            rest = partial(_keys_beside, place, keys, required)
            pair, skips = self._pair(key, fields[key], depth, rest), key not in required
            fresh = self._lark.rule([f"{pair} {going_on}", *[fresh] * skips])
            going_on = self._lark.rule([f"{comma}{pair} {going_on}", *[going_on] * skips])
        return fresh

    def _pair(self, key: str | None, schema: Any, depth: int, rest: Keys = list) -> str:
        notation, named = self._notation, {} if key is None else {"key": key}
        if isinstance(notation, Tags):
            return self._lark.rule(
                f"{self._lark.markup(notation.open_for(kind), **named)} {value}"
                for option in branches(schema, self._root)
                for kind, value in self._tagged(option, notation, rest)
            )
        if isinstance(notation, Elements):
            opening, name = (
                self._lark.markup(notation.open, **named),
                self._lark.markup("{key}>", **named),
            )
            return self._lark.rule([f"{opening} {self._content(schema, notation, depth)} {name}"])
        assert isinstance(notation, Keywords)
        head = self._lark.markup("{key}" + notation.assign, **named)
        return self._lark.rule([f"{head} {self._keyword(schema, notation, depth)}"])

    def _tagged(self, schema: Schema, tags: Tags, rest: Keys) -> list[tuple[str, str]]:
        """Returns each way to write the value and its closing tag, with the value's JSON type."""
        close = self._lark.markup(tags.close)
        if values := _listed(schema):
            return [(type_of(v), f"{quoted(tags.write_value(v))} {close}") for v in values]
        if is_free_text(schema):
            others = () if types_of(schema) else {tag: kind for kind, tag in tags.others}.values()
            text = "string", self._strings.rule(schema, tags, rest)
            return [text, *((kind, f"{self._json(schema)} {close}") for kind in others)]
        # A string with JSON's checks, such as a pattern, is written in JSON's quotes. So it does
        # not get the tag for plain strings.
        kind = next((kind for kind in types_of(schema) if kind != "string"), "object")
        return [(kind, f"{self._json(schema)} {close}")]

    def _content(self, schema: Any, elements: Elements, depth: int) -> str:
        """Returns the rule for what an element holds, and its closing tag up to the key."""
        options, close = [], self._lark.markup(elements.end_of_text)
        for each in branches(schema, self._root):
            kinds, checks = types_of(each), each.keys() - ANNOTATIONS
            nests = depth < _MAX_NESTING and self._lark.asked < _MAX_RULES
            if values := _listed(each):
                spelled = (v if isinstance(v, str) else json.dumps(v) for v in values)
                options += [f"{quoted(text)} {close}" for text in spelled]
            elif is_free_text(each):
                barred = holding(escaped(elements.prefix))
                options.append(self._lark.text(each, elements.end_of_text, *barred))
                if nests and not checks:
                    options.append(f"({self._pair(None, True, depth + 1)})+ {close}")
            elif nests and kinds == ["object"] and checks <= _OBJECT_KEYWORDS:
                options.append(f"{self._pairs(each, depth + 1)} {close}")
            elif nests and kinds == ["array"] and checks <= _ARRAY_KEYWORDS:
                options.append(f"({self._pair(ITEM, each.get('items', True), depth + 1)})* {close}")
            else:
                options.append(f"{self._json(each)} {close}")
        return self._lark.rule(options)

    def _keyword(self, schema: Any, keywords: Keywords, depth: int) -> str:
        """Returns the rule for one value in the keywords notation."""
        options = []
        for each in branches(schema, self._root):
            kinds, checks = types_of(each), each.keys() - ANNOTATIONS
            nests = depth < _MAX_NESTING and self._lark.asked < _MAX_RULES
            if values := _listed(each):
                options += [self._lark.literal(keywords.write_value(value)) for value in values]
            elif nests and not checks:
                if depth not in self._any_value:
                    self._any_value[depth] = self._keyword(_ANY_TYPE, keywords, depth)
                options.append(self._any_value[depth])
            elif keywords.is_python:
                options.append(self._json(each))
            elif is_free_text(each):
                options.append(
                    f"{self._lark.markup(keywords.quote)} {self._lark.text(each, keywords.quote)}"
                )
                options += [] if kinds else [self._json(each)]
            elif nests and kinds == ["object"] and checks <= _OBJECT_KEYWORDS:
                options.append(f'"{{" {self._pairs(each, depth + 1)} "}}"')
            elif nests and kinds == ["array"] and checks <= _ARRAY_KEYWORDS:
                item = self._keyword(each.get("items", True), keywords, depth + 1)
                options.append(f'"[" ({item} ({quoted(keywords.comma)} {item})*)? "]"')
            else:
                options.append(self._json(each))
        return self._lark.rule(options)

    def _json(self, schema: Schema) -> str:
        whole = {**schema, "x-guidance": JSON_STYLE}
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            # References start at the root, which therefore comes along.
            moved = json.dumps({**whole, "$defs": {"root": self._root}})
            whole = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._lark.rule([f"%json {json.dumps(whole, ensure_ascii=False)}"])


def _keys_beside(place: int, keys: list[str], required: list[str]) -> list[str]:
    """Returns the keys that are neither the one at `place` nor sure to have come before it."""
    given = set(required)
    return [key for key in keys[:place] if key not in given] + keys[place + 1 :]


def _listed(schema: Schema) -> list[Any]:
    """Returns the values that a schema allows if it lists them, or else none."""
    return values_of(schema) or ([True, False] if types_of(schema) == ["boolean"] else [])
