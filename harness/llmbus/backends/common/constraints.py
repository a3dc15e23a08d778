"""Constrained decoding with llguidance: compiling a constraint, and following one."""

import json
import re
import threading
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from
from numpy.typing import NDArray

from llmbus.protocol import RequestError
from llmbus.protocol.requests import ConstraintKind
from llmbus.protocol.schemas import JSON_STYLE
from llmbus.protocol.values import shorten

MAX_CONSTRAINT_BYTES = 256 << 10
MAX_GBNF_RULES = 500  # its converter is quadratic, and holds the GIL
_CACHED = 64
_STACK_BYTES = 256 << 20


def _to_grammar(kind: ConstraintKind, value: Any) -> str:
    is_gbnf = kind == "grammar" and re.search(r"(?m)^[ \t]*root\s*::=", value)
    if is_gbnf and value.count("::=") > MAX_GBNF_RULES:
        raise RequestError(
            "too_large", f"a GBNF grammar has at most {MAX_GBNF_RULES} rules; use Lark"
        )
    try:
        if kind == "json_schema":
            return LLMatcher.grammar_from_json_schema(value, overrides=JSON_STYLE)
        if kind == "regex":
            return LLMatcher.grammar_from_regex(value)
        if kind == "choices":
            options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
            return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
        return grammar_from("gbnf", value) if is_gbnf else LLMatcher.grammar_from_lark(value)
    except Exception as error:  # the GBNF converter raises bare exceptions
        raise _refusal(kind, str(error)) from None


def _refusal(kind: ConstraintKind, problem: str) -> RequestError:
    code: Any = (
        "unsupported" if re.search("(?i)unimplemented|not supported", problem) else "bad_request"
    )
    if "oneOf" in problem:  # its own advice names an option that a request does not have
        problem = "the branches of a oneOf may overlap; use anyOf"
    return RequestError(
        code, f"{kind} cannot be enforced: {shorten(' '.join(problem.split()), 400)}"
    )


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
        self._matcher = lru_cache(_CACHED)(self._new_matcher)
        # llguidance recurses once for each rule in a chain, and a full stack kills the process.
        # This holds for the threads started from here on; unused stack takes no memory.
        threading.stack_size(_STACK_BYTES)

    def __call__(self, kind: ConstraintKind, value: Any) -> "Grammar":
        written = json.dumps(value, ensure_ascii=False).encode()
        if len(written) > MAX_CONSTRAINT_BYTES:
            raise RequestError("too_large", f"{kind} is larger than {MAX_CONSTRAINT_BYTES:,} bytes")
        return self._matcher(kind, written)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        try:
            return _exact(self._make_tokenizer())
        except (ValueError, AttributeError) as error:
            problem = f"constraints do not work with this model's tokenizer: {error}"
            raise RequestError("unsupported", shorten(problem, 300)) from None

    def _new_matcher(self, kind: ConstraintKind, written: bytes) -> "Grammar":
        source = _to_grammar(kind, json.loads(written))
        matcher = LLMatcher(self._tokenizer, source, log_level=0)
        matcher.compute_bitmask()  # some faults show only now; it also warms the lexer
        if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise _refusal(kind, problem)
        return Grammar(source, matcher, self._tokenizer.eos_tokens)


class Grammar:
    """A compiled constraint, shared by all the requests that use it."""

    def __init__(self, source: str, matcher: LLMatcher, eos_ids: Sequence[int]) -> None:
        self.source = source
        self._matcher = matcher
        self._eos_ids = list(eos_ids)

    def follow(self, generated: Sequence[int], stop_ids: Collection[int]) -> "Cursor":
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(generated))
        return Cursor(matcher, self._eos_ids, list(stop_ids))


class Cursor:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, eos_ids: list[int], stop_ids: list[int]) -> None:
        self._matcher = matcher
        self._eos_ids = eos_ids
        self._stop_ids = stop_ids

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def forbidden(self, width: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise _refusal("grammar", self._matcher.get_error().partition("\n")[0])
        forbidden: NDArray[np.bool_] = np.unpackbits(bits, count=width, bitorder="little") == 0
        # The job decides what ends it: a template's end marker counts, an ignored EOS does not.
        forbidden[self._eos_ids] = True
        forbidden[self._stop_ids] = not self._matcher.is_accepting()
        return forbidden

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
