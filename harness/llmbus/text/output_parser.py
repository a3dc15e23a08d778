"""Parses the text of one job into events (reasoning, text and calls) for `generate/turns.py`.

    START --open--> REASONING --close--> START --text--> ANSWER --opener--> CALLS

The events, once joined, do not depend on how the output is cut into pieces.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import groupby

from msgspec import Struct

from llmbus.protocol.schemas import Schema
from llmbus.text.control_tokens import NO_CONTROLS, ControlTokens
from llmbus.text.detokenizer import MarkerScanner
from llmbus.text.dialects.dialect import Call, Dialect
from llmbus.text.markup import TAG
from llmbus.text.reasoning import ThinkingMarkers, ThinkingPlace


class Text(Struct, frozen=True, gc=False):
    text: str


class Reasoning(Struct, frozen=True, gc=False):
    text: str


@dataclass(frozen=True)
class BadCall:
    """The model began a call that cannot be parsed. `problem` is sent back to it as the result."""

    problem: str


Event = Text | Reasoning | Call | BadCall


def joined(events: list[Event]) -> list[Event]:
    """Returns the events with each run of text, or of reasoning, as one."""
    if len(events) < 2:
        return events
    result: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is Text or kind is Reasoning:
            result.append(kind("".join([each.text for each in run])))  # type: ignore[union-attr]
        else:
            result += run
    return result


class Phase(Enum):
    """The part of a turn that the parser is in."""

    START = auto()  # At the start of a message, white space waits until it is known what follows.
    REASONING = auto()
    ANSWER = auto()
    CALLS = auto()


@dataclass(frozen=True)
class ParserRules:
    """The markers that the parser looks for in one request's output."""

    stop_words: Collection[str] = ()
    thinking: ThinkingMarkers | None = None
    inline: bool = False  # If true, thinking is passed on as text, with its markers.
    dialect: Dialect | None = None
    schemas: Mapping[str, Schema] = field(default_factory=dict)
    # The parser pauses where one of these phases begins, so that a constrained job can write it.
    pause_at: Collection[Phase] = ()
    # At the start of a message, one of these begins a call whose tags the model has left out.
    bare_openers: Collection[str] = ()
    controls: ControlTokens = NO_CONTROLS
    skips_controls: bool = True  # If true, one that is no marker where it stands is left out.


