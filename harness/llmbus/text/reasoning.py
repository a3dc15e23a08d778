"""The markers with which a model sets its thinking apart, and how they are found in a template.

`formats.py` finds them at start-up. The prompter writes them, and the output parser reads them.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from llmbus.text.markup import ANSWER, TAG, THOUGHT, any_of

# Thinking that merely stops in mid-sentence is often followed by a broken call, or by the call that
# was just answered. These words end it for the model. They are no part of the reply's reasoning.
ENOUGH_THOUGHT = "...\n\nThat is enough thinking, so I will go on from here."
ENOUGH_AFTER_RESULTS = "...\n\nI have the tool's response now, so I will go on from there."


class ThinkingPlace(Enum):
    """Where the model stands, relative to its thinking, when it begins to write."""

    BEFORE = auto()  # The model may still open its thinking.
    INSIDE = auto()  # Its thinking is open.
    AFTER = auto()  # Its thinking is closed, and it may answer or call.
    ANSWERING = auto()  # Its answer has begun.


@dataclass(frozen=True)
class ThinkingMarkers:
    """The markers around a model's thinking, such as `<think>` and `</think>`.

    `before_close` and `after_close` are what the template writes on either side of `close`, and
    `after_open` is what it writes before the first word of a thought.
    """

    open: str
    close: str
    before_close: str = ""
    after_close: str = ""
    labels: tuple[str, ...] = ()  # One of these begins an answer. We write the first.
    breaks: tuple[str, ...] = ()  # These end an answer, after which the turn may go on.
    after_open: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, self.close, *self.labels, *self.breaks

    @property
    def ending(self) -> str:
        return self.before_close + self.close + self.after_close

    def place(self, prompt: str) -> ThinkingPlace:
        """Returns where `prompt` leaves the model.

        Only the very end counts, since that is the template's text and never a user's.
        """
        end = prompt.rstrip()
        if end.endswith(self.open):
            return ThinkingPlace.INSIDE
        # A closing marker that ends every kind of message says nothing about thinking.
        closes = () if self.close in self.breaks else (self.close,)
        return (
            ThinkingPlace.AFTER if end.endswith((*closes, *self.labels)) else ThinkingPlace.BEFORE
        )

    def text_before_call(self, prompt: str) -> str:
        """Returns what must follow `prompt` to close any thinking, so that a call can begin."""
        if self.place(prompt) is ThinkingPlace.INSIDE:
            return self.ending
        return self.after_close if prompt.endswith(self.close) else ""

    def text_before_answer(self, prompt: str) -> str:
        """Returns what must follow `prompt` so that the answer can begin, with its label."""
        if not self.labels or prompt.rstrip().endswith(self.labels):
            return self.text_before_call(prompt)
        return self.text_before_call(prompt) + self.labels[0]

    def without_markers(self, text: str) -> str:
        """Returns `text` without its leading markers, such as those of an empty thinking block."""
        return re.sub(rf"\A(?:\s*(?:{any_of(self.markers)}))+", "", text)


def _in_messages(opening: str, end: str, start: str, *labels: str) -> ThinkingMarkers:
    """Returns the markers of a model whose turn is a series of messages, one of them thinking."""
    return ThinkingMarkers(
        opening, end, after_close=start, labels=labels, breaks=(end, start.strip())
    )


# These markers cannot be learned from a template: they are more than a pair of tags, or some
# templates never write them.
KNOWN = (
    ThinkingMarkers(  # Granite 3
        "<think>", "</think>", labels=("<response>",), breaks=("</response>",)
    ),
    ThinkingMarkers("<think>", "</think>", "\n", "\n\n", after_open="\n"),
    ThinkingMarkers("[THINK]", "[/THINK]"),  # Mistral
    ThinkingMarkers("<|channel>thought", "<channel|>", "\n", after_open="\n"),  # Gemma 4
    ThinkingMarkers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    *(
        ThinkingMarkers(  # Cohere
            "<|START_THINKING|>",
            "<|END_THINKING|>",
            labels=(f"<|START_{answer}|>",),
            breaks=(f"<|END_{answer}|>",),
        )
        for answer in ("TEXT", "RESPONSE")
    ),
    ThinkingMarkers(  # Apriel
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        breaks=("[END FINAL RESPONSE]",),
    ),
    ThinkingMarkers(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        labels=("<|open|>response<|sep|>",),
        breaks=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    _in_messages(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    _in_messages(  # Muse
        "to=self<|message|>", "<|eom|>", "<|start|>assistant ", "to=user<|message|>", "<|message|>"
    ),
    _in_messages("<|think|>", "<|end|>", "<|begin|>assistant", "<|content|>"),  # Solar
    _in_messages(  # Inkling
        "<|content_thinking|>", "<|end_message|>", "<|message_model|>", "<|content_text|>"
    ),
)


def find_thinking(
    markup: str, sample: str, thoughtless: str, declared: ThinkingMarkers | None = None
) -> ThinkingMarkers | None:
    """Returns the thinking markers of the template whose source is `markup`, if it has any.

    `sample` is the template's rendering of a turn with a THOUGHT and an ANSWER, and `thoughtless`
    is a prompt with thinking off. `declared` comes from the checkpoint's `response_template`.
    """
    if THOUGHT in sample:
        proven = (each for each in _candidates(sample, declared) if _explains(each, markup, sample))
        found = next(proven, None)
    else:
        found = declared or next((each for each in KNOWN if _is_mentioned(each, markup)), None)
    return found and _padded(found, sample, thoughtless)


def _candidates(sample: str, declared: ThinkingMarkers | None) -> Iterator[ThinkingMarkers]:
    yield from filter(None, [declared])
    yield from KNOWN
    if pair := re.search(rf"({TAG.pattern})\s*{THOUGHT}\s*({TAG.pattern})", sample):
        yield ThinkingMarkers(pair[1], pair[2])


def _explains(thinking: ThinkingMarkers, markup: str, sample: str) -> bool:
    """Returns whether these markers account for all that surrounds the THOUGHT in `sample`."""
    before, _, rest = sample.partition(THOUGHT)
    between = rest.partition(ANSWER)[0].strip()
    return (
        (before.rstrip().endswith(thinking.open) or thinking.open in markup)
        and between.startswith(thinking.close)
        and between.endswith(thinking.labels or "")
        and not thinking.without_markers(between)
    )


def _is_mentioned(thinking: ThinkingMarkers, markup: str) -> bool:
    # A template that only cuts old thoughts off has no need of the opening tag.
    marked = thinking.open in markup or (thinking.close[:2] == "</" and thinking.close in markup)
    return marked and all(label in markup for label in thinking.labels[:1])


def _padded(thinking: ThinkingMarkers, sample: str, thoughtless: str) -> ThinkingMarkers:
    """Returns the markers with the white space that the template puts around them."""
    if found := re.search(rf"{re.escape(thinking.open)}(\s*){THOUGHT}", sample):
        thinking = replace(thinking, after_open=found[1])
    if found := re.search(rf"(\s*){re.escape(thinking.close)}(\s*){ANSWER}", sample):
        return replace(thinking, before_close=found[1], after_close=found[2])
    if found := re.search(rf"{re.escape(thinking.close)}(\s+)\Z", thoughtless):
        return replace(thinking, after_close=found[1])
    return thinking
