"""Chooses a model's dialect at start-up for its `Prompter`, and proves it against the template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmbus.text.compat.moss import MOSS
from llmbus.text.dialects import known
from llmbus.text.dialects.dialect import Call, Dialect
from llmbus.text.dialects.learning import NAMES, TOOLS, TemplateProbe, learn_dialect
from llmbus.text.formats import ChatFormat, JinjaFormat
from llmbus.text.markup import TAG

NAMED = {"json": known.JSON, "llama3": known.LLAMA3, "mistral": known.MISTRAL, "moss": MOSS}

_ARGUMENTS = {
    "city": "Tromsø <N>, north",
    "code": "007",
    "days": 2,
    "exact": True,
    "stops": [{"at": 1.5, "name": "a"}],
}
_TYPES = {
    "city": "string",
    "code": "string",
    "days": "integer",
    "exact": "boolean",
    "stops": "array",
}
_SCHEMA = {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}}
# This matches a tag that names a call, unless it names the end or a part of one.
_BEGINS_CALLS = re.compile(r"(?i)(?!.*(?:/|end|id|arg|result|output)).*(?:tool|function).?call")


@dataclass(frozen=True)
class ToolCalling:
    """A model's dialect. Where its template does not list tools or write calls, llmbus does."""

    dialect: Dialect
    lists_tools: bool = False
    writes_calls: bool = False

    @property
    def is_described(self) -> bool:
        """Returns whether the model knows the dialect only from our description in the prompt."""
        return not (self.lists_tools or self.writes_calls) and self.dialect is not MOSS


def find_calling(
    chat_format: ChatFormat, ends: Sequence[str], flag: str, declared: Dialect | None
) -> ToolCalling:
    """Returns the dialect that `--tool-dialect` names in `flag`, or else the template's own.

    If the template writes calls, the first candidate that parses them exactly wins. If no dialect
    is found, we describe the JSON dialect to the model. `ends` are the tokens that end a turn, and
    `declared` comes from the checkpoint's `response_template`.
    """
    if flag != "auto":
        return ToolCalling(NAMED[flag], chat_format.knows_tools, chat_format.knows_tools)
    if "<|Human|>" in chat_format.markup:  # Only MOSS's format begins a user's turn so.
        return ToolCalling(MOSS, chat_format.knows_tools, chat_format.knows_tools)
    if not isinstance(chat_format, JinjaFormat):
        return ToolCalling(known.JSON)
    asked = [{"role": "user", "content": "Hi"}]
    lists_tools = NAMES[0] in chat_format.sample(asked, TOOLS, prompt=True)
    probe = TemplateProbe(chat_format, ends)
    learned = learn_dialect(probe)
    if probe.written([Call(NAMES[0], {})]):
        best, second = declared, learned
        if declared and learned and declared.openers == learned.openers:
            # The learned one goes first, since it has the template's white space too.
            best, second = learned, declared
        for dialect in (best, known.HARMONY, second, known.JSON, known.MISTRAL, known.LLAMA3):
            if dialect and _is_proven(dialect, probe):
                return ToolCalling(dialect, lists_tools, writes_calls=True)
    elif declared:
        return ToolCalling(declared, lists_tools)
    elif lists_tools:
        for sign, dialect in known.BY_SIGN.items():
            if sign in chat_format.markup:
                return ToolCalling(dialect, lists_tools)
    return ToolCalling(_described(probe, learned))


def _described(probe: TemplateProbe, learned: Dialect | None) -> Dialect:
    """Returns the JSON dialect, in which the markers of the model's own calls begin a call too.

    A model may keep to the form that it was trained on. Its call is then read if it is JSON, and
    else goes back to it as an error.
    """
    own = [tag for tag in TAG.findall(probe.template.markup) if _BEGINS_CALLS.match(tag)]
    own += learned.openers if learned and not learned.anchored else ()
    own += [probe.heading] if TAG.search(probe.heading) else []
    return replace(known.JSON, openers=tuple(dict.fromkeys([*known.JSON.openers, *own])))


def _is_proven(dialect: Dialect, probe: TemplateProbe) -> bool:
    """Returns whether `dialect` parses back what the template writes for one call, and for two.

    Two calls are tried only if the template accepts two.
    """
    dialect = dialect.offering(NAMES)
    both = [Call(NAMES[0], _ARGUMENTS), Call(NAMES[1], {})]
    for calls in both[:1], both[1:], both:
        written = probe.written(calls)
        if not written and len(calls) > 1:
            continue
        if not any(opener in written for opener in dialect.openers):
            return False
        try:
            if dialect.read(written, {NAMES[0]: _SCHEMA}) != (calls, ""):
                return False
        except ValueError:
            return False
    return True
