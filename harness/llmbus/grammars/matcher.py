"""A place in a grammar: which tokens may come next, and which must.

Before each mask, llguidance writes out all the text that a grammar forces. Six short rules can
force gigabytes, and a failed allocation there kills the process. So masks come from a matcher that
forces nothing, and a second one is asked for forced tokens only where a choice is known to be near.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

MOST_FORCED_TOKENS = 512  # a longer stretch without a choice is generated like any other text
_MOST_BEGINNINGS = 256  # of one text, that are tokens
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class Next(NamedTuple):
    bits: bytes  # a bit for each token that the grammar allows
    forced: list[int]  # the tokenizer's own spelling of the text that must follow


class Parser:
    def __init__(self, tokenizer: LLTokenizer, matcher: LLMatcher, forcing: LLMatcher) -> None:
        self.matcher = matcher
        self._tokenizer = tokenizer
        self._forcing = forcing
        self._choice_is_near = False

    def copy(self) -> "Parser":
        return Parser(self._tokenizer, self.matcher.deep_copy(), self._forcing.deep_copy())

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._forcing.consume_token(token)

    def look(self) -> Next:
        """The next token to `advance` by must be the first forced one, if there is one."""
        bits, forced = self.matcher.compute_bitmask(), []
        if self._only_way(self.matcher, bits) and (self._choice_is_near or self._finds_choice()):
            forced = self._forcing.compute_ff_tokens()
        self._choice_is_near = bool(forced)
        return Next(bits, forced)

    def _finds_choice(self) -> bool:
        scout = self.matcher.deep_copy()
        for _ in range(MOST_FORCED_TOKENS + 1):
            if not (way := self._only_way(scout, scout.compute_bitmask())):
                return not scout.is_error()
            scout.consume_token(way[-1])
        return False

    def _only_way(self, matcher: LLMatcher, bits: bytes) -> Sequence[int]:
        """The allowed tokens, shortest first, if they are all beginnings of one text."""
        packed = np.frombuffer(bits, np.uint8)
        if np.count_nonzero(packed) > _MOST_BEGINNINGS or matcher.is_error():
            return ()
        if matcher.is_accepting():
            return ()
        allowed = np.flatnonzero(np.unpackbits(packed, bitorder="little").view(bool)).tolist()
        spelled = sorted((self._tokenizer.decode_bytes([token]), token) for token in allowed)
        is_one_text = all(spelled[-1][0].startswith(text) for text, _ in spelled)
        return [token for _, token in spelled] if is_one_text else ()


def without_forcing(source: str) -> str:
    """`source` is a valid grammar: in Lark, or llguidance's list of them in JSON."""
    if not source.lstrip().startswith("{"):
        return source + _NO_FORCING
    listed = json.loads(source)
    first = listed["grammars"][0]
    rules = first.get("lark_grammar") or f"start: %json {json.dumps(first['json_schema'])}"
    first.update(json_schema=None, lark_grammar=rules + _NO_FORCING)
    return json.dumps(listed)
