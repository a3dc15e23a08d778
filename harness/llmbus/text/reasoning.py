"""How a model marks its thinking off from its answer."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from llmbus.text.markup import ANSWER, TAG, THOUGHT, any_of


class Place(Enum):
    """Where in its turn the model is when it begins to write."""

    BEFORE = auto()  # it may think
    INSIDE = auto()
    AFTER = auto()  # it may answer or call
    ANSWERING = auto()


@dataclass(frozen=True)
class Thinking:
    open: str
    close: str
    before_close: str = ""
    after_close: str = ""
    labels: tuple[str, ...] = ()  # one of these begins an answer; we write the first
    breaks: tuple[str, ...] = ()  # these end an answer, and the turn may go on

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, self.close, *self.labels, *self.breaks

    @property
    def ending(self) -> str:
        return self.before_close + self.close + self.after_close

    def place(self, prompt: str) -> Place:
        """Only the very end counts, since that is the template's and never a user's."""
        end = prompt.rstrip()
        if end.endswith(self.open):
            return Place.INSIDE
        closes = () if self.close in self.breaks else (self.close,)  # or it ends any message
        return Place.AFTER if end.endswith((*closes, *self.labels)) else Place.BEFORE

    def way_out(self, prompt: str) -> str:
        """What must follow `prompt` before a call can."""
        if self.place(prompt) is Place.INSIDE:
            return self.ending
        return self.after_close if prompt.endswith(self.close) else ""

    def way_to_answer(self, prompt: str) -> str:
        if not self.labels or prompt.rstrip().endswith(self.labels):
            return self.way_out(prompt)
        return self.way_out(prompt) + self.labels[0]

    def without_markers(self, text: str) -> str:
        """What follows an empty block, and any other markers that `text` begins with."""
        return re.sub(rf"\A(?:\s*(?:{any_of(self.markers)}))+", "", text)


def _in_messages(opening: str, end: str, start: str, *labels: str) -> Thinking:
    """For a turn that is a series of messages, of which thinking is one kind."""
    return Thinking(opening, end, after_close=start, labels=labels, breaks=(end, start.strip()))


# Those that are more than a pair of tags, or that some templates never write for themselves.
KNOWN = (
    Thinking(  # Granite 3
        "<think>", "</think>", labels=("<response>",), breaks=("</response>",)
    ),
    Thinking("<think>", "</think>", "\n", "\n\n"),
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    Thinking("<|channel>thought", "<channel|>", "\n"),  # Gemma 4
    Thinking("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    *(
        Thinking(  # Cohere
            "<|START_THINKING|>",
            "<|END_THINKING|>",
            labels=(f"<|START_{answer}|>",),
            breaks=(f"<|END_{answer}|>",),
        )
        for answer in ("TEXT", "RESPONSE")
    ),
    Thinking(  # Apriel
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        breaks=("[END FINAL RESPONSE]",),
    ),
    Thinking(  # Kimi K3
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


def find_thinking(markup: str, sample: str, declared: Thinking | None = None) -> Thinking | None:
    """`sample` is the template's rendering of a turn with a THOUGHT and an ANSWER."""
    if THOUGHT in sample:
        proven = (each for each in _candidates(sample, declared) if _explains(each, markup, sample))
        found = next(proven, None)
    else:
        found = declared or next((each for each in KNOWN if _is_mentioned(each, markup)), None)
    return found and _padded(found, sample)


def _candidates(sample: str, declared: Thinking | None) -> Iterator[Thinking]:
    yield from filter(None, [declared])
    yield from KNOWN
    if pair := re.search(rf"({TAG.pattern})\s*{THOUGHT}\s*({TAG.pattern})", sample):
        yield Thinking(pair[1], pair[2])


def _explains(thinking: Thinking, markup: str, sample: str) -> bool:
    before, _, rest = sample.partition(THOUGHT)
    between = rest.partition(ANSWER)[0].strip()
    return (
        (before.rstrip().endswith(thinking.open) or thinking.open in markup)
        and between.startswith(thinking.close)
        and between.endswith(thinking.labels or "")
        and not thinking.without_markers(between)
    )


def _is_mentioned(thinking: Thinking, markup: str) -> bool:
    # A template that only cuts old thoughts off has no need of the opening tag.
    marked = thinking.open in markup or (thinking.close[:2] == "</" and thinking.close in markup)
    return marked and all(label in markup for label in thinking.labels[:1])


def _padded(thinking: Thinking, sample: str) -> Thinking:
    """With the white space that the template puts around the closing marker."""
    if found := re.search(rf"(\s*){re.escape(thinking.close)}(\s*){ANSWER}", sample):
        return replace(thinking, before_close=found[1], after_close=found[2])
    return thinking
