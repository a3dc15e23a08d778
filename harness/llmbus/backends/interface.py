"""What every back end's `load` returns: a loaded model, as the worker sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from llmbus.engine.jobs import Backend, Constraint
from llmbus.media.pictures import ImageFormat
from llmbus.model_files.adapters.registry import Adapters
from llmbus.protocol.requests import ConstraintKind
from llmbus.text.codec import Tokenizer
from llmbus.text.passages import Frames


@dataclass(frozen=True, kw_only=True)
class PoolingModel:
    """A model that turns a text into a vector: an embedding, or a logit for each of `labels`."""

    backend: Backend
    tokenizer: Tokenizer
    frames: Frames  # the special tokens around one text, and around a pair
    context: int
    facts: dict[str, Any]
    width: int  # of a whole vector
    dimensions: int  # how much of a vector is returned, unless a request says
    packs_sequences: bool  # whether a job may hold several texts
    labels: Sequence[str] = ()
    activation: Literal["softmax", "sigmoid", "none"] = "none"  # from logits to scores
    normalizes: bool = False
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; each goes before a text
    default_prompt: str = ""
    pools_prompt: bool = True
    digest: str = ""


@dataclass(frozen=True)
class Model:
    """A model that generates text."""

    backend: Backend
    tokenizer: Tokenizer
    context: int
    adapters: Adapters
    compile: Callable[[ConstraintKind, str], Constraint]  # compiles a grammar; raises RequestError
    facts: dict[str, Any]  # for the log and `op: "info"`: back end, path, dtype, device
    encoder_decoder: bool = False  # its output does not go on from the prompt's text
    generation_config: Callable[[], Mapping[str, Any]] = dict  # slow for a GGUF file
    response_template: Any = None
    digest: str = ""  # of the files that it was loaded from, adapters included
    suppressed_ids: frozenset[int] = frozenset()  # its files say that these are never sampled
    # Slowly builds the tokenizer as AutoTokenizer does, which the journals of earlier releases
    # were written with. It is None where that is `tokenizer` by construction.
    auto_tokenizer: Callable[[], Tokenizer] | None = None
    vision: ImageFormat | None = None  # With this, its jobs may have images.


AnyModel = Model | PoolingModel
