"""The tokens of one output so far, and their text: what the model wrote, and what we add."""

from bisect import bisect_left, bisect_right

from llmbus.text.codec import Codec
from llmbus.text.detokenizer import IncrementalDecoder
from llmbus.text.truncation import Prompt


class Transcript:
    """The model writes in stretches. The one in progress can be cut back."""

    def __init__(self, codec: Codec, prompt: Prompt, *, continues_prompt: bool) -> None:
        self._codec = codec
        self._continues_prompt = continues_prompt
        self.tokens = list(prompt.ids)
        self._text = prompt.text
        self._begin_stretch()

    def text(self, length: int | None = None) -> str:
        """With `length` characters of this stretch. Control tokens that it spelled stay text."""
        own = set(self.tokens[self._start :])
        return self._text + self._codec.escape("".join(self._pieces)[:length], keep=own)

    def push(self, token: int, *, silent: bool = False) -> str:
        """The text that the model's token adds."""
        piece = "" if silent else self._decoder.push(token)
        self.tokens.append(token)
        self._pieces.append(piece)
        self._ends.append(self._ends[-1] + len(piece))
        return piece

    def end_stretch(self, length: int) -> None:
        """Its tokens stay, and `length` characters of its text."""
        self._text = self.text(length)
        self._begin_stretch()

    def cut(self, length: int) -> int:
        """Ends the stretch after `length` characters. Returns how many tokens are wholly gone."""
        whole = bisect_left(self._ends, self._ends[bisect_right(self._ends, length) - 1])
        part = "".join(self._pieces)[self._ends[whole] : length]
        gone = len(self._pieces) - bisect_left(self._ends, length)
        self._text = self.text(length)
        del self.tokens[self._start + whole :]
        self.tokens += self._codec.encode(self._codec.escape(part), continues=True) if part else []
        self._begin_stretch()
        return gone

    def append(self, text: str) -> None:
        """Adds text of our own, between two stretches."""
        if text:
            self._text += text
            self.tokens += self._codec.encode(text, continues=True)
            self._begin_stretch()

    def _begin_stretch(self) -> None:
        context = self.tokens if self._continues_prompt else []
        self._decoder = IncrementalDecoder(self._codec.tokenizer, context)
        self._start = len(self.tokens)
        self._pieces: list[str] = []
        self._ends = [0]  # the length of the text after each number of tokens
