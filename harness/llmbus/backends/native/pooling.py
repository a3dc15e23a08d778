"""Loads an embedding or classification model onto our own kernels, for `backends/pooling/`.

The model is an encoder such as BERT, or a decoder that embeds a text with its last token.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from llmbus.backends.native import hardware, packed_cache
from llmbus.backends.native.builder import DecoderBuilder, facts_of
from llmbus.backends.native.encoders import families
from llmbus.backends.native.encoders.encoder import FusedEncoder
from llmbus.backends.native.packing import Packer
from llmbus.backends.native.preflight import check_headers
from llmbus.backends.native.runner import FusedRunner
from llmbus.backends.native.safetensors_source import SafetensorsSource
from llmbus.backends.native.source import LoadedVectors, place_tensors
from llmbus.backends.native.spec import LinearSpec
from llmbus.backends.pooling.backend import LoadedEncoder, no_kv_cache
from llmbus.backends.pooling.recipe import Recipe
from llmbus.engine.jobs import Pooling
from llmbus.engine.step_batch import StepBatch
from llmbus.execution.devices import choose_dtype
from llmbus.kernels.formats import FLOATS, Q4_K, Format
from llmbus.kernels.torch_kernels import TorchKernels
from llmbus.model_files.disk_cache import disk_cache
from llmbus.model_files.safetensors import CheckpointFiles
from llmbus.protocol.errors import NotFused
from llmbus.settings import ModelSettings


def load(settings: ModelSettings, recipe: Recipe) -> LoadedEncoder:
    """Raises NotFused for a model that should run through its own forward."""
    if settings.quantizer == "bitsandbytes":
        raise NotFused("bitsandbytes runs only in a model's own forward")
    checkpoint = CheckpointFiles(settings)
    if checkpoint.config.get("model_type") in families.FAMILIES:
        return _load_encoder(settings, _EncoderWeights(checkpoint, classifies=recipe.classifies))
    if recipe.classifies or recipe.modes != ("lasttoken",):
        raise NotFused("of a decoder they take only the last token's embedding")
    check_headers(settings, headless=True)
    source = SafetensorsSource(settings, headless=True)
    builder = DecoderBuilder(settings, source, hardware.device_for(settings, gguf=False))
    decoder = builder.decoder(merged=None)
    encoder = _LastToken(builder.runner(decoder, message_ends=frozenset()))
    facts = facts_of(builder.packer, decoder.kernels, decoder.device)
    return LoadedEncoder(encoder, builder.context, source.spec.vocabulary, facts)


class _LastToken:
    """Embeds each text as a decoder's final hidden state at its last token."""

    def __init__(self, runner: FusedRunner) -> None:
        self.cache = runner.cache
        self._runner = runner

    def read(self, batch: StepBatch, poolings: Sequence[Pooling]) -> Sequence[Tensor]:
        return self._runner.last_hidden(batch)[:, None].unbind()


class _EncoderWeights:
    """A `TensorSource` for an encoder's safetensors checkpoint."""

    def __init__(self, checkpoint: CheckpointFiles, *, classifies: bool) -> None:
        if checkpoint.scheme:
            raise NotFused("they read no encoder that another library quantized")
        self.spec = families.spec_of(checkpoint.config, classifies=classifies)
        stored = checkpoint.open(families.bare_name)
        places = place_tensors(self.spec, stored, lambda name: [name])
        checkpoint.refuse_the_rest(read=places)
        self.formats = {name: stored[name].format for name in places}
        self.files = checkpoint.files
        self._checkpoint = checkpoint

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        return self._checkpoint.read_floats(name, rows)


def _load_encoder(settings: ModelSettings, source: _EncoderWeights) -> LoadedEncoder:
    if settings.kernels == "triton":
        raise NotFused("the Triton kernels have no encoder")
    device = hardware.device_for(settings, gguf=False)
    in_c = hardware.c_kernels(settings, device, integers=bool(settings.bits))
    kernels = in_c or TorchKernels(device)
    # The C kernels read any floats as they are stored, which loses nothing.
    as_stored = in_c and not settings.torch_dtype
    dtype = None if as_stored else choose_dtype(settings, device, None, "bert")

    def format_of(_: LinearSpec, stored: Format) -> Format:
        if settings.bits == 8:
            return hardware.fastest_8_bits(kernels)
        return Q4_K if settings.bits else FLOATS[dtype] if dtype else stored

    spec = source.spec
    tables = 4 * sum(math.prod(vector.shape) for vector in spec.vectors)  # They stay in fp32.
    hardware.check_room(settings, torch.device("cpu"), tables, gguf=False)
    vectors = LoadedVectors(source)
    packer = Packer(source, vectors, format_of)
    hardware.check_room(settings, device, packer.size, gguf=False)
    if in_c:
        matrices = packed_cache.pack_all(source, packer, None, disk_cache(settings))
    else:
        matrices = packed_cache.pack_on_demand(packer, None)
    encoder = FusedEncoder(
        spec, vectors, matrices, kernels, device, no_kv_cache(settings.max_batch)
    )
    facts = facts_of(packer, kernels, device) | {"weight_bytes": packer.size + tables}
    return LoadedEncoder(encoder, spec.context, spec.words.shape[0], facts, encoder.head())
