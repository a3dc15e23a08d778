"""Writes a Lark grammar for tool calls whose arguments fit their schemas, for `compiling.py`."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llmbus.grammars.json_schemas import JSON_STYLE
from llmbus.protocol import RequestError
from llmbus.protocol.schemas import ANNOTATIONS, Schema, branches, is_free_text, type_of, types_of
from llmbus.text.dialects.dialect import MAX_CALLS, Dialect, Schemas
from llmbus.text.dialects.notations import Json, Keywords, Tags
from llmbus.text.markup import any_of

_HOLES = {"{id}": "/[a-zA-Z0-9]{9}/", "{key}": r"""/[^\s<>"'=:,()\[\]{}]{1,64}/"""}
_ANY_TYPE = {"type": ["string", "number", "boolean", "null", "array", "object"]}
_COUNTER = r"(?<![\w.])\d+(?![\w.])"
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
    lark = _Lark(dialect, tokens)
    arguments = {name: lark.arguments(name, schema) for name, schema in schemas.items() if schema}
    if free := [name for name in schemas if name not in arguments]:
        arguments |= dict.fromkeys(free, lark.arguments(free[0], {}))

    def any_call(head: str) -> str:
        return lark.rule(f"{lark.markup(head, name=n)} {rule}" for n, rule in arguments.items())

    start = any_call(dialect.first.removeprefix(dialect.lead))
    if several and dialect.then:
        start += f" {any_call(dialect.then)}{{0,{MAX_CALLS - 1}}}"
    return "\n".join([f"start: {start} {lark.markup(dialect.last)}", *lark.lines])


