"""The child process that converts a constraint to llguidance's grammar, and times its compiling.

Nothing can stop llguidance once it has begun, and 150 KB of regex can take it minutes. So
`compiling.py` compiles in the worker only what has compiled here in time.
"""

import os
import re
import signal
import sys
import threading
from typing import Any

from llguidance import LLMatcher, grammar_from

from llmbus.grammars.json_schemas import JSON_STYLE, STACK_BYTES, cannot_enforce
from llmbus.protocol import RequestError
from llmbus.protocol.requests import ConstraintKind
from llmbus.tools.serving import serve

MAX_GBNF_RULES = 500  # llguidance's converter for GBNF takes quadratic time.
MEMORY_BYTES = 1 << 30


def to_grammar(kind: ConstraintKind, value: Any) -> str:
    """Returns llguidance's source for a JSON Schema, a regex, or a grammar in Lark or GBNF."""
    is_gbnf = kind == "grammar" and re.search(r"(?m)^[ \t]*root\s*::=", value)
    if is_gbnf and value.count("::=") > MAX_GBNF_RULES:
        problem = f"a GBNF grammar has at most {MAX_GBNF_RULES} rules; use Lark"
        raise RequestError("too_large", problem)
    try:
        if kind == "json_schema":
            return LLMatcher.grammar_from_json_schema(value, overrides=JSON_STYLE)
        if kind == "regex":
            return LLMatcher.grammar_from_regex(value)
        return grammar_from("gbnf", value) if is_gbnf else LLMatcher.grammar_from_lark(value)
    except Exception as error:  # The GBNF converter raises bare exceptions.
        raise cannot_enforce(kind, str(error)) from None


def _try(kind: ConstraintKind, value: Any, seconds: float) -> dict[str, str]:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # The process is killed after this much CPU time.
    try:
        source = to_grammar(kind, value)
        # This is only timed. A verdict would need the model's vocabulary.
        LLMatcher.validate_grammar(source)
    except RequestError as error:
        return {"code": error.code, "message": error.message}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return {"source": source}


if __name__ == "__main__":
    os.nice(int(sys.argv[1]))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve, args=(STACK_BYTES + MEMORY_BYTES, _try)).start()
