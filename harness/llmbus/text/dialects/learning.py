"""Learns a dialect for `finding.py`, by having a chat template write calls made of placeholders."""

import os
import re
from collections.abc import Sequence
from typing import Any

from llmbus.text.dialects.dialect import Call, Dialect
from llmbus.text.dialects.elements import Elements
from llmbus.text.dialects.notations import Json, Keywords, Notation
from llmbus.text.dialects.objects import NAME_KEY, ObjectDialect
from llmbus.text.dialects.tags import Tags
from llmbus.text.formats import JinjaFormat, Messages
from llmbus.text.markup import ANSWER, TAG, USER, any_of, placeholder, shared_start
from llmbus.text.reasoning import ThinkingPlace

NAMES = placeholder("first"), placeholder("second")
_IDS = "zqcallaqz", "zqcallbqz"  # Mistral's templates demand ids of nine characters.
_KEY, _LAST_KEY, _VALUE, _LAST_VALUE = map(placeholder, ("a", "b", "c", "d"))
_STRINGS = {_KEY: _VALUE, _LAST_KEY: _LAST_VALUE}
_OTHER_TYPES = {"integer": 1, "number": 1.5, "boolean": True, "array": [1], "object": {"a": 1}}
_LONGEST_MARKUP = 200  # Anything longer must include markup of the next turn.
_ASKED = {"role": "user", "content": USER}


def tools_named(names: Sequence[str], parameters: dict[str, Any]) -> list[dict[str, Any]]:
    described = {"description": "A tool.", "parameters": parameters}
    return [{"type": "function", "function": {"name": name, **described}} for name in names]


TOOLS = tools_named(NAMES, {"type": "object", "properties": {}})


