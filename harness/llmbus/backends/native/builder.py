"""Builds a fused decoder and its runner from a source, for `loading.py` and `pooling.py`.

The device, the kernels and the precision are chosen first, without reading any matrix. So a model
that this back end cannot run is ruled out before the slow packing.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec.structs import asdict

from llmbus.backends.native import hardware, packed_cache
from llmbus.backends.native.decoder import FusedDecoder
from llmbus.backends.native.gguf_source import GgufSource
from llmbus.backends.native.kv_cache_size import size_cache
from llmbus.backends.native.lora import Lora
from llmbus.backends.native.packing import Packer
from llmbus.backends.native.program import DecoderProgram
from llmbus.backends.native.runner import FusedRunner
from llmbus.backends.native.source import DecoderSource, LoadedVectors
from llmbus.backends.native.spec import LinearSpec, ModelSpec
from llmbus.execution.budgets import wanted_context
from llmbus.execution.devices import choose_dtype
from llmbus.execution.image_encoder import ImageEncoder
from llmbus.kernels.formats import (
    F16,
    F32,
    FLOATS,
    Q4_K,
    Q6_K,
    Q8_0,
    FloatFormat,
    Format,
    QuantizedFormat,
)
from llmbus.kernels.interface import Kernels
from llmbus.kernels.torch_kernels import TorchKernels
from llmbus.model_files.disk_cache import disk_cache
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings


@dataclass(frozen=True)
class Precision:
    """The formats of the weights and of the KV cache. Activations between operations are fp32."""

    spec: ModelSpec
    bits: int | None
    # The format of weights that stay floats. None keeps each as it is stored.
    floats: FloatFormat | None
    cache: FloatFormat  # The format of the KV cache, and of LoRA weights.
    quantized: bool

    def of_weights(self, linear: LinearSpec, stored: Format) -> Format:
        """Returns the format to run a matrix in, given the format that it is stored in."""
        if linear.is_router and isinstance(stored, FloatFormat):
            return F32
        if self.bits == 8:
            return Q8_0
        if self.bits == 4:  # An error in the head goes straight into the logits.
            return Q6_K if linear == self.spec.head else Q4_K
        return stored if isinstance(stored, QuantizedFormat) else self.floats or stored


def _is_quantized(source: DecoderSource) -> bool:
    return any(isinstance(each, QuantizedFormat) for each in source.formats.values())


def choose_precision(
    settings: ModelSettings, source: DecoderSource, device: torch.device, *, in_c: bool
) -> Precision:
    formats = list(source.formats.values())  # The embedding's format comes first.
    if _is_quantized(source) and settings.bits:
        raise LoadError(f"{settings.model} is quantized already; leave out --bits")
    quantized = _is_quantized(source) or bool(settings.bits)
    saved = next((f.dtype for f in formats if isinstance(f, FloatFormat)), torch.float16)
    floats = FLOATS[choose_dtype(settings, device, saved, source.family, in_c=in_c) or saved]
    unset = settings.torch_dtype in (None, "auto")
    if in_c and unset and (quantized or isinstance(source, GgufSource)):
        # Rounding keys and values to bf16 would lose as much again as 8-bit weights do.
        return Precision(source.spec, settings.bits, None, F16, quantized)
    return Precision(source.spec, settings.bits, floats, floats, quantized)


class DecoderBuilder:
    """Makes the choices for a model when it is created, and then builds its decoder and runner."""

    def __init__(
        self, settings: ModelSettings, source: DecoderSource, device: torch.device
    ) -> None:
        """Raises NotFused for a model that another back end should try."""
        self._settings = settings
        self._source = source
        spec, gguf = source.spec, isinstance(source, GgufSource)
        rope = next((each.rope for each in spec.attentions if each.rope), None)
        self.context = wanted_context(settings, spec.context, asdict(rope) if rope else None)
        self.device = hardware.device_for_files(settings, device, source.files) if gguf else device
        integers = gguf or bool(settings.bits) or _is_quantized(source)
        self._in_c = hardware.c_kernels(settings, self.device, integers=integers)
        self.precision = choose_precision(settings, source, self.device, in_c=bool(self._in_c))
        self._vectors = LoadedVectors(source)
        self.packer = Packer(source, self._vectors, self.precision.of_weights)
        hardware.check_room(settings, self.device, self.packer.size, gguf=gguf)

    @property
    def wants_triton(self) -> bool:
        return self.device.type == "cuda" and self._settings.kernels != "torch"

    def decoder(self, merged: Lora | None) -> FusedDecoder:
        """Packs the weights, with the LoRA `merged` added into them, and prepares the decoder."""
        disk = disk_cache(self._settings)
        if self._in_c or (disk and self.precision.quantized):  # Quantized weights are slow to pack.
            matrices = packed_cache.pack_all(self._source, self.packer, merged, disk)
        else:
            matrices = packed_cache.pack_on_demand(self.packer, merged)
        program = DecoderProgram(
            self._source.spec, self._vectors, self.precision.cache, self.context
        )
        kernels = self._in_c or TorchKernels(self.device)
        decoder = FusedDecoder(program, matrices, kernels, self.device)
        if self.wants_triton:
            hardware.use_triton(self._settings, decoder)
        return decoder

    def runner(
        self,
        decoder: FusedDecoder,
        message_ends: frozenset[int],
        images: ImageEncoder | None = None,
    ) -> FusedRunner:
        """Sizes and allocates the KV cache. `message_ends` are the tokens that end a message."""
        context = self.context
        cache = size_cache(self._settings, decoder.demand(context), context, decoder.needs)
        return FusedRunner(decoder, replace(cache, message_ends=message_ends), images)


def facts_of(packer: Packer, kernels: Kernels[Any], device: torch.device) -> dict[str, Any]:
    """Returns what a worker's `info` reports about how the model runs."""
    format = packer.main_format
    dtype = (
        str(format.dtype).removeprefix("torch.") if isinstance(format, FloatFormat) else format.name
    )
    return {
        "backend": "native",
        "path": f"fused/{kernels.name}",
        "dtype": dtype,
        "device": str(device),
        "weight_bytes": packer.size,
    }
