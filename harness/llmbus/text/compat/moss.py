"""The tool dialect of the MOSS models: its commands, results and list of capabilities."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal

from llmbus.protocol.requests import NO_SUCH_TOOL, ToolOutcome
from llmbus.text.codec import Codec
from llmbus.text.dialects.dialect import Call, Dialect, Schemas
from llmbus.text.markup import any_of

# For each tool, this gives its label in the system text, its command, and the name of its argument.
_TOOLS = {
    "search": ("Web search", "Search", "query"),
    "calculate": ("Calculator", "Calculate", "expression"),
    "solve": ("Equation solver", "Solve", "equation"),
}
_ALIASES = {"calculator": "calculate", "solver": "solve"}
_NEVER_ENABLED = ("Text-to-image", "Image edition", "Text-to-speech")
_COMMAND = re.compile(r'(\w{1,64})\(\s*"(.*?)"\s*\)', re.DOTALL)
_NUMBER = re.compile(r"\d+(\.\d+)?(e[-+]?\d{1,3})?")
END_OF_COMMANDS = "<eoc>"


@dataclass(frozen=True)
class _Moss(Dialect):
    def parse(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        commands = text.partition("<|Commands|>:")[2].removesuffix(END_OF_COMMANDS).strip()
        calls = []
        for found in _COMMAND.finditer(commands):
            name = _ALIASES.get(found[1].lower(), found[1].lower())
            argument = _TOOLS[name][2] if name in _TOOLS else "input"
            calls.append(Call(name, {argument: found[2]}, found[0]))
        if not calls and commands.lower() not in ("", "none"):
            raise ValueError('a command must look like Calculate("1+1")')
        return calls, text.partition("<|MOSS|>:")[2].strip()


MOSS = _Moss(
    "moss",
    openers=("<|Inner Thoughts|>", "<|Commands|>"),
    first="<|Commands|>: {name}(",
    last=f"){END_OF_COMMANDS}",
    labels=("<|MOSS|>: ",),
    closers=(END_OF_COMMANDS, "<eom>"),
)


def system_text(system: str | None, enabled: Collection[str]) -> str | None:
    """Rewrites the capability lines so that they list exactly the tools that are on."""
    lines = {"Inner thoughts": "enabled." if enabled else "disabled."}
    for name, (label, command, argument) in _TOOLS.items():
        lines[label] = f"enabled. API: {command}({argument})" if name in enabled else "disabled."
    lines |= dict.fromkeys(_NEVER_ENABLED, "disabled.")
    prose, listed = re.subn(rf"(?m)^- ({any_of(lines)}): .*\n?", "", system or "")
    if not (listed or enabled):
        return system
    capabilities = [f"- {label}: {state}" for label, state in lines.items()]
    return "\n".join(filter(None, [prose.rstrip("\n"), *capabilities]))


def results(calls: Sequence[Call], outcomes: Sequence[ToolOutcome], codec: Codec) -> str:
    """Returns the `<|Results|>` block that answers the model's commands."""
    lines = "".join(codec.escape(line) + "\n" for line in map(_result, calls, outcomes))
    return "\n<|Results|>:" + (f"\n{lines}" if calls else " None") + "<eor>\n"


def _result(call: Call, outcome: ToolOutcome) -> str:
    if not call.spelling:  # The command could not be parsed.
        return outcome.text
    if outcome.error is not None:
        result = " None" if outcome.error.startswith(NO_SUCH_TOOL) else " No result."
    elif call.name == "calculate":
        result = " " + _NUMBER.sub(lambda number: f"{Decimal(number[0]):.2f}", outcome.text)
    elif isinstance(outcome.value, list):
        hits = (f"\n<|{number}|>: '{hit}'" for number, hit in enumerate(outcome.value, 1))
        result = "".join(hits) or " No result."
    else:
        result = "\n" + outcome.text
    return f"{call.spelling} =>{result}"
