"""Finds a model's tower and prepares it beside its decoder, for `backends/native/loading.py`."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from llmbus.backends.native import hardware, packed_cache
from llmbus.backends.native.decoder import FusedDecoder
from llmbus.backends.native.lora import Lora
from llmbus.backends.native.packing import Packer
from llmbus.backends.native.safetensors_source import SafetensorsSource
from llmbus.backends.native.source import DecoderSource, LoadedVectors, place_tensors
from llmbus.backends.native.spec import LinearSpec
from llmbus.backends.native.vision.family import VisionConfigs, VisionFamily
from llmbus.backends.native.vision.gemma3 import Gemma3
from llmbus.backends.native.vision.gemma4 import Gemma4
from llmbus.backends.native.vision.gemma4_unified import Gemma4Unified
from llmbus.backends.native.vision.idefics3 import Idefics3
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.backends.native.vision.mistral3 import Mistral3Vision
from llmbus.backends.native.vision.mmproj import Mmproj
from llmbus.backends.native.vision.qwen2_5 import Qwen25Vision
from llmbus.backends.native.vision.qwen3 import Qwen3Vision, Qwen35Vision
from llmbus.backends.native.vision.tower import FusedTower
from llmbus.kernels.formats import FLOATS, Format, Quantized, QuantizedFormat
from llmbus.kernels.torch_kernels import TorchKernels
from llmbus.model_files.digests import file_digest
from llmbus.model_files.disk_cache import disk_cache
from llmbus.model_files.gguf.mmproj_paths import find_mmproj
from llmbus.model_files.safetensors import CheckpointFiles, TensorInfo
from llmbus.protocol import LoadError
from llmbus.protocol.errors import NotFused
from llmbus.settings import ModelSettings
from llmbus.text.codec import Tokenizer

log = logging.getLogger(__name__)

# These are by the `model_type` of the whole checkpoint.
FAMILIES: dict[str, type[VisionFamily]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "mistral3": Mistral3Vision,
    "qwen2_5_vl": Qwen25Vision,
    "qwen3_5": Qwen35Vision,
    "qwen3_5_moe": Qwen35Vision,
    "qwen3_vl": Qwen3Vision,
    "qwen3_vl_moe": Qwen3Vision,
    "smolvlm": Idefics3,
}


class TowerFiles(Protocol):
    """A tower's settings and tensors, under the names that a Hugging Face checkpoint has."""

    @property
    def config(self) -> Mapping[str, Any]: ...

    @property
    def processor(self) -> Mapping[str, Any]: ...

    @property
    def stored(self) -> Mapping[str, TensorInfo]: ...

    @property
    def files(self) -> Sequence[Path]: ...

    def read(self, name: str, rows: slice) -> Tensor | Quantized: ...


def load_tower(
    settings: ModelSettings, source: DecoderSource, decoder: FusedDecoder, tokenizer: Tokenizer
) -> FusedTower | None:
    """Returns the model's tower, or None if it has none that we can run. The log says why."""
    try:
        files = _tower_files(settings, source)
        return _build(settings, files, source, decoder, tokenizer) if files else None
    except NotFused as reason:
        if settings.mmproj:
            raise LoadError(f"llmbus cannot run {settings.mmproj}: {reason}") from None
        log.warning("llmbus cannot run the tower of %s: %s", settings.model, reason)
        return None


def _tower_files(settings: ModelSettings, source: DecoderSource) -> TowerFiles | None:
    if not isinstance(source, SafetensorsSource):
        path = find_mmproj(settings.model, settings.revision, settings.mmproj)
        return Mmproj(path, source.spec.embedding.inputs) if path else None
    if settings.mmproj:
        raise LoadError(f"{settings.model} is not a GGUF file; leave out --mmproj")
    has_tower = bool(source.checkpoint.config.get("vision_config"))
    return _InCheckpoint(source.checkpoint, source.stored) if has_tower else None


class _InCheckpoint:
    """The `TowerFiles` of a tower that lies in the decoder's own checkpoint."""

    def __init__(self, checkpoint: CheckpointFiles, stored: Mapping[str, TensorInfo]) -> None:
        self.config, self.stored, self.files = checkpoint.config, stored, checkpoint.files
        self._checkpoint = checkpoint
        # Newer checkpoints keep the image processor's settings inside the processor's.
        outer = checkpoint.json("processor_config.json")
        inner = outer.pop("image_processor", None) or checkpoint.json("preprocessor_config.json")
        if not inner:
            raise NotFused("it finds no preprocessor_config.json")
        self.processor = {key: value for key, value in (outer | inner).items() if value is not None}

    def read(self, name: str, rows: slice) -> Tensor | Quantized:
        return self._checkpoint.read(name, rows if self.stored[name].shape else ...)


class _TowerWeights:
    """A `TensorSource` for the tensors of a family's spec."""

    def __init__(self, family: VisionFamily, files: TowerFiles) -> None:
        self.spec, self.files, self._files = family.spec, files.files, files
        self._places = place_tensors(self.spec, files.stored, family.keys_of)
        self.formats = {name: files.stored[key].format for name, (key, _) in self._places.items()}

    def read(self, name: str, rows: slice = slice(None)) -> Tensor | Quantized:
        return self._files.read(self._places[name].key, rows)


def _build(
    settings: ModelSettings,
    files: TowerFiles,
    source: DecoderSource,
    decoder: FusedDecoder,
    tokenizer: Tokenizer,
) -> FusedTower:
    if not (kind := FAMILIES.get(str(files.config.get("model_type")))):
        raise NotFused("it does not know this family's tower")
    width = source.spec.embedding.inputs
    family = kind.read(
        VisionConfigs(files.config, files.processor, width, settings.max_image_tokens)
    )
    for token in {family.placeholder, family.token} - tokenizer.special_tokens.keys():
        raise NotFused(f"the tokenizer has no special token {token}")
    weights, in_c = _TowerWeights(family, files), decoder.kernels.name not in ("torch", "triton")
    kernels = decoder.kernels if in_c else TorchKernels(decoder.device)

    def format_of(_: LinearSpec, stored: Format) -> Format:
        """A tower is bound by arithmetic, where 8 bits pay on a CPU and fewer do not."""
        if isinstance(stored, QuantizedFormat):
            return stored
        if in_c and settings.bits:
            return hardware.fastest_8_bits(kernels)
        return stored if in_c and not settings.torch_dtype else FLOATS[decoder.dtype]

    vectors, disk = LoadedVectors(weights), disk_cache(settings)
    packer = Packer(weights, vectors, format_of)
    hardware.check_room(settings, decoder.device, packer.size, gguf=False)

    def pack(merged: Lora | None) -> TowerLayers:
        if merged and any(isinstance(each, QuantizedFormat) for each in weights.formats.values()):
            raise NotFused("the tower is quantized")
        if in_c:
            matrices = packed_cache.pack_all(weights, packer, merged, disk, part="tower")
        else:
            matrices = packed_cache.pack_on_demand(packer, merged)
        linears = family.spec.linears
        return TowerLayers(linears, vectors, matrices, kernels, decoder.device, family.epsilon)

    # The model's digest covers a checkpoint's tower, but not an mmproj file or the processor.
    own_files = [file_digest(file, disk) for file in files.files if file not in source.files]
    deciding = repr((own_files, family.preprocessing, settings.max_image_tokens))
    return FusedTower(family, pack, hashlib.sha256(deciding.encode()).hexdigest(), packer.size)
