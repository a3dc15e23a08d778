"""A loaded model, as the worker sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmbus.backends.common.adapters import Adapters
from llmbus.engine.jobs import Backend, Constraint
from llmbus.protocol import StartupError
from llmbus.protocol.requests import ConstraintKind
from llmbus.text.codec import Tokenizer


class NotFused(StartupError):
    """Why the fused decoder cannot run a model exactly, though another back end may."""


@dataclass(frozen=True)
class Model:
    backend: Backend
    tokenizer: Tokenizer
    context: int
    adapters: Adapters
    compile: Callable[[ConstraintKind, str], Constraint]  # of a grammar; raises RequestError
    facts: dict[str, Any]  # for the log and `op: "info"`: back end, path, dtype, device
    encoder_decoder: bool = False  # its output does not go on from the prompt's text
    generation_config: Callable[[], Mapping[str, Any]] = dict  # slow for a GGUF file
    response_template: Any = None
    digest: str = ""  # of the files that it was loaded from, adapters included
