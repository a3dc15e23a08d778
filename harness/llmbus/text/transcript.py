"""The tokens and text of one output so far, which `worker/generate/turns.py` extends."""

from bisect import bisect_left, bisect_right

from llmbus.text.codec import Codec
from llmbus.text.detokenizer import IncrementalDetokenizer
from llmbus.text.truncation import Prompt


class Transcript:
    """The prompt, and all that the model has written or we have added behind it.

    The tokens of one job are a segment. The current segment can be cut back, so that a constrained
    job can write part of it again.
    """

    def __init__(self, codec: Codec, prompt: Prompt, *, continues_prompt: bool) -> None:
        self._codec = codec
        self._continues_prompt = continues_prompt
        self.tokens = list(prompt.ids)
        self._text = prompt.text
        self._begin_segment()

    def text(self, length: int | None = None) -> str:
        """Returns all the text, up to `length` characters of the current segment.

        A control token that the model spelled out of plain tokens is escaped, so that it stays
        text.
        """
        own = set(self.tokens[self._start :])
        return self._text + self._codec.escape("".join(self._pieces)[:length], keep=own)

    def push(self, token: int, *, silent: bool = False) -> str:
        """Appends a token from the model, and returns the text that it adds."""
        piece = "" if silent else self._detokenizer.push(token)
        self.tokens.append(token)
        self._pieces.append(piece)
        self._ends.append(self._ends[-1] + len(piece))
        return piece

    def begins_a_word(self, token: int, piece: str) -> bool:
        """Returns whether `piece` begins with the space that SentencePiece puts before a word.

        At the start of a reply, that space is no part of the text.
        """
        return piece.startswith(" ") and self._codec.tokenizer.decode([token]) == piece[1:]

    def end_segment(self, length: int) -> None:
        """Ends the segment. It keeps all its tokens, but only `length` characters of its text."""
        self._text = self.text(length)
        self._begin_segment()

    def cut(self, length: int) -> int:
        """Ends the segment after `length` characters. Returns how many tokens are wholly gone."""
        whole = bisect_left(self._ends, self._ends[bisect_right(self._ends, length) - 1])
        part = "".join(self._pieces)[self._ends[whole] : length]
        gone = len(self._pieces) - bisect_left(self._ends, length)
        self._text = self.text(length)
        del self.tokens[self._start + whole :]
        self.tokens += self._codec.encode(self._codec.escape(part), continues=True) if part else []
        self._begin_segment()
        return gone

    def append(self, text: str) -> None:
        """Appends text of our own, between two segments."""
        if text:
            self._text += text
            self.tokens += self._codec.encode(text, continues=True)
            self._begin_segment()

    def _begin_segment(self) -> None:
        context = self.tokens if self._continues_prompt else []
        self._detokenizer = IncrementalDetokenizer(self._codec.tokenizer, context)
        self._start = len(self.tokens)
        self._pieces: list[str] = []
        self._ends = [0]  # Item n is the length of the segment's text after n tokens.
