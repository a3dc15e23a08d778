"""Repairs a conversation so that a chat template accepts it and loses no message.

A template may refuse a conversation, or silently leave a message out. So it first gets a
conversation of the same shape with placeholders for content, and repairs are added until every
placeholder comes out. `tool_prompts.py` renders all conversations through this module.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from llmbus.protocol import RequestError
from llmbus.text.formats import ChatFormat, Messages, Tools
from llmbus.text.markup import placeholder

Repair = Callable[[Messages], Messages]

_PLACEHOLDER = re.compile(placeholder(r"\d+"))


def render_with_repairs(
    chat_format: ChatFormat, messages: Messages, tools: Tools, spell_out: Repair
) -> str:
    """Renders `messages` with the mildest repairs under which the template keeps them all.

    `spell_out` is the last resort: it writes calls and results as plain turns.
    """
    if _alternates(messages):
        with contextlib.suppress(RequestError):
            return chat_format.render(messages, tools)
    trial, owners = _with_placeholders(messages)
    problem = None
    for repairs in _repair_sequences(spell_out):
        try:
            found = _PLACEHOLDER.findall(chat_format.render(_repaired(trial, repairs), tools))
        except RequestError as error:
            problem = error
            continue
        if not (lost := owners.keys() - found):
            return chat_format.render(_repaired(messages, repairs), tools)
        role = messages[min(owners[each] for each in lost)]["role"]
        problem = RequestError("unsupported", f"the model's chat template drops a {role} message")
    assert problem is not None
    raise problem


def _repair_sequences(spell_out: Repair) -> Iterator[list[Repair]]:
    """Yields the sequences of repairs to try, from the mildest to the harshest."""
    yield []
    mild: list[Repair] = [_fill_in_fields]
    yield mild
    turns = [_later_system_as_user, _make_alternating]
    yield [*mild, *turns]
    yield [*mild, *turns, _one_call_at_a_time]
    yield [*mild, _system_as_user, _make_alternating]
    yield [*mild, _system_as_user, _make_alternating, _one_call_at_a_time]
    yield [spell_out, *mild, *turns]
    yield [spell_out, *mild, _system_as_user, _make_alternating]


def _repaired(messages: Messages, repairs: list[Repair]) -> Messages:
    for repair in repairs:
        messages = repair(messages)
    return messages


def _alternates(messages: Messages) -> bool:
    """Returns whether user and assistant alternate without calls, which every template accepts."""
    turns = messages[messages[0]["role"] == "system" :]
    return all(
        message["role"] == ("user", "assistant")[number % 2] and "tool_calls" not in message
        for number, message in enumerate(turns)
    )


def _with_placeholders(messages: Messages) -> tuple[Messages, dict[str, int]]:
    """Returns a copy with placeholders for content, and the index of each one's message."""
    owners: dict[str, int] = {}

    def new(owner: int) -> str:
        owners[text := placeholder(len(owners))] = owner
        return text

    def hollow(call: dict[str, Any], owner: int) -> dict[str, Any]:
        key = next(iter(call["function"]["arguments"]), "key")
        return call | {"function": call["function"] | {"arguments": {key: new(owner)}}}

    copies = []
    for number, message in enumerate(messages):
        copy = message | {"content": message["content"].strip() and new(number)}
        if "tool_calls" in message:
            copy["tool_calls"] = [hollow(call, number) for call in message["tool_calls"]]
        copies.append(copy)
    return copies, owners


def _fill_in_fields(messages: Messages) -> Messages:
    """Gives calls ids of nine letters and digits, and adds any missing `reasoning_content`."""
    fresh = (f"call{number:05}" for number in count())
    ids: dict[str, str] = {}
    completed = []
    for message in map(dict, messages):
        if message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
        if "tool_calls" in message:
            calls = message["tool_calls"]
            message["tool_calls"] = [call | {"id": next(fresh)} for call in calls]
            ids = {a["id"]: b["id"] for a, b in zip(calls, message["tool_calls"], strict=True)}
        if message["role"] == "tool":
            message["tool_call_id"] = ids.get(message.get("tool_call_id", "")) or next(fresh)
        completed.append(message)
    return completed


def _system_as_user(messages: Messages) -> Messages:
    return [m | {"role": "user"} if m["role"] == "system" else m for m in messages]


def _later_system_as_user(messages: Messages) -> Messages:
    return messages[:1] + _system_as_user(messages[1:])


def _make_alternating(messages: Messages) -> Messages:
    """Makes the user speak first, joins messages of one speaker, and drops empty answers."""
    runs: list[Messages] = []
    for message in messages:
        role = message["role"]
        if role == "assistant" and not (message["content"].strip() or "tool_calls" in message):
            continue
        last = runs[-1][-1] if runs else {"role": "system"}
        if role == "assistant" and last["role"] == "system":
            runs.append([{"role": "user", "content": ""}])
        if runs and role == last["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in run)))}
        for run in runs
    ]


def _one_call_at_a_time(messages: Messages) -> Messages:
    """Splits a message into its words and one message for each call, followed by its result."""
    results = {m["tool_call_id"]: m for m in messages if m["role"] == "tool"}
    split, moved = [], set()
    for message in messages:
        if "tool_calls" not in message:
            split += [] if id(message) in moved else [message]
            continue
        if message["content"].strip():
            split.append(message | {"reasoning_content": ""})
            del split[-1]["tool_calls"]
        for number, call in enumerate(message["tool_calls"]):
            thought = {"reasoning_content": ""} if number else {}
            split.append(message | {"content": "", "tool_calls": [call]} | thought)
            if result := results.get(call["id"]):
                split.append(result)
                moved.add(id(result))
    return split