class OutputParser:
    """A streaming parser for one job. It is `done` at a stop word, or when it has paused."""

    def __init__(
        self,
        rules: ParserRules,
        place: ThinkingPlace = ThinkingPlace.ANSWERING,
        *,
        opened: str | None = None,  # If this is given, calls have already begun with this text.
    ) -> None:
        self._rules = rules
        self._controls = rules.controls
        self._stop_words = [form for w in rules.stop_words for form in rules.controls.forms_of(w)]
        self._openers: Collection[str] = ()
        # At the start of a message, each key stands for its value: a marker, or a call's beginning.
        self._starts = {opener: opener for opener in rules.bare_openers}
        if dialect := rules.dialect and rules.dialect.offering(rules.schemas):
            self._rules = replace(rules, dialect=dialect)
            self._starts |= dialect.starts
            self._openers = (
                dialect.sure_openers(rules.schemas) if rules.pause_at else dialect.openers
            )
        self._events: list[Event] = []
        self._held = ""  # In START, this is text that may yet become a marker.
        self._space: list[str] = []
        self._calls = [self._controls.disguise_marker(opened or "")]
        self._after_thinking = place is ThinkingPlace.AFTER
        self._has_thought = False
        self._may_skip = False  # If true, a call may still come in place of the open thinking.

        self.length = 0  # This many characters have been consumed for good.
        self.kept = 0  # This many of them stay in the transcript if the parser pauses.
        self.paused: Phase | None = None
        self.stop_word: str | None = None

        needs_start = (rules.thinking and not rules.inline) or rules.pause_at or self._starts
        if opened is not None:
            self._enter(Phase.CALLS)
        elif place is ThinkingPlace.INSIDE:
            self._enter(Phase.REASONING)
            if dialect and dialect.skips_thinking:
                self._markers = list(map(self._controls.disguise_marker, self._openers))
                self._may_skip = True
        elif place is not ThinkingPlace.ANSWERING and (
            needs_start or (dialect and dialect.anchored)
        ):
            self._enter(Phase.START)
        else:
            self._enter(Phase.ANSWER)

    @property
    def done(self) -> bool:
        return self.paused is not None or self.stop_word is not None

    def feed(self, text: str, token: int | None = None) -> list[Event]:
        """Returns the events for the `text` that `token` added to the output."""
        text = self._controls.disguise_piece(text, token)
        if self._passes_text and self._scanner.passes(text) and not self.done:  # Most tokens do.
            self.length = self.kept = self.length + len(text)
            return [Text(self._visible(text))]
        self._read(text, more=True)
        return self._take_events()

    def finish(self, *, whole: bool = True) -> list[Event]:
        """Returns the events for the text that was held back, and for any calls.

        `whole` is false if a token limit cut the output short, and then no call is returned.
        """
        is_tag = TAG.match(self._controls.restore(self._held))
        if not whole and is_tag and self._held not in self._markers:
            self._held = ""  # The limit fell inside a marker.
        self._read("", more=False)
        if self._may_skip:
            self._read(self._begin_thought(""), more=False)
        if self.phase is Phase.START and not self.done:
            self._read(self._begin_answer(""), more=False)
        if not self.done:
            self._on_text(self._scanner.flush())
        awaited = self.phase is Phase.ANSWER and Phase.ANSWER in self._rules.pause_at
        if awaited and not self.done:
            self.paused = Phase.ANSWER
        if self.phase is Phase.CALLS and (dialect := self._rules.dialect):
            self._events += self._read_calls(dialect, whole=whole)
        return self._take_events()

    def _read_calls(self, dialect: Dialect, *, whole: bool) -> Sequence[Event]:
        text, schemas = self._controls.escape_spelled("".join(self._calls)), self._rules.schemas
        if not whole:  # An answer in JSON can begin like a call.
            sure = dialect.sure_openers(schemas)
            may_be_call = any(text.startswith(each) or each.startswith(text) for each in sure)
            is_answer = text.startswith(dialect.openers) and not may_be_call
            return [self._held_answer(text)] if is_answer else []
        try:
            calls, prose = dialect.read(text, schemas)
        except ValueError as error:
            return [BadCall(str(error))]
        if prose:
            return [self._held_answer(prose)]
        return [replace(call, arguments=self._controls.unescape(call.arguments)) for call in calls]

    def _held_answer(self, text: str) -> Text:
        """Returns text that only began like a call, cut at any stop word that it slipped past."""
        text = self._controls.unescape(self._controls.disguise_marker(text))
        before, stop_word, after = MarkerScanner(self._stop_words).push(text)
        if stop_word is None:
            return Text(self._visible(text))
        self.stop_word, self.length = self._controls.restore(stop_word), self.length - len(after)
        return Text(self._visible(before))

    def _visible(self, text: str) -> str:
        controls = self._controls
        return controls.drop(text) if self._rules.skips_controls else controls.restore(text)

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _read(self, text: str, *, more: bool) -> None:
        while not self.done and (text or (self._held and not more)):
            if self.phase is Phase.START or self._may_skip:
                text = self._read_start(text, more=more)
                continue
            before, marker, text = self._scanner.push(text)
            self._on_text(before)
            if marker is None or self.done:
                continue
            if marker in self._markers:
                self._on_marker(self._controls.restore(marker))
            else:  # This is only a stop word, even if it spells a marker.
                self.length += len(marker)
                self.stop_word = self._controls.restore(marker)

    def _enter(self, phase: Phase) -> None:
        self.phase, self._may_skip = phase, False
        self._markers = list(map(self._controls.disguise_marker, self._markers_in(phase)))
        stop_words = self._stop_words if self._stops_in(phase) else []
        self._scanner = MarkerScanner(self._markers + stop_words)
        self._passes_text = phase is Phase.ANSWER and phase not in self._rules.pause_at

    def _markers_in(self, phase: Phase) -> list[str]:
        rules = self._rules
        thinking, dialect = rules.thinking, rules.dialect
        if phase is Phase.CALLS:
            return [*dialect.closers] if dialect else []
        # The model may open a block that the prompt has already opened.
        if phase is Phase.REASONING and thinking:
            return [thinking.close] if rules.inline else [thinking.close, thinking.open]
        if phase is Phase.START:
            markers = [*thinking.markers] if thinking and not rules.inline else []
            return [*self._openers, *self._starts, *markers]
        markers = [*self._openers, *dialect.labels] if dialect and not dialect.anchored else []
        if thinking:
            markers += [thinking.open] if rules.inline else thinking.breaks
        return markers

    def _stops_in(self, phase: Phase) -> bool:
        """Returns whether stop words count. They act only on text, and never cut a call in two."""
        if phase is Phase.REASONING:
            return self._rules.inline
        return phase is Phase.ANSWER and Phase.ANSWER not in self._rules.pause_at

    def _read_start(self, text: str, *, more: bool) -> str:
        """Decides how a message begins, by the longest marker that fits.

        Returns the unread text.
        """
        text, self._held = self._held + text, ""
        body = text.lstrip()
        self._space.append(text[: len(text) - len(body)])
        if not body or (more and any(m.startswith(body) and m != body for m in self._markers)):
            self._held = body
            return ""
        marker = max(filter(body.startswith, self._markers), key=len, default=None)
        if marker is None:
            return self._begin_thought(body) if self._may_skip else self._begin_answer(body)
        marker = self._controls.restore(marker)
        self.length += len(self._take_space())
        whole = self._starts.get(marker, marker)
        if whole in self._openers or whole in self._rules.bare_openers:
            self.kept = self.length
            self._begin_calls(whole, len(marker))
        elif marker in self._starts:  # This is the label of an answer.
            self.length += len(marker)
            self._enter(Phase.ANSWER)
        else:
            self._on_marker(marker)
        return body[len(marker) :]

    def _begin_thought(self, body: str) -> str:
        self._enter(Phase.REASONING)
        return self._take_space() + body

    def _begin_calls(self, opener: str, written: int) -> None:
        """Pauses or enters the calls. The model has `written` so many characters of `opener`."""
        if Phase.CALLS in self._rules.pause_at:
            self._enter(Phase.ANSWER)  # Any thinking is over.
            self.paused = Phase.CALLS
            return
        self.length += written
        self._calls = [self._controls.disguise_marker(opener)]
        self._enter(Phase.CALLS)

    def _begin_answer(self, body: str) -> str:
        space = self._take_space()
        # White space after thinking is dropped, except for the first line's indent.
        if self._after_thinking and not self._rules.inline:
            indent = space.rpartition("\n")[2] if body and "\n" in space else ""
            self.length += len(space) - len(indent)
            space = indent
        self._enter(Phase.ANSWER)
        return space + body

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def _on_text(self, text: str) -> None:
        """Handles text that holds no marker, as the current phase demands."""
        if not text:
            return
        if self.phase is Phase.ANSWER and Phase.ANSWER in self._rules.pause_at:
            self.paused = Phase.ANSWER
            return
        self.length += len(text)
        if self.phase is Phase.CALLS:
            self._calls.append(text)
        elif self.phase is Phase.REASONING and not self._rules.inline:
            self._on_reasoning(self._visible(text))
        else:
            self._events.append(Text(self._visible(text)))
            self.kept = self.length

    def _on_reasoning(self, text: str) -> None:
        """Emits reasoning.

        White space is held until more follows, so that both ends are stripped.
        """
        words = text.rstrip()
        if words:
            thought = self._take_space() + words
            self._events.append(Reasoning(thought if self._has_thought else thought.lstrip()))
            self._has_thought = True
        self._space.append(text[len(words) :])

    def _on_marker(self, marker: str) -> None:
        rules, phase, thinking = self._rules, self.phase, self._rules.thinking
        if phase is Phase.ANSWER and marker in self._openers:
            self._begin_calls(marker, len(marker))
            return
        self.length += len(marker)
        if phase is Phase.CALLS or (marker in rules.stop_words and self._stops(marker)):
            self._calls.append(self._controls.disguise_marker(marker))
            self.stop_word = marker
        elif thinking and marker in thinking.markers:
            self._on_thinking_marker(marker, thinking)

    def _stops(self, marker: str) -> bool:
        """Returns whether a stop word counts.

        One that is a marker of thinking counts only inline.
        """
        thinking = self._rules.thinking
        return self._rules.inline or not thinking or marker not in thinking.markers

    def _on_thinking_marker(self, marker: str, thinking: ThinkingMarkers) -> None:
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
