"""Token masks from llguidance, for the sampler.

A back end's `GrammarCompiler` turns a grammar's source into a `Grammar`. Each sequence follows that
grammar with a `GrammarCursor`, which says which tokens may come next.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from llmbus.cpu_pools import low_priority_pool
from llmbus.grammars.json_schemas import STACK_BYTES, cannot_enforce
from llmbus.grammars.matcher import ForcingMatcher, NextTokens, without_forcing
from llmbus.protocol import RequestError
from llmbus.protocol.requests import ConstraintKind
from llmbus.protocol.values import shorten

# This is the CPU time that one mask may take. Most take well under a millisecond.
MASK_SECONDS = 0.5

# A cursor's cost is a running mean of the seconds that its masks took. A slow cursor's masks are
# computed off the model thread, and very slow cursors have a separate pool.
_SLOW, _VERY_SLOW = 0.005, 0.025
_MASK_POOLS = low_priority_pool(1), low_priority_pool(1)


class _ExactSpelling:
    """Wraps a tokenizer so that any text is tokenized to exactly its own bytes.

    llguidance tokenizes the text that a grammar forces, and needs those very bytes back. A model's
    tokenizer may normalize them, or find a special token in them.
    """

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


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which it prepares on first use."""

    def __init__(self, make_tokenizer: Callable[[], LLTokenizer]) -> None:
        self._make_tokenizer = make_tokenizer
        threading.stack_size(STACK_BYTES)  # This applies to threads that start from now on.

    def __call__(self, kind: ConstraintKind, source: str) -> "Grammar":
        """Compiles `source`, which comes from `trial_process.to_grammar`."""
        tokenizer = self._tokenizer
        forcing = LLMatcher(tokenizer, source, log_level=0)
        if problem := forcing.get_error() or "; ".join(forcing.get_grammar_warnings()):
            raise cannot_enforce(kind, problem)
        matcher = LLMatcher(tokenizer, without_forcing(source), log_level=0)
        began = time.thread_time()
        matcher.compute_bitmask()  # Some faults show only now. This also warms the lexer.
        if problem := matcher.get_error():
            raise cannot_enforce(kind, problem)
        cost = min(time.thread_time() - began, 2 * _SLOW)
        return Grammar(
            source, ForcingMatcher(tokenizer, matcher, forcing), tokenizer.eos_tokens, cost
        )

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
        self, source: str, state: ForcingMatcher, eos_ids: Sequence[int], cost: float
    ) -> None:
        self.source = source
        self.eos_ids = list(eos_ids)
        self.cost = cost  # A new cursor starts with the cost of the latest one.
        self._state = state

    def follow(self, generated: Sequence[int], stop_ids: Collection[int]) -> "GrammarCursor":
        """Returns a cursor for a sequence that has already generated these tokens."""
        return GrammarCursor(self, self._state.copy(), generated, list(stop_ids))


class GrammarCursor:
    """One sequence's position in a grammar."""

    def __init__(
        self, grammar: Grammar, state: ForcingMatcher, generated: Sequence[int], stop_ids: list[int]
    ) -> None:
        self._grammar = grammar
        self._state = state
        # These tokens are consumed only with the first mask, since a beam brings all its tokens
        # again at every step.
        self._unread = deque(generated)
        self._stop_ids = stop_ids
        self._cost = grammar.cost
        self._next: Future[NextTokens] | None = None

    @property
    def complete(self) -> bool:
        matcher = self._state.matcher
        return matcher.is_stopped() and not matcher.is_error()

    @property
    def is_slow(self) -> bool:
        return self._cost > _SLOW

    def look_ahead(self) -> Future[NextTokens] | None:
        """Starts on the next mask in a pool if masks are slow.

        Returns its future until it is done.
        """
        if self._next is None and self.is_slow:
            self._next = _MASK_POOLS[self._cost > _VERY_SLOW].submit(self._compute_next)
        return None if self._next is None or self._next.done() else self._next

    def close(self) -> None:
        if self._next:
            self._next.cancel()

    def forbidden(self, width: int) -> NDArray[np.bool_]:
        """Returns a mask of shape [width], which is true for each token that may not come next."""
        bitmask, forced = self._next_tokens().result()
        packed = np.frombuffer(bitmask, np.uint8)
        forbidden: NDArray[np.bool_] = np.unpackbits(packed, count=width, bitorder="little") == 0
        if forced:
            forbidden[:] = True
            forbidden[forced[0] : forced[0] + 1] = False
        # The job decides what ends it: a template's end marker counts, an ignored EOS does not.
        forbidden[self._grammar.eos_ids] = True
        forbidden[self._stop_ids] = not self._state.matcher.is_accepting()
        return forbidden

    def forced(self) -> list[int]:
        """Returns the tokens that must come next, as far as the grammar leaves no choice."""
        upcoming = self._next_tokens()
        return [] if upcoming.exception() or self.is_slow else upcoming.result().forced

    def advance(self, token: int) -> None:
        self._catch_up()
        self._state.advance(token)
        self._next = None

    def _next_tokens(self) -> Future[NextTokens]:
        """Returns the future of the next mask, which it computes here if no pool has begun to.

        A failure stays in the future until `forbidden` raises it, where it ends only this sequence.
        """
        if self._next is None:
            self._next = Future()
            try:
                self._next.set_result(self._compute_next())
            except RequestError as error:
                self._next.set_exception(error)
        return self._next

    def _catch_up(self) -> None:
        while self._unread:
            self._state.advance(self._unread.popleft())
            if self.is_slow:
                time.sleep(0)  # llguidance holds the GIL while it consumes a token.

    def _compute_next(self) -> NextTokens:
        began = time.thread_time()
        self._catch_up()
        caught_up = time.thread_time()
        found = self._state.next_tokens()
        ended = time.thread_time()
        self._grammar.cost = self._cost = 0.9 * self._cost + 0.1 * (ended - began)
        if problem := self._state.matcher.get_error():
            raise cannot_enforce("grammar", problem.partition("\n")[0])
        if ended - caught_up > MASK_SECONDS:
            problem = f"the constraint took over {MASK_SECONDS:g} s to choose among tokens"
            raise RequestError("too_large", f"{problem}; make it less ambiguous")
        return found