class _Lark:
    """Builds a grammar. Its methods add rules to `lines`, and return a Lark expression for them."""

    def __init__(self, dialect: Dialect, tokens: Mapping[str, int]) -> None:
        self.lines: list[str] = []
        self._notation = dialect.notation
        self._tokens = tokens
        self._at_tokens = re.compile(f"({any_of(tokens)})").split
        self._root: Schema = {}
        # These are the rules for any value, by depth of nesting.
        self._any_value: dict[int, str] = {}

    def rule(self, options: Iterable[str]) -> str:
        body = " | ".join(options)
        self.lines.append(f"r{len(self.lines)}: {body}")
        return f"r{len(self.lines) - 1}"

    def markup(self, markup: str, **values: str) -> str:
        """Returns the expression for a dialect's markup, with its holes filled from `values`."""
        # Text is joined into one lexeme where it can be, since the lexer never backs up.
        parts, text = [], ""
        for index, piece in enumerate(self._at_tokens(markup)):
            for bit in [piece] if index % 2 else re.split(rf"(\{{\w+\}}|{_COUNTER})", piece):
                if bit in ("{name}", "{key}") and bit[1:-1] in values:
                    text += values[bit[1:-1]]
                elif index % 2 or bit in _HOLES or bit.isdecimal():
                    special = f"<[{self._tokens[bit]}]>" if index % 2 else _HOLES.get(bit)
                    parts += [_quoted(text)] * bool(text) + [special or "/[0-9]{1,2}/"]
                    text = ""
                else:
                    text += bit
        return " ".join([*parts, _quoted(text)] if text or not parts else parts)

    def arguments(self, function: str, schema: Schema) -> str:
        """Returns the rule for the arguments of one function."""
        self._root = schema = {"type": "object", **schema}
        if isinstance(self._notation, Json):
            return self._json(schema)
        shapes = branches(schema, schema)
        for shape in shapes:
            if unknown := shape.keys() - _OBJECT_KEYWORDS - ANNOTATIONS:
                problem = f"{min(unknown)}, at the top of {function}'s parameters"
                raise RequestError("unsupported", f"this model's calls cannot be held to {problem}")
        return self.rule(self._pairs(shape, 0) for shape in shapes)

    def _pairs(self, schema: Schema, depth: int) -> str:
        """Returns the rule for an object's pairs in order, of which optional ones may be absent."""
        notation = self._notation
        comma = _quoted(notation.comma) + " " if isinstance(notation, Keywords) else ""
        required = schema.get("required") or []
        fields = dict.fromkeys(required, True) | (schema.get("properties") or {})
        if not fields and (others := schema.get("additionalProperties", True)) is not False:
            pair = self._pair(None, others, depth)
            return self.rule([f"({pair} ({comma}{pair})*)?"])
        keys = [*(schema.get("properties") or {}), *required]
        if isinstance(notation, Keywords) and not notation.is_python:
            keys.sort(key=str.lower)  # Gemma's template shows it the keys in this order.
        # The rules are built from the last key backwards. Both match the pairs from a key on:
        # `fresh` if no pair came before, and `going_on`, with a comma, if one did.
        fresh = going_on = '""'
        for key in reversed(dict.fromkeys(keys)):
            pair, skips = self._pair(key, fields[key], depth), key not in required
            fresh = self.rule([f"{pair} {going_on}", *[fresh] * skips])
            going_on = self.rule([f"{comma}{pair} {going_on}", *[going_on] * skips])
        return fresh

    def _pair(self, key: str | None, schema: Any, depth: int) -> str:
        notation, named = self._notation, {} if key is None else {"key": key}
        if isinstance(notation, Tags):
            return self.rule(
                f"{self.markup(notation.open_for(kind), **named)} {value}"
                for option in branches(schema, self._root)
                for kind, value in self._tagged(option, notation)
            )
        assert isinstance(notation, Keywords)
        head = self.markup("{key}" + notation.assign, **named)
        return self.rule([f"{head} {self._keyword(schema, notation, depth)}"])

    def _tagged(self, schema: Schema, tags: Tags) -> list[tuple[str, str]]:
        """Returns each way to write the value and its closing tag, with the value's JSON type."""
        close = self.markup(tags.close)
        if values := _listed(schema):
            return [(type_of(v), f"{_quoted(tags.write_value(v))} {close}") for v in values]
        if is_free_text(schema):
            opening = tags.open.partition("{key}")[0].strip()
            others = () if types_of(schema) else {tag: kind for kind, tag in tags.others}.values()
            text = "string", self._text(schema, tags.close, opening)
            return [text, *((kind, f"{self._json(schema)} {close}") for kind in others)]
        # A string with JSON's checks, such as a pattern, is written in JSON's quotes. So it does
        # not get the tag for plain strings.
        kind = next((kind for kind in types_of(schema) if kind != "string"), "object")
        return [(kind, f"{self._json(schema)} {close}")]

    def _keyword(self, schema: Any, keywords: Keywords, depth: int) -> str:
        """Returns the rule for one value in the keywords notation."""
        options = []
        for each in branches(schema, self._root):
            kinds, checks = types_of(each), each.keys() - ANNOTATIONS
            nests = depth < _MAX_NESTING and len(self.lines) < _MAX_RULES
            if values := _listed(each):
                options += [self._literal(keywords.write_value(value)) for value in values]
            elif nests and not checks:
                if depth not in self._any_value:
                    self._any_value[depth] = self._keyword(_ANY_TYPE, keywords, depth)
                options.append(self._any_value[depth])
            elif keywords.is_python:
                options.append(self._json(each))
            elif is_free_text(each):
                options.append(f"{self.markup(keywords.quote)} {self._text(each, keywords.quote)}")
                options += [] if kinds else [self._json(each)]
            elif nests and kinds == ["object"] and checks <= _OBJECT_KEYWORDS:
                options.append(f'"{{" {self._pairs(each, depth + 1)} "}}"')
            elif nests and kinds == ["array"] and checks <= _ARRAY_KEYWORDS:
                item = self._keyword(each.get("items", True), keywords, depth + 1)
                options.append(f'"[" ({item} ({_quoted(keywords.comma)} {item})*)? "]"')
            else:
                options.append(self._json(each))
        return self.rule(options)

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._at_tokens(text))
        return " ".join(
            f"<[{self._tokens[p]}]>" if p in self._tokens else _quoted(p) for p in pieces
        )

    def _text(self, schema: Schema, close: str, *barred: str) -> str:
        """Returns the expression for any text without `close` or `barred`, followed by `close`.

        The part of `close` before its first special token belongs to the same lexeme as the text.
        """
        plain = self._at_tokens(close)[0]
        length = f"{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"
        markers = "|".join(_in_regex(marker.strip()) for marker in (close, *barred))
        text = f"(/(?s:.){length}/ & ~/(?s:.*)({markers})(?s:.*)/)"
        self.lines.append(f"T{len(self.lines)}: {text} {_quoted(plain)}")
        return f"T{len(self.lines) - 1} {self.markup(close[len(plain) :])}"

    def _json(self, schema: Schema) -> str:
        whole = {**schema, "x-guidance": JSON_STYLE}
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            # References start at the root, which therefore comes along.
            moved = json.dumps({**whole, "$defs": {"root": self._root}})
            whole = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self.rule([f"%json {json.dumps(whole, ensure_ascii=False)}"])


def _listed(schema: Schema) -> list[Any]:
    """Returns the values that a schema allows if it lists them, or else none."""
    if "const" in schema:
        return [schema["const"]]
    return schema.get("enum") or ([True, False] if types_of(schema) == ["boolean"] else [])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _in_regex(text: str) -> str:
    return re.sub(r"[!-/:-@\[-`{-~]", lambda found: f"\\x{ord(found[0]):02x}", text)
