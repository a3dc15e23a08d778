"""An MTP layer's architecture as plain data. A family makes it, beside the decoder's spec."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields

from llmbus.backends.native.spec import LayerSpec, LinearSpec, ModelSpec, Vector, WeightsSpec


@dataclass(frozen=True, kw_only=True)
class MtpSpec(WeightsSpec):
    """The layer's own weights. It shares the decoder's embedding and head."""

    embedding_norm: Vector
    hidden_norm: Vector
    projection: LinearSpec  # It reads [the normalised embedding | the normalised hidden state].
    layer: LayerSpec  # Its mixer is attention.
    # This gives [keys | keys | values], for rows that only fill the layer's KV cache. The kernels
    # write none without queries, and the first keys stand in for those.
    cache_projection: LinearSpec
    norm: Vector  # It takes the place of the decoder's final norm.


@dataclass(frozen=True, kw_only=True)
class ModelSpecWithMtp(ModelSpec):
    """A decoder whose files may also have an MTP layer.

    That layer's spec is behind a function, which keeps its weights out of the decoder's own.
    """

    mtp: Callable[[], MtpSpec] = field(compare=False, repr=False)

    @classmethod
    def of(cls, spec: ModelSpec, mtp: Callable[[], MtpSpec]) -> "ModelSpecWithMtp":
        return cls(**{each.name: getattr(spec, each.name) for each in fields(spec)}, mtp=mtp)
