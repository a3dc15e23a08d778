"""The `calculate` tool. The docstring of its function is what the model reads."""

import math
import re
from typing import Any

from llmbus_plugins.syntax import Algebra, split

MAX_DIGITS = 1000
_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
_FUNCTIONS: dict[str, Any] = {
    name: function
    for name, function in vars(math).items()
    if callable(function) and not name.startswith("_")
} | {"ln": math.log, "abs": abs, "round": round, "min": min, "max": max}


def calculate(expression: str) -> str:
    """Evaluates an arithmetic expression, such as (2 + 3)^2 / sqrt(16)."""
    values = []
    for part in split(expression, ";\n"):
        if "(" not in part:  # With brackets, a comma may separate a function's arguments.
            part = re.sub(r"(?<=\d),(?=\d{3}\b)", "", part)  # noqa: PLW2901
        values.append(_format(_ARITHMETIC.read(part.strip().removesuffix("="))))
    return ";".join(values)


def _constant(name: str) -> float:
    if name not in _CONSTANTS:
        raise ValueError(f"{name} is not a known constant or function")
    return _CONSTANTS[name]


def _power(base: float, exponent: float) -> float:
    if base and exponent * math.log10(abs(base)) > MAX_DIGITS:
        raise ValueError(f"the result has more than {MAX_DIGITS} digits")
    power: float = base**exponent
    return power


def _format(value: object) -> str:
    if isinstance(value, int):
        if abs(value) >= 10**MAX_DIGITS:
            raise ValueError(f"the result has more than {MAX_DIGITS} digits")
        return str(int(value))
    if not isinstance(value, float) or not math.isfinite(value):
        raise ValueError("the result is not a real number")
    return f"{value:.15g}"


_ARITHMETIC = Algebra(lambda number: number, _constant, _power, _FUNCTIONS)
