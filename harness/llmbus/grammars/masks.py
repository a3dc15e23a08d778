"""Constrained decoding with llguidance: compiling a constraint, and following one."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from llmbus.cpu_pools import background
from llmbus.grammars.json_schemas import STACK_BYTES, cannot_enforce
from llmbus.grammars.matcher import Next, Parser, without_forcing
from llmbus.protocol import RequestError
from llmbus.protocol.requests import ConstraintKind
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
        tokenizer = self._tokenizer
        forcing = LLMatcher(tokenizer, source, log_level=0)
        if problem := forcing.get_error() or "; ".join(forcing.get_grammar_warnings()):
            raise cannot_enforce(kind, problem)
        matcher = LLMatcher(tokenizer, without_forcing(source), log_level=0)
        began = time.thread_time()
        matcher.compute_bitmask()  # some faults show only now; it also warms the lexer
        if problem := matcher.get_error():
            raise cannot_enforce(kind, problem)
        cost = min(time.thread_time() - began, 2 * _SLOW)
        return Grammar(source, Parser(tokenizer, matcher, forcing), tokenizer.eos_tokens, cost)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            return _exact(self._make_tokenizer())
        except (ValueError, AttributeError) as error:
            problem = f"constraints do not work with this model's tokenizer: {error}"
            raise RequestError("unsupported", shorten(problem, 300)) from None


class Grammar:
    """A compiled constraint, shared by all the requests that use it."""

    def __init__(self, source: str, parser: Parser, eos_ids: Sequence[int], cost: float) -> None:
        self.source = source
        self.eos_ids = list(eos_ids)
        self.cost = cost  # of its latest cursor, which the next one starts from
        self._parser = parser

    def follow(self, generated: Sequence[int], stop_ids: Collection[int]) -> "Cursor":
        return Cursor(self, self._parser.copy(), generated, list(stop_ids))


class Cursor:
    """One sequence's place in a grammar."""

    def __init__(
        self, grammar: Grammar, parser: Parser, generated: Sequence[int], stop_ids: list[int]
    ) -> None:
        self._grammar = grammar
        self._parser = parser
        self._unread = deque(generated)  # read with the first mask: a beam has them at every step
        self._stop_ids = stop_ids
        self._cost = grammar.cost
        self._next: Future[Next] | None = None

    @property
    def complete(self) -> bool:
        matcher = self._parser.matcher
        return matcher.is_stopped() and not matcher.is_error()

    @property
    def is_slow(self) -> bool:
        return self._cost > _SLOW

    def look_ahead(self) -> Future[Next] | None:
        """Starts on the next mask if it is slow. Returns the work for as long as it lasts."""
        if self._next is None and self.is_slow:
            self._next = _LANES[self._cost > _VERY_SLOW].submit(self._look)
        return None if self._next is None or self._next.done() else self._next

    def close(self) -> None:
        if self._next:
            self._next.cancel()

    def forbidden(self, width: int) -> NDArray[np.bool_]:
        bits, forced = self._looked().result()
        packed = np.frombuffer(bits, np.uint8)
        forbidden: NDArray[np.bool_] = np.unpackbits(packed, count=width, bitorder="little") == 0
        if forced:
            forbidden[:] = True
            forbidden[forced[0] : forced[0] + 1] = False
        # The job decides what ends it: a template's end marker counts, an ignored EOS does not.
        forbidden[self._grammar.eos_ids] = True
        forbidden[self._stop_ids] = not self._parser.matcher.is_accepting()
        return forbidden

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        looked = self._looked()
        return [] if looked.exception() or self.is_slow else looked.result().forced

    def advance(self, token: int) -> None:
        self._catch_up()
        self._parser.advance(token)
        self._next = None

    def _looked(self) -> Future[Next]:
        """A failure is kept for `forbidden`, where it ends this sequence alone."""
        if self._next is None:
            self._next = Future()
            try:
                self._next.set_result(self._look())
            except RequestError as error:
                self._next.set_exception(error)
        return self._next

    def _catch_up(self) -> None:
        while self._unread:
            self._parser.advance(self._unread.popleft())
            if self.is_slow:
                time.sleep(0)  # llguidance holds the GIL while it reads a token

    def _look(self) -> Next:
        began = time.thread_time()
        self._catch_up()
        caught_up = time.thread_time()
        found = self._parser.look()
        ended = time.thread_time()
        self._grammar.cost = self._cost = 0.9 * self._cost + 0.1 * (ended - began)
        if problem := self._parser.matcher.get_error():
            raise cannot_enforce("grammar", problem.partition("\n")[0])
        if ended - caught_up > MASK_SECONDS:
            problem = f"the constraint took over {MASK_SECONDS:g} s to choose among tokens"
            raise RequestError("too_large", f"{problem}; make it less ambiguous")
        return found
