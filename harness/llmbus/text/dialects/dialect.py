"""Defines `Dialect`, which writes and parses tool calls in one model's form.

A dialect is the markup around calls, together with a notation for their arguments.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llmbus.protocol.requests import MAX_DEPTH
from llmbus.protocol.schemas import Schema
from llmbus.protocol.values import deeper_than
from llmbus.text.dialects.arguments import typed
from llmbus.text.dialects.literals import ARGUMENTS_TOO_DEEP
from llmbus.text.dialects.notations import Json, Notation
from llmbus.text.dialects.patterns import fill, loose_pattern
from llmbus.text.dialects.tags import Frame
from llmbus.text.markup import TAG, any_of

MAX_CALLS = 16  # This limits one round.
Schemas = Mapping[str, Schema]  # This maps each function's name to the schema of its parameters.


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    spelling: str = ""  # This is the call as the model wrote it, which MOSS's results repeat.


@dataclass(frozen=True)
class Dialect:
    """The markup of a turn's calls, which has holes such as `{name}` (see `patterns.py`).

    A turn writes `first` and the first call's arguments, `then` and the arguments for each further
    call, and `last`.
    """

    name: str
    # From one of these on, the output is calls and not text. `offering` fills any `{name}` in them.
    openers: tuple[str, ...]
    first: str
    last: str = ""
    then: str | None = None  # This is None if a turn can hold only one call.
    notation: Notation = field(default_factory=Json)
    spellings: tuple[str, ...] = ()  # The model may write one of these in place of `first`.
    # If true, an opener is everyday text, and counts only at the start of a message.
    anchored: bool = False
    labels: tuple[str, ...] = ()  # These markers are left out of the answer's text.
    # These end the calls, in a dialect where the end of the turn does not.
    closers: tuple[str, ...] = ()
    # The prompt ends with this, so the model leaves it out of its first opener or label.
    prompted: str = ""
    # If true, the model may call at once in a thinking block that the prompt has opened.
    skips_thinking: bool = False

    @property
    def lead(self) -> str:
        """Returns the beginning of `first` that we write ourselves to make a model call."""
        opener = re.search(any_of(self.openers), self.first)
        lead = self.first[: opener.end()] if opener and not self.anchored else ""
        return lead.partition("{name}")[0]

    @property
    def head(self) -> str:
        """Returns the markup before a function's name, from its last tag on."""
        before = self.first.rpartition("{name}")[0]
        return before[max(0, before.rfind("<")) :].strip() or self.openers[0]

    @property
    def foot(self) -> str:
        """Returns the markup behind a call's arguments, up to the end of its first tag."""
        return self.last[: tag.end()] if (tag := TAG.search(self.last)) else self.last

    @property
    def starts(self) -> dict[str, str]:
        """Maps what the model writes of a marker that the prompt has begun to the whole marker."""
        markers = (*self.openers, *self.labels) if self.prompted else ()
        return {marker.removeprefix(self.prompted): marker for marker in markers}

    def offering(self, names: Collection[str]) -> Self:
        """Returns the dialect with the openers for calls to the functions `names`."""
        openers = (
            fill(opener, name=name)
            for opener in self.openers
            for name in (names if "{name}" in opener else [""])
        )
        return replace(self, openers=tuple(openers))

    def sure_openers(self, names: Collection[str]) -> tuple[str, ...]:
        """Returns the openers that can only begin a call to one of the functions `names`."""
        return self.openers

    def bare_openers(self, names: Collection[str]) -> list[str]:
        """Returns how a call to one of `names` begins if it can be read without its tags."""
        return []

    def write(self, calls: Sequence[Call]) -> str:
        if self.then is None and len(calls) > 1:
            return "\n".join(self.write([call]) for call in calls)
        heads = [self.first, *[self.then or ""] * len(calls)]
        written = (
            fill(head, name=call.name) + self.notation.write(call.arguments)
            for head, call in zip(heads, calls, strict=False)
        )
        return fill("".join(written) + self.last, id="call00000")

    def read(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Parses `text`, which begins with an opener, and converts the arguments to their types.

        Returns the calls, or else no calls and the text that turned out to be an answer. Raises
        ValueError with a message for the model.
        """
        calls, prose = self.parse(text, schemas)
        if len(calls) > MAX_CALLS:
            raise ValueError(f"make at most {MAX_CALLS} calls at once")
        # Prose after a real call is only the model's guess at the result.
        return [
            _checked(call, schemas.get(call.name, {})) for call in calls
        ], "" if calls else prose

    def parse(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Returns the calls and the prose in `text`, unchecked. Subclasses override this."""
        firsts = [self.first, *self.spellings]
        thens = [self.then, *self._respelled(self.then)] if self.then else []
        opener, calls = re.compile(any_of(self.openers)), list[Call]()

        def turns_over(start: int, end: int) -> bool:
            ending = loose_pattern(self.last).match(text, start)
            return bool(_match(thens, text, start) or (ending and opener.search(text, start, end)))

        position, heads = 0, firsts
        while len(calls) <= MAX_CALLS:
            if head := _match(heads, text, position):
                schema = schemas.get(head["name"], {})
                frame = Frame(schema, self.head, self.foot.strip(), not calls, turns_over)
                arguments, position = self.notation.read(text, head.end(), frame)
                calls.append(Call(head["name"], arguments))
                heads = thens
                continue
            ending = loose_pattern(self.last).match(text, position)
            if heads is firsts or not (ending or self._may_end(text[position:])):
                raise ValueError(f"a call must look like {self.write([EXAMPLE]).strip()}")
            again = opener.search(text, ending.end() if ending else position)
            if ending:
                self._check_prose(text[ending.end() : again.start() if again else None])
            if not again:
                break
            position, heads = again.start(), firsts
        return calls, ""

    def _check_prose(self, prose: str) -> None:
        """Refuses text behind a call that may be the rest of a string which held the call's end."""
        if isinstance(self.notation, Json):
            return
        words = "".join(prose.split())
        for marker in filter(None, [self.notation.end_of_text, "".join(self.last.split())]):
            if marker in words:
                raise ValueError(
                    f"a call has ended before {marker}; an argument cannot hold its end"
                )

    def _respelled(self, then: str) -> list[str]:
        return [then.removesuffix(self.first) + spelling for spelling in self.spellings]

    def _may_end(self, rest: str) -> bool:
        """Returns whether the turn ended within `last`, and surely after the arguments."""
        written, last = "".join(rest.split()), "".join(self.last.split())
        return last.startswith(written) and (bool(written) or isinstance(self.notation, Json))


EXAMPLE = Call("function_name", {"argument_name": "value"})


def _match(markups: Iterable[str], text: str, position: int) -> re.Match[str] | None:
    return next(
        filter(None, (loose_pattern(markup).match(text, position) for markup in markups)), None
    )


def _checked(call: Call, schema: Schema) -> Call:
    if deeper_than(call.arguments, MAX_DEPTH):
        raise ValueError(ARGUMENTS_TOO_DEEP)
    arguments = typed(call.arguments, schema, schema)
    # This refuses what no reply could carry: a NaN, or half a surrogate pair.
    json.dumps([call.name, arguments], ensure_ascii=False, allow_nan=False).encode()
    return replace(call, arguments=arguments)
