"""Reads one stretch of the model's output as events: reasoning, text and calls.

    START --open--> REASONING --close--> START --text--> ANSWER --opener--> CALLS

The events, once joined, do not depend on how the output is cut into pieces.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from llmbus.protocol.schemas import Schema
from llmbus.text.detokenizer import Scanner
from llmbus.text.dialects.dialect import Call, Dialect
from llmbus.text.markup import TAG
from llmbus.text.reasoning import Place, Thinking


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class BadCall:
    problem: str


Event = Text | Reasoning | Call | BadCall


class Phase(Enum):
    START = auto()  # of a message: white space waits until it is known what follows
    REASONING = auto()
    ANSWER = auto()
    CALLS = auto()


@dataclass(frozen=True)
class Rules:
    stop_words: Collection[str] = ()
    thinking: Thinking | None = None
    inline: bool = False  # thinking is text, markers and all
    dialect: Dialect | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    pause_at: Collection[Phase] = ()  # the answer or the calls, if a constraint is to write them


class OutputParser:
    def __init__(
        self,
        rules: Rules,
        place: Place = Place.ANSWERING,
        *,
        opened: str | None = None,  # calls have begun already, with this text
    ) -> None:
        self._rules = rules
        self._openers: Collection[str] = ()
        if dialect := rules.dialect:
            self._openers = (
                dialect.sure_openers(rules.schemas) if rules.pause_at else dialect.openers
            )
        self._events: list[Event] = []
        self._held = ""  # at the start: what may become a marker
        self._space: list[str] = []
        self._calls = [opened or ""]
        self._after_thinking = place is Place.AFTER
        self._has_thought = False

        self.length = 0  # of the text that has been read for good
        self.kept = 0  # how much of it stays, if the reader pauses
        self.paused: Phase | None = None
        self.stop_word: str | None = None

        needs_start = (rules.thinking and not rules.inline) or rules.pause_at
        if opened is not None:
            self._enter(Phase.CALLS)
        elif place is Place.INSIDE:
            self._enter(Phase.REASONING)
        elif place is not Place.ANSWERING and (needs_start or (dialect and dialect.anchored)):
            self._enter(Phase.START)
        else:
            self._enter(Phase.ANSWER)

    @property
    def done(self) -> bool:
        return self.paused is not None or self.stop_word is not None

    def feed(self, text: str) -> list[Event]:
        self._read(text, more=True)
        return self._take_events()

    def finish(self, *, whole: bool = True) -> list[Event]:
        """What was held back; and the calls, unless a limit has cut them."""
        if not whole and TAG.match(self._held) and self._held not in self._markers:
            self._held = ""  # the first tokens of a marker
        self._read("", more=False)
        if self.phase is Phase.START and not self.done:
            self._read(self._begin_answer(""), more=False)
        if not self.done:
            self._pass_on(self._scanner.flush())
        awaited = self.phase is Phase.ANSWER and Phase.ANSWER in self._rules.pause_at
        if awaited and not self.done:
            self.paused = Phase.ANSWER
        if self.phase is Phase.CALLS and (dialect := self._rules.dialect):
            self._events += self._read_calls(dialect, whole=whole)
        return self._take_events()

    def _read_calls(self, dialect: Dialect, *, whole: bool) -> Sequence[Event]:
        text, schemas = "".join(self._calls), self._rules.schemas
        if not whole:  # an answer in JSON can begin like a call
            sure = dialect.sure_openers(schemas)
            may_be_call = any(text.startswith(each) or each.startswith(text) for each in sure)
            is_answer = text.startswith(dialect.openers) and not may_be_call
            return [self._held_answer(text)] if is_answer else []
        try:
            calls, prose = dialect.read(text, schemas)
        except ValueError as error:
            return [BadCall(str(error))]
        return [self._held_answer(prose)] if prose else calls

    def _held_answer(self, text: str) -> Text:
        """Text that began like a call has passed the stop words by, so they apply to it now."""
        before, stop_word, after = Scanner(self._rules.stop_words).push(text)
        if stop_word is None:
            return Text(text)
        self.stop_word, self.length = stop_word, self.length - len(after)
        return Text(before)

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _read(self, text: str, *, more: bool) -> None:
        while not self.done and (text or (self._held and not more)):
            if self.phase is Phase.START:
                text = self._read_start(text, more=more)
                continue
            before, marker, text = self._scanner.push(text)
            self._pass_on(before)
            if marker is not None and not self.done:
                self._meet(marker)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._markers = self._markers_in(phase)
        self._scanner = Scanner(self._markers)

    def _markers_in(self, phase: Phase) -> list[str]:
        rules = self._rules
        thinking, dialect = rules.thinking, rules.dialect
        if phase is Phase.CALLS:  # a user's stop word must not cut a call in two
            return [*dialect.closers] if dialect else []
        if phase is Phase.REASONING and thinking:  # it may open a block that the prompt has opened
            return [thinking.close, *(rules.stop_words if rules.inline else [thinking.open])]
        if phase is Phase.START:
            return [*self._openers, *(thinking.markers if thinking and not rules.inline else ())]
        markers = [] if Phase.ANSWER in rules.pause_at else [*rules.stop_words]
        if dialect and not dialect.anchored:
            markers += [*self._openers, *dialect.labels]
        if thinking:
            markers += [thinking.open] if rules.inline else thinking.breaks
        return markers

    def _read_start(self, text: str, *, more: bool) -> str:
        """Returns what is left to read. Of the markers that fit, the longest counts."""
        text, self._held = self._held + text, ""
        body = text.lstrip()
        self._space.append(text[: len(text) - len(body)])
        if not body or (more and any(m.startswith(body) and m != body for m in self._markers)):
            self._held = body
            return ""
        marker = max(filter(body.startswith, self._markers), key=len, default=None)
        if marker is None:
            return self._begin_answer(body)
        self.length += len(self._take_space())
        if marker in self._openers:
            self.kept = self.length
        self._meet(marker)
        return body[len(marker) :]

    def _begin_answer(self, body: str) -> str:
        space = self._take_space()
        if self._after_thinking and not self._rules.inline:  # all but the first line's indent
            indent = space.rpartition("\n")[2] if body and "\n" in space else ""
            self.length += len(space) - len(indent)
            space = indent
        self._enter(Phase.ANSWER)
        return space + body

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def _pass_on(self, text: str) -> None:
        if not text:
            return
        if self.phase is Phase.ANSWER and Phase.ANSWER in self._rules.pause_at:
            self.paused = Phase.ANSWER
            return
        self.length += len(text)
        if self.phase is Phase.CALLS:
            self._calls.append(text)
        elif self.phase is Phase.REASONING and not self._rules.inline:
            self._think(text)
        else:
            self._events.append(Text(text))
            self.kept = self.length

    def _think(self, text: str) -> None:
        """White space is passed on only between thoughts."""
        words = text.rstrip()
        if words:
            thought = self._take_space() + words
            self._events.append(Reasoning(thought if self._has_thought else thought.lstrip()))
            self._has_thought = True
        self._space.append(text[len(words) :])

    def _meet(self, marker: str) -> None:
        rules, phase, thinking = self._rules, self.phase, self._rules.thinking
        opens_calls = phase in (Phase.START, Phase.ANSWER) and marker in self._openers
        if opens_calls and Phase.CALLS in rules.pause_at:
            self.paused = Phase.CALLS
            return
        self.length += len(marker)
        if opens_calls:
            self._calls = [marker]
            self._enter(Phase.CALLS)
        elif phase is Phase.CALLS or (marker in rules.stop_words and self._stops(marker)):
            self._calls.append(marker)
            self.stop_word = marker
        elif thinking and marker in thinking.markers:
            self._meet_thinking(marker, thinking)

    def _stops(self, marker: str) -> bool:
        """A stop word that is also a marker of thinking stops only where thinking is text."""
        thinking = self._rules.thinking
        return self._rules.inline or not thinking or marker not in thinking.markers

    def _meet_thinking(self, marker: str, thinking: Thinking) -> None:
        self._space = []
        if self._rules.inline:
            self._events.append(Text(marker))
            self.kept = self.length
            self._enter(Phase.REASONING if marker == thinking.open else Phase.ANSWER)
        elif marker == thinking.open:
            if self._has_thought:
                self._space = ["\n\n"]
            self._enter(Phase.REASONING)
        elif marker in thinking.labels:
            self._enter(Phase.ANSWER)
        else:
            self.kept, self._after_thinking = self.length, True
            self._enter(Phase.START)
