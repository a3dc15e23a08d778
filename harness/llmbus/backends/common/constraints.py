"""Constrained decoding with llguidance: compiling a constraint, and following one."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from llmbus.lanes import background
from llmbus.protocol import RequestError
from llmbus.protocol.requests import ConstraintKind
from llmbus.protocol.schemas import STACK_BYTES, cannot_enforce
from llmbus.protocol.values import shorten

MASK_SECONDS = 0.5  # of processor time, for one token; most take well under a millisecond

# A cursor's cost is a running mean of its masks' times. A slow one's are made beside the model,
# and a very slow one's in a lane of their own.
_SLOW, _VERY_SLOW = 0.005, 0.025
_LANES = background(1), background(1)


class _ExactSpelling:
    """llguidance tokenizes the text that a grammar forces, and needs those very bytes back. A
    model's tokenizer may normalize them, or find a special token in them."""

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        ids = range(tokenizer.vocab_size)
        self.eos_token_id = tokenizer.eos_token
        self.tokens = [tokenizer.decode_bytes([token]) for token in ids]
        self.special_token_ids = list(filter(tokenizer.is_special_token, ids))

    def __call__(self, text: bytes) -> list[int]:
        tokenizer = self._tokenizer
        ids = tokenizer.tokenize_bytes(text)
        if tokenizer.decode_bytes(ids) == text and not any(map(tokenizer.is_special_token, ids)):
            return ids
        return tokenizer.greedy_tokenize(text.decode())


def _exact(tokenizer: LLTokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ExactSpelling(tokenizer)), eos_token=tokenizer.eos_tokens)


class Compiler:
    def __init__(self, make_tokenizer: Callable[[], LLTokenizer]) -> None:
        self._make_tokenizer = make_tokenizer
        threading.stack_size(STACK_BYTES)  # for the threads that are started from here on

    def __call__(self, kind: ConstraintKind, source: str) -> "Grammar":
        """`source` is from `tools.grammars`."""
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        began = time.thread_time()
        matcher.compute_bitmask()  # some faults show only now; it also warms the lexer
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise cannot_enforce(kind, problem)
        cost = min(time.thread_time() - began, 2 * _SLOW)
        return Grammar(source, matcher, self._tokenizer.eos_tokens, cost)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            return _exact(self._make_tokenizer())
        except (ValueError, AttributeError) as error:
            problem = f"constraints do not work with this model's tokenizer: {error}"
            raise RequestError("unsupported", shorten(problem, 300)) from None


class Grammar:
    """A compiled constraint, shared by all the requests that use it."""

    def __init__(
        self, source: str, matcher: LLMatcher, eos_ids: Sequence[int], cost: float
    ) -> None:
        self.source = source
        self.eos_ids = list(eos_ids)
        self.cost = cost  # of its latest cursor, which the next one starts from
        self._matcher = matcher

    def follow(self, generated: Sequence[int], stop_ids: Collection[int]) -> "Cursor":
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(generated))
        return Cursor(self, matcher, list(stop_ids))


class Cursor:
    """One sequence's place in a grammar."""

    def __init__(self, grammar: Grammar, matcher: LLMatcher, stop_ids: list[int]) -> None:
        self._grammar = grammar
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._cost = grammar.cost
        self._ahead: Future[bytes] | None = None

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def is_slow(self) -> bool:
        return self._cost > _SLOW

    def look_ahead(self) -> Future[bytes] | None:
        """Starts on the next mask if it is slow. Returns the work for as long as it lasts."""
        if self._ahead is None and self.is_slow:
            self._ahead = _LANES[self._cost > _VERY_SLOW].submit(self._mask)
        return None if self._ahead is None or self._ahead.done() else self._ahead

    def close(self) -> None:
        if self._ahead:
            self._ahead.cancel()

    def forbidden(self, width: int) -> NDArray[np.bool_]:
        ahead, self._ahead = self._ahead, None
        bits = np.frombuffer(ahead.result() if ahead else self._mask(), np.uint8)
        forbidden: NDArray[np.bool_] = np.unpackbits(bits, count=width, bitorder="little") == 0
        # The job decides what ends it: a template's end marker counts, an ignored EOS does not.
        forbidden[self._grammar.eos_ids] = True
        forbidden[self._stop_ids] = not self._matcher.is_accepting()
        return forbidden

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return [] if self._ahead else self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _mask(self) -> bytes:
        began = time.thread_time()
        bits = self._matcher.compute_bitmask()
        seconds = time.thread_time() - began
        self._grammar.cost = self._cost = 0.9 * self._cost + 0.1 * seconds
        if self._matcher.is_error():
            raise cannot_enforce("grammar", self._matcher.get_error().partition("\n")[0])
        if seconds > MASK_SECONDS:
            problem = f"the constraint took over {MASK_SECONDS:g} s to choose among tokens"
            raise RequestError("too_large", f"{problem}; make it less ambiguous")
        return bits
