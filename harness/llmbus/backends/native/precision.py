"""Which formats the weights and the cache get. Activations between operations are always fp32."""

from dataclasses import dataclass

import torch

from llmbus.backends.native.gguf_source import GgufSource
from llmbus.backends.native.source import DecoderSource
from llmbus.backends.native.spec import LinearSpec, ModelSpec
from llmbus.execution.devices import choose_dtype
from llmbus.kernels.formats import F16, F32, FLOATS, Q4_K, Q6_K, Q8_0, Floats, Format, Integers
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings


@dataclass(frozen=True)
class Precision:
    spec: ModelSpec
    bits: int | None
    floats: Floats | None  # of the weights that stay floats; None keeps each as it is stored
    cache: Floats  # of keys and values, and of adapters
    quantized: bool

    def of_weights(self, linear: LinearSpec, stored: Format) -> Format:
        if linear.is_router and isinstance(stored, Floats):
            return F32
        if self.bits == 8:
            return Q8_0
        if self.bits == 4:  # an error in the head goes straight into the logits
            return Q6_K if linear == self.spec.head else Q4_K
        return stored if isinstance(stored, Integers) else self.floats or stored


def choose_precision(
    settings: ModelSettings, source: DecoderSource, device: torch.device, *, in_c: bool
) -> Precision:
    formats = list(source.formats.values())  # the embedding's first
    if (has_integers := any(isinstance(f, Integers) for f in formats)) and settings.bits:
        raise LoadError(f"{settings.model} is quantized already; leave out --bits")
    quantized = has_integers or bool(settings.bits)
    saved = next((f.dtype for f in formats if isinstance(f, Floats)), torch.float16)
    floats = FLOATS[choose_dtype(settings, device, saved, source.family, in_c=in_c) or saved]
    unset = settings.torch_dtype in (None, "auto")
    if in_c and unset and (quantized or isinstance(source, GgufSource)):
        # Rounding keys and values to bf16 would lose as much again as 8-bit weights do.
        return Precision(source.spec, settings.bits, None, F16, quantized)
    return Precision(source.spec, settings.bits, floats, floats, quantized)
