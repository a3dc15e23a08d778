"""Asks llguidance which tokens may come next and which must, for the cursors of `masks.py`.

Before each mask, llguidance writes out all the text that a grammar forces. Six short rules can
force gigabytes, and a failed allocation there kills the process. So masks come from a matcher that
forces nothing, and a second one is asked for forced tokens only where a choice is known to be near.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

MAX_FORCED_TOKENS = 512  # A longer run without a choice is generated like any other text.
_MAX_PREFIX_TOKENS = 256  # No more tokens than this are taken to be prefixes of one text.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'


class NextTokens(NamedTuple):
    bitmask: bytes  # A bit is set for each token that the grammar allows.
    forced: list[int]  # This is the text that must follow, as the tokenizer would split it.


class ForcingMatcher:
    """Two llguidance matchers at the same position: one gives masks, and one forced tokens."""

    def __init__(self, tokenizer: LLTokenizer, matcher: LLMatcher, forcing: LLMatcher) -> None:
        self.matcher = matcher
        self._tokenizer = tokenizer
        self._forcing = forcing
        self._choice_is_near = False

    def copy(self) -> "ForcingMatcher":
        return ForcingMatcher(self._tokenizer, self.matcher.deep_copy(), self._forcing.deep_copy())

    def advance(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._forcing.consume_token(token)

    def next_tokens(self) -> NextTokens:
        """Returns the mask and the forced tokens.

        If any are forced, `advance` must get the first.
        """
        bitmask, forced = self.matcher.compute_bitmask(), []
        if self._prefixes_of_one_text(self.matcher, bitmask) and (
            self._choice_is_near or self._finds_choice()
        ):
            forced = self._forcing.compute_ff_tokens()
        self._choice_is_near = bool(forced)
        return NextTokens(bitmask, forced)

    def _finds_choice(self) -> bool:
        """Returns whether the forced text ends within MAX_FORCED_TOKENS."""
        scout = self.matcher.deep_copy()
        for _ in range(MAX_FORCED_TOKENS + 1):
            if not (prefixes := self._prefixes_of_one_text(scout, scout.compute_bitmask())):
                return not scout.is_error()
            scout.consume_token(prefixes[-1])
        return False

    def _prefixes_of_one_text(self, matcher: LLMatcher, bitmask: bytes) -> Sequence[int]:
        """Returns the allowed tokens, shortest first, if all begin one text.

        Otherwise it returns no tokens.
        """
        packed = np.frombuffer(bitmask, np.uint8)
        if np.count_nonzero(packed) > _MAX_PREFIX_TOKENS or matcher.is_error():
            return ()
        if matcher.is_accepting():
            return ()
        allowed = np.flatnonzero(np.unpackbits(packed, bitorder="little").view(bool)).tolist()
        spelled = sorted((self._tokenizer.decode_bytes([token]), token) for token in allowed)
        is_one_text = all(spelled[-1][0].startswith(text) for text, _ in spelled)
        return [token for _, token in spelled] if is_one_text else ()


def without_forcing(source: str) -> str:
    """Returns the grammar with llguidance's forcing turned off.

    `source` must be valid, and is either Lark or llguidance's list of grammars in JSON.
    """
    if not source.lstrip().startswith("{"):
        return source + _NO_FORCING
    listed = json.loads(source)
    first = listed["grammars"][0]
    rules = first.get("lark_grammar") or f"start: %json {json.dumps(first['json_schema'])}"
    first.update(json_schema=None, lark_grammar=rules + _NO_FORCING)
    return json.dumps(listed)
