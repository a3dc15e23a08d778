"""Adds turns to a `history`, and finds where its old turns can be cut, for `prompter.py`.

A history is a whole conversation as one rendered string, which the client sends back with each
request. Its turns can only be found again by the format's markers.
"""

import re
from array import array
from collections.abc import Callable, Iterator
from itertools import islice, takewhile

from llmbus.cpu_pools import check_deadline
from llmbus.text.compat.formats import NamedFormat, RawFormat
from llmbus.text.formats import ChatFormat, JinjaFormat, Messages, Tools
from llmbus.text.markup import ANSWER, TAG, USER
from llmbus.text.truncation import Rendering

_MOST_PARAGRAPHS = 1000
_SENTENCE_END = re.compile(r"\n|[.!?。] ?")


def with_turn(
    chat_format: ChatFormat, history: str, turn: str, system: str | None, tools: Tools = None
) -> Rendering:
    """Returns `history + turn` as a rendering that can drop old turns and keep its system part."""
    if isinstance(chat_format, JinjaFormat):
        history = _without_overlap(history, turn)
    whole = history + turn
    found = _turn_starts(chat_format, whole, system, tools)
    # There may be millions.
    starts = array("i", takewhile(lambda start: start <= len(history), found))
    own = next(_turn_starts(chat_format, turn, None, None), None) if turn else None
    if own is not None and len(history) + own not in starts[-1:]:
        starts.append(len(history) + own)
    if len(whole) in starts[-1:]:
        starts.pop()

    droppable = max(0, len(starts) - 1)
    # A first turn that was spared for its system text gives way last, from its end on.
    paragraphs = _spared_paragraphs(chat_format, whole, starts[0]) if starts else []

    def without(turns: int) -> str:
        if turns > droppable:
            return whole[: paragraphs[droppable - turns]] + whole[starts[-1] :]
        return whole[: starts[0]] + whole[starts[turns] :] if turns else whole

    return Rendering(droppable + len(paragraphs), without)


def head_of(chat_format: ChatFormat, history: str, system: str | None, tools: Tools) -> str:
    """Returns the beginning of `history` that holds its system text, if it has any."""
    return history[: next(_turn_starts(chat_format, history, system, tools), len(history))]


def as_past_turn(
    chat_format: JinjaFormat, prompt: str, turn: Messages, render: Callable[[Messages], str]
) -> str | None:
    """Returns `prompt` and the model's `turn` as the template writes a past turn.

    That drops old thinking, and whatever the prompt ended with to steer this turn alone. It returns
    None if the template's markup is not where it is expected.
    """
    before_text, after_text = chat_format.around_user[0], chat_format.around_user[-1]
    asked = {"role": "user", "content": USER}
    between = render([asked, *turn, asked]).partition(USER)[2].rpartition(USER)[0]
    if not (prompt.endswith(after_text) and between.endswith(before_text)):
        return None
    return prompt.removesuffix(after_text) + between.removesuffix(before_text)


def _without_overlap(history: str, turn: str) -> str:
    """Removes from the end of `history` all or part of the marker that `turn` begins with."""
    marker = found[0] if (found := TAG.match(turn)) else ""
    parts = (marker[:length] for length in range(len(marker), 1, -1))
    return history.removesuffix(next(filter(history.endswith, parts), ""))


def _turn_starts(
    chat_format: ChatFormat, history: str, system: str | None, tools: Tools
) -> Iterator[int]:
    """Yields where the user's text begins in each turn. A cut from one to another drops turns."""
    head = _head(chat_format, history, system, tools)
    # Raw turns leave no trace, so sentences are cut instead.
    if isinstance(chat_format, RawFormat):
        head, marker = head or 0, _SENTENCE_END
    elif before := chat_format.marker_patterns()[0]:
        if chat_format.images and before.endswith("\\ "):
            picture = re.escape(chat_format.images.format.placeholder)
            before = before.removesuffix("\\ ") + f"(?= |{picture})"
        marker = re.compile(before)
    else:
        return
    if head is not None:
        yield head
    for found in marker.finditer(history, head or 0):
        check_deadline()
        yield found.end()


def _head(chat_format: ChatFormat, history: str, system: str | None, tools: Tools) -> int | None:
    """Returns where the system part and the first user's marker end, or None if that is unknown.

    The two are found together, since some formats do not separate them.
    """
    if system or tools:
        head = _before_user(chat_format, system, tools)
        if history.startswith(head):
            return len(head)
    # Otherwise only turn 0 carried the system text.
    if isinstance(chat_format, NamedFormat):
        return _named_head(chat_format, history)
    return _jinja_head(chat_format, history) if isinstance(chat_format, JinjaFormat) else None


def _before_user(chat_format: ChatFormat, system: str | None, tools: Tools = None) -> str:
    """Returns a first turn up to the user's text.

    A last space counts as part of that text for a model that sees, since a template may leave it
    out before a picture.
    """
    head = chat_format.first_turn(system, USER, tools).partition(USER)[0]
    return head.removesuffix(" ") if chat_format.images else head


def _named_head(chat_format: NamedFormat, history: str) -> int | None:
    """Finds the head in a named format, whose system part may begin just as a user's turn does."""
    if not chat_format.template.system:
        return None
    before, _, after = chat_format.system_part(ANSWER).partition(ANSWER)
    start = history.find(before, 0, len(before) + 32)  # A BOS may come first.
    if not before or start < 0:
        return None
    ending = history.find(after, start + len(before))
    found = re.compile(chat_format.marker_patterns()[0]).match(history, ending + len(after))
    return found.end() if found and ending >= 0 else None


def _jinja_head(chat_format: JinjaFormat, history: str) -> int | None:
    """Finds the head by the template's markers, or else spares a turn that may hold system text."""
    before, _, after = _before_user(chat_format, ANSWER).partition(ANSWER)
    if not history.startswith(before):
        return None
    ending = history.find(after, len(before))
    if _marks_system(chat_format):
        return ending + len(after) if ending >= 0 else None
    # In templates like Gemma's, only a blank line parts the system text from the user's first
    # words.
    turn_ends = history.find(chat_format.around_user[-1], len(before))
    if not 0 <= ending < turn_ends:
        return None
    second_turn = re.compile(chat_format.marker_patterns()[0]).search(history, turn_ends)
    return second_turn.end() if second_turn else len(history)


def _spared_paragraphs(chat_format: ChatFormat, history: str, head: int) -> list[int]:
    """Returns where each paragraph but the last ends in a first turn that is part of the head."""
    if not isinstance(chat_format, JinjaFormat):
        return []
    turn_ends = history.find(chat_format.around_user[-1], 0, head)
    if turn_ends < 0 or _marks_system(chat_format):
        return []
    blank_lines = re.compile("\n\n").finditer(history, 0, turn_ends)
    return [found.end() for found in islice(blank_lines, _MOST_PARAGRAPHS)]


def _marks_system(chat_format: JinjaFormat) -> bool:
    """Returns whether the template opens system text otherwise than it opens a user's text."""
    before = chat_format.first_turn(ANSWER, USER).partition(ANSWER)[0]
    return not chat_format.first_turn(None, USER).startswith(before)
