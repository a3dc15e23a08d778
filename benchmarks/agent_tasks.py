"""Twenty small tasks for an agent, with their tools and the checks of their answers.

No answer that needs a tool can be guessed. A model wrote the tasks, before any was tried.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llmbus_plugins.calculator import calculate

_WEATHER = {"oslo": (-7, "snow"), "lima": (23, "fog"), "cairo": (34, "dust"), "perth": (29, "wind")}
_STOCK = {"bolt": 4180, "washer": 935, "hinge": 67, "bracket": 212}
_CUSTOMERS = {"harbour bakery": ("C-5521", "Lima"), "north mill": ("C-8107", "Oslo")}
_BALANCES = {"C-5521": 1362, "C-8107": 7459, "C-3340": 586}
_FILES = {
    "config.toml": 'port = 6412\nlog = "audit.log"\n',
    "audit.log": "09:14 started\n09:52 failed with code E4471\n",
}


def _weather(city: str) -> object:
    celsius, sky = _WEATHER[city.split(",", maxsplit=1)[0].lower()]
    return {"city": city, "celsius": celsius, "sky": sky}


def _customer(name: str) -> object:
    customer_id, city = _CUSTOMERS[name.lower().removeprefix("the ")]
    return {"customer_id": customer_id, "city": city}


# Each tool has a description, the name of its one parameter, and what it does.
_TOOLS: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "get_weather": ("Gives the weather in a city now.", "city", _weather),
    "calculate": ("Evaluates an arithmetic expression.", "expression", calculate),
    "get_stock": (
        "Gives the number of units of a product in the warehouse.",
        "product",
        lambda product: _STOCK[product.lower().removesuffix("s")],
    ),
    "find_customer": ("Gives a customer's id and city, by name.", "name", _customer),
    "get_balance": (
        "Gives the dollars that a customer owes, by an id such as C-1234.",
        "customer_id",
        _BALANCES.__getitem__,
    ),
    "read_file": ("Gives the text of a file.", "path", _FILES.__getitem__),
}


def _record(**types: str) -> dict[str, Any]:
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": about, "parameters": _record(**{key: "string"})},
    }
    for name, (about, key, _) in _TOOLS.items()
]


def run_tool(name: str, arguments: str) -> str:
    """Returns a call's result, or an error from which the model may recover."""
    try:
        _, key, function = _TOOLS[name]
        result = function(str(json.loads(arguments)[key]))
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        return f"Error: not found or not valid: {error}"
    return result if isinstance(result, str) else json.dumps(result)


@dataclass(frozen=True)
class Task:
    kind: str
    question: str
    # The answer must hold each of these words, or be this JSON object.
    expected: tuple[str, ...] | dict[str, Any]
    needs_calls: bool = True

    @property
    def schema(self) -> dict[str, Any] | None:
        if not isinstance(self.expected, dict):
            return None
        kinds = {str: "string", int: "integer", bool: "boolean"}
        types = {name: kinds[type(value)] for name, value in self.expected.items()}
        return _record(**types) | {"additionalProperties": False}

    def is_solved(self, answer: str, calls: int) -> bool:
        if bool(calls) != self.needs_calls:
            return False
        if isinstance(self.expected, dict):
            try:
                return bool(json.loads(answer) == self.expected)
            except ValueError:
                return False
        plain = re.sub(r"(?<=\d)(,|\{,\})(?=\d{3})", "", answer.replace("−", "-"))
        return all(re.search(rf"(?i)(?<!\w){word}(?!\d)", plain) for word in self.expected)


TASKS = [
    Task("one call", "What is the temperature in Cairo now?", ("34",)),
    Task("one call", "What is 48271 * 3917?", ("189077507",)),
    Task("one call", "How many hinges do we have in the warehouse?", ("67",)),
    Task("one call", "How much does customer C-3340 owe?", ("586",)),
    Task("one call", "Which port is set in config.toml?", ("6412",)),
    Task("two in a row", "How much does the customer Harbour Bakery owe?", ("1362",)),
    Task("two in a row", "How warm is it now in the city of our customer North Mill?", ("-7",)),
    Task(
        "two in a row",
        "config.toml names a log file. Which error code is in that log file?",
        ("E4471",),
    ),
    Task(
        "two in a row",
        "A washer weighs 37 grams. How many grams do all the washers in the warehouse weigh?",
        ("34595",),
    ),
    Task("parallel", "What are the temperatures in Lima and in Perth now?", ("23", "29")),
    Task("parallel", "How many bolts, hinges and brackets are in stock?", ("4180", "67", "212")),
    Task("parallel", "What do the customers C-5521 and C-8107 each owe?", ("1362", "7459")),
    Task("parallel", "Tell me the temperature in Oslo, and our stock of washers.", ("-7", "935")),
    Task("no call", "What is the capital of Japan?", ("Tokyo",), needs_calls=False),
    Task("no call", "Translate 'thank you' into French.", ("merci",), needs_calls=False),
    Task("no call", "Which planet is known as the red one?", ("Mars",), needs_calls=False),
    Task(
        "typed",
        "Give the product and the units of this order as JSON: 'Please send 40 of the gasket.'",
        {"product": "gasket", "units": 40},
        needs_calls=False,
    ),
    Task(
        "typed",
        "Give the city and the year in this line as JSON: 'The shop opened in Bergen in 1987.'",
        {"city": "Bergen", "year": 1987},
        needs_calls=False,
    ),
    Task(
        "typed",
        "Look up the weather in Perth, and then give its celsius and sky as JSON.",
        {"celsius": 29, "sky": "wind"},
    ),
    Task(
        "typed",
        "Look up our stock of brackets, and then give as JSON the units, and whether that is "
        "enough for an order of 500.",
        {"units": 212, "enough": False},
    ),
]
