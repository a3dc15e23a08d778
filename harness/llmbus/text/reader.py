"""Reads one turn of the model's output: its text, its tool calls and where it stops."""

from collections.abc import Collection, Sequence

from llmbus.text.codec import Codec
from llmbus.text.decoding import IncrementalDecoder, Scanner
from llmbus.text.dialects import Dialect


class TurnReader:
    """Text is passed on until a stop word, or until a call opens; calls are kept in `calls`."""

    def __init__(
        self,
        codec: Codec,
        context: Sequence[int],
        stop_words: Collection[str],
        dialect: Dialect | None = None,
        *,
        opened: str | None = None,  # a call has begun already, with this text
    ) -> None:
        self._codec = codec
        self._decoder = IncrementalDecoder(codec.tokenizer.decode, context)
        self._dialect = dialect
        self._stop_words = stop_words
        markers = [*dialect.openers, *dialect.labels] if dialect else []
        self._scanner = Scanner([*stop_words, *markers] if opened is None else [])
        self._written: list[str] = []
        self._tokens: set[int] = set()
        self.calls = opened
        self.stop_word: str | None = None

    @property
    def written(self) -> str:
        """All that the model wrote, for the history: control tokens it only spelled stay text."""
        return self._codec.escape("".join(self._written), keep=self._tokens)

    def push(self, token: int) -> str:
        """The text to pass on. Once `stop_word` is set, the turn is over."""
        self._tokens.add(token)
        rest = self._decoder.push(token)
        passed = ""
        while rest and self.stop_word is None:
            text, marker, rest = self._scanner.push(rest)
            passed += self._take(text)
            if marker is not None:
                self._meet(marker)
        return passed

    def flush(self) -> str:
        """The text that was held back in case it began a marker."""
        return self._take(self._scanner.flush())

    def _take(self, text: str) -> str:
        self._written.append(text)
        if self.calls is None:
            return text
        self.calls += text
        return ""

    def _meet(self, marker: str) -> None:
        self._written.append(marker)
        dialect = self._dialect
        if dialect and self.calls is None and marker in dialect.openers:
            self.calls = marker
            # A user's stop word must not cut a call in two.
            self._scanner = Scanner([dialect.closer, "<eom>"] if dialect.closer else [])
        elif self.calls is not None or marker in self._stop_words:
            self.stop_word = marker
