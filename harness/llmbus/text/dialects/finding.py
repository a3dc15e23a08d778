"""Chooses a model's dialect at start-up, and proves it against the model's own template."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmbus.text.compat.moss import MOSS
from llmbus.text.dialects import known
from llmbus.text.dialects.dialect import Call, Dialect
from llmbus.text.dialects.learning import NAMES, TOOLS, TemplateProbe, learn_dialect
from llmbus.text.formats import ChatFormat, OwnFormat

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


@dataclass(frozen=True)
class Calling:
    """A dialect, and how much of the work the template does. We do the rest."""

    dialect: Dialect
    lists_tools: bool = False
    writes_calls: bool = False

    @property
    def is_described(self) -> bool:
        """Whether the model knows the dialect only from our description."""
        return not (self.lists_tools or self.writes_calls) and self.dialect is not MOSS


def find_calling(
    chat_format: ChatFormat, ends: Sequence[str], flag: str, declared: Dialect | None
) -> Calling:
    """`ends` are the tokens that end a turn."""
    if flag != "auto":
        return Calling(NAMED[flag], chat_format.knows_tools, chat_format.knows_tools)
    if "<|Human|>" in chat_format.markup:  # Only MOSS's format begins a user's turn so.
        return Calling(MOSS, chat_format.knows_tools, chat_format.knows_tools)
    if not isinstance(chat_format, OwnFormat):
        return Calling(known.JSON)
    asked = [{"role": "user", "content": "Hi"}]
    lists_tools = NAMES[0] in chat_format.sample(asked, TOOLS, prompt=True)
    probe = TemplateProbe(chat_format, ends)
    if probe.written([Call(NAMES[0], {})]):
        learned = learn_dialect(probe)
        if declared and learned and declared.openers == learned.openers:
            declared, learned = learned, declared  # which has the template's white space too
        for dialect in (declared, known.HARMONY, learned, known.JSON, known.MISTRAL, known.LLAMA3):
            if dialect and _is_proven(dialect, probe):
                return Calling(dialect, lists_tools, writes_calls=True)
    elif declared:
        return Calling(declared, lists_tools)
    elif lists_tools:
        for sign, dialect in known.BY_SIGN.items():
            if sign in chat_format.markup:
                return Calling(dialect, lists_tools)
    return Calling(known.JSON)


def _is_proven(dialect: Dialect, probe: TemplateProbe) -> bool:
    """Whether it reads back what the template writes: for one call, and for two if it takes two."""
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
