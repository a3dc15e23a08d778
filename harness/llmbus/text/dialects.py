"""How models write tool calls. A dialect is a few markers and a parser."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llmbus.protocol.requests import MAX_DEPTH, Function
from llmbus.protocol.values import deeper_than

MAX_CALLS = 16  # in one round


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    spelling: str = ""  # as the model wrote it, where results must repeat it


@dataclass(frozen=True)
class Dialect:
    name: str
    openers: tuple[str, ...]  # from one of these on, the output is calls and not text
    parse: Callable[[str], tuple[list[Call], str]]  # calls, and text after them; or ValueError
    closer: str | None = None  # ends the calls, where the end of the turn does not
    labels: tuple[str, ...] = ()  # left out of the text
    forced: tuple[str, str] = ("", "")  # around a call that the model is made to write
    arguments_key: str = "arguments"

    def schema(self, functions: Sequence[Function]) -> dict[str, Any]:
        """The JSON Schema of one call to any of `functions`."""
        options, definitions = [], {}
        for index, function in enumerate(functions):
            # Each function's schema moves into $defs, and its references move with it.
            home = f"#/$defs/f{index}"
            parameters = function.parameters or {"properties": {}, "additionalProperties": False}
            moved = json.dumps({"type": "object", **parameters})
            definitions[f"f{index}"] = json.loads(moved.replace('"$ref": "#', f'"$ref": "{home}'))
            fields = {"name": {"const": function.name}, self.arguments_key: {"$ref": home}}
            options.append(
                {
                    "type": "object",
                    "properties": fields,
                    "required": list(fields),
                    "additionalProperties": False,
                }
            )
        return {"anyOf": options, "$defs": definitions}


_JSON = json.JSONDecoder(strict=False)
_BETWEEN_CALLS = re.compile(r"(?:[\s;,]|</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\])*")
_NAME_THEN_ARGUMENTS = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")  # Mistral 3


def _parse_json(text: str) -> tuple[list[Call], str]:
    """Objects or arrays of them, with any of the JSON dialects' markers around and between."""
    calls: list[Call] = []
    after: list[str] = []
    for part in _json_parts(text):
        if isinstance(part, str):
            after.append(part)
        else:
            calls += map(_call, part if isinstance(part, list) else [part])
    return calls, "".join(after).strip()


def _parse_bare_json(text: str) -> tuple[list[Call], str]:
    """Without a marker, only its arguments tell a call from an answer that happens to be JSON."""
    if text.startswith("{") and not re.search(r'"(parameters|arguments)"\s*:', text):
        return [], text
    return _parse_json(text)


def _json_parts(text: str) -> Iterator[str | list[Any] | dict[str, Any]]:
    position = 0
    expected = True
    while gap := _BETWEEN_CALLS.match(text, position):
        expected = expected or bool(re.search(r"(<tool_call>|\[TOOL_CALLS\])\s*$", gap[0]))
        position = gap.end()
        named = _NAME_THEN_ARGUMENTS.match(text, position)
        if expected or text.startswith('{"', position):
            try:
                value, position = _JSON.raw_decode(text, named.end() if named else position)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"the call is not valid JSON ({error})") from None
            if not isinstance(value, list | dict):
                raise ValueError("a call must be a JSON object")
            yield {"name": named[1], "arguments": value} if named else value
        elif position < len(text):
            prose = text[position:].partition("<tool_call>")[0]
            position += len(prose)
            yield prose
        else:
            return
        expected = False


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError('a call must be an object with a "name"')
    arguments = value.get("arguments", value.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be an object")
    if deeper_than(arguments, MAX_DEPTH):
        raise ValueError(f"a call's arguments may be nested at most {MAX_DEPTH} levels deep")
    # Refuses what no reply could carry: a NaN, or half an emoji.
    json.dumps([value["name"], arguments], ensure_ascii=False, allow_nan=False).encode()
    return Call(value["name"], arguments)


# Tool: its line in the system text, its signature there, and the name of its argument.
MOSS_TOOLS = {
    "search": ("Web search", "Search", "query"),
    "calculate": ("Calculator", "Calculate", "expression"),
    "solve": ("Equation solver", "Solve", "equation"),
}
_MOSS_ALIASES = {"calculator": "calculate", "solver": "solve"}
_MOSS_CALL = re.compile(r'(\w{1,64})\(\s*"(.*?)"\s*\)', re.DOTALL)


def _parse_moss(text: str) -> tuple[list[Call], str]:
    commands = text.partition("<|Commands|>:")[2].removesuffix("<eoc>").strip()
    calls = []
    for found in _MOSS_CALL.finditer(commands):
        name = _MOSS_ALIASES.get(found[1].lower(), found[1].lower())
        argument = MOSS_TOOLS[name][2] if name in MOSS_TOOLS else "input"
        calls.append(Call(name, {argument: found[2]}, found[0]))
    if not calls and commands.lower() not in ("", "none"):
        raise ValueError('a command must look like Calculate("1+1")')
    return calls, text.partition("<|MOSS|>:")[2].strip()


DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("json", ("<tool_call>",), _parse_json, forced=("<tool_call>\n", "\n</tool_call>")),
        Dialect(
            "llama3",
            ("<|python_tag|>", '{"name":', '{"type": "function"', "<tool_call>"),
            _parse_bare_json,
            arguments_key="parameters",
        ),
        Dialect(
            "mistral", ("[TOOL_CALLS]", "<tool_call>"), _parse_json, forced=("[TOOL_CALLS][", "]")
        ),
        Dialect(
            "moss",
            ("<|Inner Thoughts|>", "<|Commands|>"),
            _parse_moss,
            closer="<eoc>",
            labels=("<|MOSS|>: ",),
        ),
    )
}


def detect_dialect(markup: str, *, knows_tools: bool) -> Dialect:
    """The dialect that a template's own text gives away."""
    if "<|Human|>" in markup:
        return DIALECTS["moss"]
    if knows_tools and "[TOOL_CALLS]" in markup:
        return DIALECTS["mistral"]
    if knows_tools and "ipython" in markup:
        return DIALECTS["llama3"]
    return DIALECTS["json"]
