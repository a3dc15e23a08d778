"""The `solve` tool. It gives Sympy built expressions, because Sympy would `eval` a string."""

import operator
import re

import sympy

from llmbus_plugins.syntax import Algebra, split

_CONSTANTS = {"pi": sympy.pi, "e": sympy.E, "E": sympy.E, "I": sympy.I}
_NAMES = "sqrt exp log ln sin cos tan asin acos atan sinh cosh tanh"
_ALGEBRA = Algebra(
    number=lambda number: sympy.Rational(repr(number)),
    name=lambda name: _CONSTANTS.get(name) or sympy.Symbol(name),
    power=operator.pow,
    functions={name: getattr(sympy, name) for name in _NAMES.split()} | {"abs": sympy.Abs},
)


def solve(equation: str) -> str:
    """Solves an equation such as 2x+3=7, or a system of them such as x+y=3, x-y=1."""
    equations, wanted = [], {}
    for part in split(equation, ",;\n"):
        sides = [_ALGEBRA.read(side) for side in re.split("==?", part)]
        if len(sides) == 1:  # This is no equation, but an expression to evaluate at each solution.
            wanted[part.strip()] = sides[0]
        equations += [side - sides[-1] for side in sides[:-1]]
    if not equations:
        raise ValueError("there is no equation; write one with =")

    unknowns = sorted(set().union(*(side.free_symbols for side in equations)), key=str)
    solutions = sympy.solve(equations, unknowns, dict=True) if unknowns else []
    if not solutions:
        raise ValueError("there is no solution")
    lines = []
    for solution in solutions:
        values = [f"{name} = {solution[name]}" for name in unknowns if name in solution]
        values += [
            f"{text} = {sympy.simplify(part.subs(solution))}" for text, part in wanted.items()
        ]
        lines.append(", ".join(values))
    return "\nor ".join(lines)
