"""`history`: a conversation as one string, to which turns are added and from which they are cut."""

import re
from array import array
from collections.abc import Callable, Iterator
from itertools import takewhile

from llmbus.cpu_pools import checkpoint
from llmbus.text.compat.formats import NamedFormat, RawFormat
from llmbus.text.formats import ChatFormat, Messages, OwnFormat, Tools
from llmbus.text.markup import ANSWER, TAG, USER
from llmbus.text.truncation import Rendering

_SENTENCE_END = re.compile(r"\n|[.!?。] ?")


def with_turn(
    chat_format: ChatFormat, history: str, turn: str, system: str | None, tools: Tools = None
) -> Rendering:
    if isinstance(chat_format, OwnFormat):
        history = _without_overlap(history, turn)
    whole = history + turn
    found = _turn_starts(chat_format, whole, system, tools)
    starts = array("i", takewhile(lambda start: start <= len(history), found))  # maybe millions
    own = next(_turn_starts(chat_format, turn, None, None), None) if turn else None
    if own is not None and len(history) + own not in starts[-1:]:
        starts.append(len(history) + own)
    if len(whole) in starts[-1:]:
        starts.pop()

    def without(turns: int) -> str:
        return whole[: starts[0]] + whole[starts[turns] :] if turns else whole

    return Rendering(max(0, len(starts) - 1), without)


def as_past_turn(
    chat_format: OwnFormat, prompt: str, turn: Messages, render: Callable[[Messages], str]
) -> str | None:
    """`prompt` and the model's `turn`, as the template writes them once another turn follows.

    That drops old thoughts, and whatever the prompt ended with to steer this turn alone.
    """
    before_text, after_text = chat_format.around_user[0], chat_format.around_user[-1]
    asked = {"role": "user", "content": USER}
    between = render([asked, *turn, asked]).partition(USER)[2].rpartition(USER)[0]
    if not (prompt.endswith(after_text) and between.endswith(before_text)):
        return None
    return prompt.removesuffix(after_text) + between.removesuffix(before_text)


def _without_overlap(history: str, turn: str) -> str:
    """A stored history may end in all or part of the marker that begins the next turn."""
    marker = found[0] if (found := TAG.match(turn)) else ""
    parts = (marker[:length] for length in range(len(marker), 1, -1))
    return history.removesuffix(next(filter(history.endswith, parts), ""))


def _turn_starts(
    chat_format: ChatFormat, history: str, system: str | None, tools: Tools
) -> Iterator[int]:
    """Where the user's text begins in each turn. Cutting from one to another drops turns."""
    head = _head(chat_format, history, system, tools)
    if isinstance(chat_format, RawFormat):  # turns leave no trace; sentences stand in for them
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
    """The end of the system part and first marker, which some formats run together."""
    if system or tools:
        head = chat_format.first_turn(system, USER, tools).partition(USER)[0]
        if history.startswith(head):
            return len(head)
    # Otherwise only turn 0 carried the system text.
    if isinstance(chat_format, NamedFormat):
        return _named_head(chat_format, history)
    return _own_head(chat_format, history) if isinstance(chat_format, OwnFormat) else None


def _named_head(chat_format: NamedFormat, history: str) -> int | None:
    """Some system parts begin just as a user's turn does."""
    if not chat_format.template.system:
        return None
    before, _, after = chat_format.system_part(ANSWER).partition(ANSWER)
    start = history.find(before, 0, len(before) + 32)  # a BOS may come first
    if not before or start < 0:
        return None
    ending = history.find(after, start + len(before))
    found = re.compile(chat_format.marker_patterns()[0]).match(history, ending + len(after))
    return found.end() if found and ending >= 0 else None


def _own_head(chat_format: OwnFormat, history: str) -> int | None:
    """Finds system text by the template's markers, or else spares a turn that may hold it."""
    before, _, after = chat_format.first_turn(ANSWER, USER).partition(USER)[0].partition(ANSWER)
    if not history.startswith(before):
        return None
    ending = history.find(after, len(before))
    if not chat_format.first_turn(None, USER).startswith(before):
        return ending + len(after) if ending >= 0 else None
    # As in Gemma's template, only a blank line parts it from the user's first words.
    turn_ends = history.find(chat_format.around_user[-1], len(before))
    if not 0 <= ending < turn_ends:
        return None
    second_turn = re.compile(chat_format.marker_patterns()[0]).search(history, turn_ends)
    return second_turn.end() if second_turn else len(history)
