"""From a source to a runner: the choices first, which read no matrix, and then the packing."""

from dataclasses import replace
from typing import Any

import torch
from msgspec.structs import asdict

from llmbus.backends.native import hardware, packed_cache
from llmbus.backends.native.decoder import FusedDecoder
from llmbus.backends.native.gguf_source import GgufSource
from llmbus.backends.native.kv_cache_size import size_cache
from llmbus.backends.native.lora import Lora
from llmbus.backends.native.packing import Packer
from llmbus.backends.native.precision import choose_precision
from llmbus.backends.native.program import DecoderProgram
from llmbus.backends.native.runner import FusedRunner
from llmbus.backends.native.source import DecoderSource, LoadedVectors
from llmbus.execution.budgets import wanted_context
from llmbus.kernels.formats import Floats
from llmbus.kernels.interface import Kernels
from llmbus.kernels.torch_kernels import TorchKernels
from llmbus.model_files.disk_cache import disk_cache
from llmbus.settings import ModelSettings


class DecoderBuilder:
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
        self._in_c = hardware.c_kernels(settings, self.device, integers=gguf or bool(settings.bits))
        self.precision = choose_precision(settings, source, self.device, in_c=bool(self._in_c))
        self._vectors = LoadedVectors(source)
        self.packer = Packer(source, self._vectors, self.precision.of_weights)
        hardware.check_room(settings, self.device, self.packer.size, gguf=gguf)

    @property
    def wants_triton(self) -> bool:
        return self.device.type == "cuda" and self._settings.kernels != "torch"

    def decoder(self, merged: Lora | None) -> FusedDecoder:
        disk = disk_cache(self._settings)
        if self._in_c or (disk and self.precision.quantized):  # which takes long to pack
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

    def runner(self, decoder: FusedDecoder, message_ends: frozenset[int]) -> FusedRunner:
        context = self.context
        cache = size_cache(self._settings, decoder.demand(context), context, decoder.needs)
        return FusedRunner(decoder, replace(cache, message_ends=message_ends))


def facts_of(packer: Packer, kernels: Kernels[Any], device: torch.device) -> dict[str, Any]:
    format = packer.main_format
    dtype = str(format.dtype).removeprefix("torch.") if isinstance(format, Floats) else format.name
    return {
        "backend": "native",
        "path": f"fused/{kernels.name}",
        "dtype": dtype,
        "device": str(device),
        "weight_bytes": packer.size,
    }