def call_message(calls: Sequence[Call], ids: Sequence[str]) -> dict[str, Any]:
    """Returns an assistant's message that makes `calls`, in the form that templates take."""
    made = [
        {"id": id_, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c, id_ in zip(calls, ids, strict=False)
    ]
    return {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": made}


class TemplateProbe:
    """Has a template write calls, and keeps the part that a model would write."""

    def __init__(self, template: JinjaFormat, ends: Sequence[str]) -> None:
        self.template = template
        self._end = re.compile(any_of(ends))
        answer = {"role": "assistant", "content": ANSWER, "reasoning_content": ""}
        self._prompt = self._turn([], prompt=True)
        self.plain = self._turn([answer])
        # Some templates add a turn of their own to every conversation, such as an instruction.
        added = self._end.split(self.plain.partition(ANSWER)[2], 1)[1:]
        self._added = added[0] if added and self._end.search(added[0]) else ""

    @property
    def skips_thinking(self) -> bool:
        """Returns whether the prompt opens the thinking, and a turn of calls never closes it."""
        thinking = self.template.thinking
        if not thinking or thinking.place(self._prompt) is not ThinkingPlace.INSIDE:
            return False
        return thinking.close not in self._one_call()

    @property
    def final_break(self) -> str:
        """Returns the marker that ends the last message in a turn of calls, or ""."""
        thinking, turn = self.template.thinking, self._end.split(self._one_call())[0]
        return next(filter(turn.endswith, thinking.breaks), "") if thinking else ""

    @property
    def heading(self) -> str:
        """Returns what stands before the JSON of a call that has a message of its own, or ""."""
        later = self._end.split(self._one_call())[1:]
        return next((each.partition("{")[0].strip() for each in later if NAMES[0] in each), "")

    def written(self, calls: Sequence[Call]) -> str:
        """Returns the model's part of a turn with `calls`, or "" if the template refuses or drops
        any.
        """
        turn = self._turn([call_message(calls, _IDS)]).removesuffix(self._added)
        like_an_answer = re.sub(r"[^>\]\n]*\Z", "", shared_start(turn, self.plain))
        turn = turn[max(len(shared_start(turn, self._prompt)), len(like_an_answer)) :]
        if thinking := self.template.thinking:
            turn = thinking.without_markers(turn)
        turn = self._end.split(turn)[0]
        if thinking and thinking.breaks:
            turn = re.sub(rf"(?:{any_of(thinking.breaks)})+\Z", "", turn)
        return turn.lstrip() if all(call.name in turn for call in calls) else ""

    def _one_call(self) -> str:
        """Returns all that the template writes for a call, from where the prompt differs."""
        turn = self._turn([call_message([Call(NAMES[0], {})], _IDS)])
        return turn[len(shared_start(turn, self._prompt)) :]

    def _turn(self, messages: Messages, *, prompt: bool = False) -> str:
        return self.template.sample([_ASKED, *messages], TOOLS, prompt=prompt).partition(USER)[2]


def learn_dialect(probe: TemplateProbe) -> Dialect | None:
    """Returns the dialect that the template seems to write. The caller has to prove it."""
    one = _with_holes(probe.written([Call(NAMES[0], _STRINGS)]))
    parts = re.fullmatch(f"(?s)(.*?){_KEY}(.*){_VALUE}(.*?){_LAST_KEY}.*{_LAST_VALUE}(.*)", one)
    if not parts or not (found := _notation(probe, *parts.groups())):
        return None
    notation, opening, closing = found

    def between_arguments(text: str) -> str:
        return re.sub(rf"\A{closing}|{opening}\Z", "", text)

    first, last = between_arguments(parts[1]), between_arguments(parts[4])
    two = _with_holes(probe.written([Call(name, _STRINGS) for name in NAMES]))
    then = between_arguments(two.partition(_LAST_VALUE)[2].partition(_KEY)[0]) or None
    if then and then.startswith(last + probe.final_break):
        last += probe.final_break  # Each call is a message, which the last one ends too.
    openers = _openers(first, probe.plain)
    if not openers or "{name}" not in first or len(first + last) > 2 * _LONGEST_MARKUP:
        return None
    is_object = first.count("{name}") == 1 and f'{NAME_KEY} "{{name}}"' in first
    kind = ObjectDialect if is_object and isinstance(notation, Json) else Dialect
    return kind(
        notation.name,
        openers,
        first,
        last,
        then,
        notation,
        spellings=(first.removeprefix("{name}"),) if first.startswith("{name}") else (),
        anchored=not re.search(r"[<\[\n]", openers[0]),
        skips_thinking=probe.skips_thinking,
    )


def _with_holes(text: str) -> str:
    return re.sub(any_of(_IDS), "{id}", re.sub(any_of(NAMES), "{name}", text))


def _notation(
    probe: TemplateProbe, before: str, assign: str, between: str, after: str
) -> tuple[Notation, str, str] | None:
    """Infers the notation from the text around two string arguments.

    The text is `before` the first key, between that key and its value (`assign`), `between` the two
    arguments, and `after` the last value. Returns the notation, and regular expressions for the
    first and last text that it writes itself.
    """
    if re.fullmatch(r'":\s*"', assign):
        return Json(), r'\{\s*"', r'"\s*\}'
    if found := re.fullmatch(r"""([=:] ?)(["']|<\S+>)""", assign):
        quote = found[2]
        closer = after.removeprefix(quote)[:1]
        return Keywords(found[1], between.removeprefix(quote), quote, closer), "", re.escape(quote)
    if assign == ">" and (found := re.fullmatch(rf"(.+)</{_KEY}>\1<", between)):
        prefix = re.escape(found[1])
        return Elements(found[1]), f"{prefix}<", f"{prefix}</{_LAST_KEY}>"

    # What stands before both keys opens an argument, and the rest of what is between closes one.
    shared = os.path.commonprefix([before[::-1], between[::-1]])[::-1]  # noqa: RUF071
    opening = re.sub(r"\A[^<\s]*", "", shared)
    close = between.removesuffix(opening)
    if not (opening.strip() and close.strip()):
        return None
    others = {}
    any_words = re.sub(r"(?<!\\)[a-z]+", r"\\w+", re.escape(assign))
    for kind, value in _OTHER_TYPES.items():
        text = probe.written([Call(NAMES[0], {_KEY: value})]).partition(_KEY)[2]
        if (typed := re.match(any_words, text)) and typed[0] != assign:
            others[kind] = f"{opening}{{key}}{typed[0]}"
    if others:
        text = probe.written([Call(NAMES[0], {_KEY: None})]).partition(_KEY)[2]
        typed = re.match(any_words, text)
        others["null"] = f"{opening}{{key}}{typed[0]}" if typed else others["integer"]
    cdata = "CDATA" in probe.template.markup
    tags = Tags(f"{opening}{{key}}{assign}", close, tuple(others.items()), cdata)
    return tags, re.escape(opening), re.escape(close)


def _openers(first: str, plain: str) -> tuple[str, ...]:
    """Returns the shortest prefix of `first` that ends with a tag and is not in a `plain` answer.

    If there is none, it returns all the fixed text before the first hole.
    """
    if first.startswith("{name}"):
        # The tag alone begins a call to a function that was not offered.
        tag = TAG.match(first, len("{name}"))
        return ("{name}" + tag[0], tag[0]) if tag else ()
    fixed = first.partition("{")[0].rstrip("[ \n")
    # What looks like a tag but has a bracket in it is the middle of a longer marker.
    tags = (tag for tag in TAG.finditer(fixed) if not re.search(r"[\[\]]", tag[0][1:-1]))
    if opener := next((fixed[: t.end()] for t in tags if fixed[: t.end()] not in plain), None):
        return (opener,)
    # Words are no fixed token, so a model may write them on one line.
    return tuple(dict.fromkeys([fixed, fixed.replace("\n", " ")])) if fixed else ()
