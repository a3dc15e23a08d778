"""Conversations that reach most branches of a chat template."""

import re
from itertools import product

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "<Où>"}}}
_WEATHER = {"name": "weather", "description": "Rain & sun", "parameters": _CITY}
_CALL = {"name": "weather", "arguments": {"city": "Tromsø", "days": 2}}
_ASK = {"role": "user", "content": "Is it <cold> in Tromsø?"}
_CHATS = [
    [],
    [_ASK],
    [_ASK, _ASK],
    [{"role": "system", "content": "Be brief."}, _ASK, {"role": "assistant", "content": "Yes."}],
    [_ASK, {"role": "assistant", "content": "Yes.", "reasoning": "It is far north."}],
    [
        _ASK,
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": _CALL}],
        },
        {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "weather", "content": "-3"},
    ],
]


def rendered_by_both(ours, source):
    """Each conversation's text or type of exception: from our tokenizer, and from transformers'."""
    found, expected = [], []
    toolsets = [None, [{"type": "function", "function": _WEATHER}]]
    for chat, tools, prompt in product(_CHATS, toolsets, [True, False]):
        found.append(_outcome(ours.render_chat, chat, tools, prompt=prompt))
        options = {"add_generation_prompt": prompt, "tokenize": False}
        expected.append(_outcome(source.apply_chat_template, chat, tools, **options))
    return found, expected


def _outcome(render, *arguments, **options):
    try:
        text = render(*arguments, **options)
    except Exception as error:
        return type(error)
    return re.sub(r"\d\d:\d\d(:\d\d)?", "TIME", text)  # it may change between the two
