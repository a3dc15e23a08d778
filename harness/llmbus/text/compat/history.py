"""Adds turns to a `history`, and finds where its old turns can be cut, for `prompter.py`.

A history is a whole conversation as one rendered string, which the client sends back with each
request. Its turns can only be found again by the format's markers.
"""

import re
from array import array
from collections.abc import Callable, Iterator
from itertools import takewhile

from llmbus.cpu_pools import checkpoint
from llmbus.text.compat.formats import NamedFormat, RawFormat
from llmbus.text.formats import ChatFormat, JinjaFormat, Messages, Tools
from llmbus.text.markup import ANSWER, TAG, USER
from llmbus.text.truncation import Rendering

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

    def without(turns: int) -> str:
        return whole[: starts[0]] + whole[starts[turns] :] if turns else whole

    return Rendering(max(0, len(starts) - 1), without)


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
        marker = re.compile(before)
    else:
        return
    if head is not None:
        yield head
    for found in marker.finditer(history, head or 0):
        checkpoint()
        yield found.end()


def _head(chat_format: ChatFormat, history: str, system: str | None, tools: Tools) -> int | None:
    """Returns where the system part and the first user's marker end, or None if that is unknown.

    The two are found together, since some formats do not separate them.
    """
    if system or tools:
        head = chat_format.first_turn(system, USER, tools).partition(USER)[0]
        if history.startswith(head):
            return len(head)
    # Otherwise only turn 0 carried the system text.
    if isinstance(chat_format, NamedFormat):
        return _named_head(chat_format, history)
    return _jinja_head(chat_format, history) if isinstance(chat_format, JinjaFormat) else None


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
    before, _, after = chat_format.first_turn(ANSWER, USER).partition(USER)[0].partition(ANSWER)
    if not history.startswith(before):
        return None
    ending = history.find(after, len(before))
    if not chat_format.first_turn(None, USER).startswith(before):
        return ending + len(after) if ending >= 0 else None
    # In templates like Gemma's, only a blank line parts the system text from the user's first
    # words.
    turn_ends = history.find(chat_format.around_user[-1], len(before))
    if not 0 <= ending < turn_ends:
        return None
    second_turn = re.compile(chat_format.marker_patterns()[0]).search(history, turn_ends)
    return second_turn.end() if second_turn else len(history)
