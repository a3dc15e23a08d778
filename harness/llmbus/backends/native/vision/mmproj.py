"""Reads a GGUF model's tower from its mmproj file, as the checkpoint that it was converted from."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from llmbus.kernels.formats import Quantized
from llmbus.model_files.file_watch import FileWatch
from llmbus.model_files.gguf.file import read_gguf
from llmbus.model_files.gguf.tensors import FORMAT_OF_TYPE, read_rows
from llmbus.model_files.safetensors import TensorInfo
from llmbus.protocol import LoadError
from llmbus.protocol.errors import NotFused
from llmbus.protocol.values import shorten

_CONFIG_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "image_size": "image_size",
    "patch_size": "patch_size",
}
_TOWER = "model.vision_model"
_MODULES = {
    "v.patch_embd": f"{_TOWER}.embeddings.patch_embedding",
    "v.position_embd": f"{_TOWER}.embeddings.position_embedding",
    "v.post_ln": f"{_TOWER}.post_layernorm",
    "mm.model.fc": "model.connector.modality_projection.proj",
}
_IN_A_BLOCK = re.compile(r"v\.blk\.(\d+)\.(\w+)")
_BLOCK_MODULES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
}
_USUAL_TILES = 4  # A file that does not say has this many along the longer side.


class Mmproj:
    """An mmproj file of the kind `idefics3`. Raises NotFused for any other."""

    def __init__(self, path: Path, text_width: int) -> None:
        self._watch = FileWatch([path])
        file = read_gguf(path)
        self.files = file.paths
        if file.metadata.get("general.architecture") != "clip":
            raise LoadError(f"{path} is not a tower; give --mmproj the model's mmproj file")
        if (kind := file.metadata.get("clip.projector_type")) != "idefics3":
            raise NotFused(f"it reads no mmproj file of the kind {shorten(str(kind))}")
        self._about = {k.removeprefix("clip.vision."): v for k, v in file.metadata.items()}
        if self._about.get("projection_dim") != text_width:
            raise LoadError(f"{path} is the tower of another model; give --mmproj the right one")
        modules = dict(_BLOCK_MODULES)
        # Early converters wrote the two matrices of the MLP under each other's names.
        up = file.tensors.get("v.blk.0.ffn_up.weight")
        if up and up.shape[-1] != self._about.get("embedding_length"):
            modules |= {"ffn_up": "mlp.fc2", "ffn_down": "mlp.fc1"}
        self._tensors = {_name_in_checkpoint(k, modules): t for k, t in file.tensors.items()}
        if lacking := {tensor.type for tensor in self._tensors.values()} - FORMAT_OF_TYPE.keys():
            raise NotFused(f"it lacks the type {min(lacking)}, which the mmproj file has")
        self.stored = {
            k: TensorInfo(FORMAT_OF_TYPE[t.type], t.shape) for k, t in self._tensors.items()
        }

    @property
    def config(self) -> dict[str, Any]:
        tower = {name: self._about[key] for key, name in _CONFIG_KEYS.items() if key in self._about}
        scale = self._about.get("projector.scale_factor")
        return {"model_type": "idefics3", "vision_config": tower, "scale_factor": scale}

    @property
    def processor(self) -> dict[str, Any]:
        tile = self._about.get("image_size", 0)
        return {
            "max_image_size": {"longest_edge": tile},
            "size": {"longest_edge": self._about.get("preproc_image_size", _USUAL_TILES * tile)},
            **{key: list(self._about.get(key, ())) for key in ("image_mean", "image_std")},
        }

    def read(self, name: str, rows: slice) -> Tensor | Quantized:
        values = read_rows(tensor := self._tensors[name], rows)
        self._watch.check(tensor.path)
        return values


def _name_in_checkpoint(key: str, block_modules: Mapping[str, str]) -> str:
    module, _, kind = key.rpartition(".")
    if (found := _IN_A_BLOCK.fullmatch(module)) and found[2] in block_modules:
        return f"{_TOWER}.encoder.layers.{found[1]}.{block_modules[found[2]]}.{kind}"
    return f"{_MODULES.get(module, module)}.{kind}"
