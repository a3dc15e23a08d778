"""Parses mathematics as people and models write it, for the calculator and the solver.

The text is parsed by `ast` and never run: only numbers, names, arithmetic and calls to the given
functions mean anything.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

MAX_CHARACTERS = 2000
_SYMBOLS = str.maketrans({"^": "**", "×": "*", "·": "*", "÷": "/", "−": "-", "π": "pi", "²": "**2"})
_TOKEN = re.compile(r"(?P<number>(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)|(?P<name>[^\W\d]\w*)|\*\*|//|\S")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


@dataclass(frozen=True)
class Algebra:
    """Evaluates an expression with the given meanings of numbers, names, powers and functions."""

    number: Callable[[int | float], Any]
    name: Callable[[str], Any]
    power: Callable[[Any, Any], Any]
    functions: Mapping[str, Callable[..., Any]]

    def read(self, text: str) -> Any:
        try:
            return self._build(ast.parse(self._spelled_out(text), mode="eval").body)
        except (SyntaxError, RecursionError):
            raise ValueError(f"cannot read {text.strip()[:80]!r} as mathematics") from None

    def _spelled_out(self, text: str) -> str:
        """Returns `text` as Python, with the `*` that `2x` and `(a)(b)` leave out."""
        tokens: list[str] = []
        after_value = False
        for token in _TOKEN.finditer(re.sub(r"\bmath\.", "", text.translate(_SYMBOLS))):
            if after_value and (token["name"] or token[0] == "("):
                tokens.append("*")
            tokens.append(re.sub(r"^0+(?=\d)", "", token[0]))
            is_value = token["number"] or token["name"] or token[0] == ")"
            after_value = bool(is_value) and token[0] not in self.functions
        return " ".join(tokens)

    def _build(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as value):
                return self.number(value)
            case ast.Name(id=name):
                return self.name(name)
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                return self.power(self._build(left), self._build(right))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._build(left), self._build(right))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._build(operand))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in self.functions:
                return self.functions[name](*map(self._build, args))
        raise ValueError("only numbers, + - * / ^ % and mathematical functions are allowed")


def split(text: str, separators: str) -> list[str]:
    """Splits `text` at those `separators` that are outside all brackets."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the input is longer than {MAX_CHARACTERS} characters")
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character in separators and not depth:
            parts.append("")
        else:
            parts[-1] += character
    if not (found := [part for part in parts if part.strip()]):
        raise ValueError("the input is empty")
    return found
