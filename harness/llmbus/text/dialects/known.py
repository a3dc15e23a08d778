"""The dialects that cannot be learned from a template, and those that `--tool-dialect` names."""

from itertools import product

from llmbus.text.dialects.dialect import Dialect
from llmbus.text.dialects.notations import Keywords
from llmbus.text.dialects.objects import NAME_KEY, ObjectDialect

_OBJECT = '{"name": "{name}", "arguments": '

JSON = ObjectDialect(
    "json",
    openers=("<tool_call>",),
    first=f"<tool_call>\n{_OBJECT}",
    then=f"}}\n</tool_call>\n<tool_call>\n{_OBJECT}",
    last="}\n</tool_call>",
)
LLAMA3 = ObjectDialect(
    "llama3",
    openers=("<|python_tag|>", NAME_KEY, '{"type": "function"', "<tool_call>"),
    first='{"name": "{name}", "parameters": ',
    last="}",
)
MISTRAL = ObjectDialect(
    "mistral",
    openers=("[TOOL_CALLS]", "<tool_call>"),
    first=f"[TOOL_CALLS][{_OBJECT}",
    then=f"}}, {_OBJECT}",
    last="}]",
)
GRANITE3 = ObjectDialect(
    "json",
    openers=("<|tool_call|>",),
    first=f"<|tool_call|>[{_OBJECT}",
    then=f"}}, {_OBJECT}",
    last="}]",
)
LFM2 = Dialect(
    "keywords",
    openers=("<|tool_call_start|>",),
    first="<|tool_call_start|>[{name}(",
    then="), {name}(",
    last=")]<|tool_call_end|>",
    notation=Keywords(),
)
FUNCTIONARY = Dialect(
    "json",
    openers=(">>>{name}\n",),
    first=">>>{name}\n",
    then=">>>{name}\n",
    labels=(">>>all\n",),
    prompted=">>>",
)

# In gpt-oss's format, the template puts the recipient before the channel, and the model mostly puts
# it after.
_RECIPIENT = "to=functions.{name}"
_CHANNELS = ("<|channel|>commentary", "<|channel|>analysis")
_HEADER = f"{_CHANNELS[0]} {_RECIPIENT} <|constrain|>json<|message|>"
HARMONY = Dialect(
    "harmony",
    openers=("to=functions.", *(f"{channel} to=" for channel in _CHANNELS)),
    first=_HEADER,
    then=f"<|end|><|start|>assistant{_HEADER}",
    spellings=tuple(
        f"{address} {kind}<|message|>"
        for channel, kind in product(_CHANNELS, ("<|constrain|>json", "json", "code", ""))
        for address in (f"{channel} {_RECIPIENT}", f"{_RECIPIENT}{channel}")
    ),
)

# If a template lists tools but writes no calls, one of these texts in its source shows its dialect.
BY_SIGN = {
    "List of tools: ": LFM2,
    "<|tool_call|>": GRANITE3,
    "<tool_call>": JSON,
    ">>>${recipient}": FUNCTIONARY,
}
