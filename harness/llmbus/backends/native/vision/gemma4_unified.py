"""Gemma 4 12B, which has no transformer for pictures: a token is a projection of its own pixels."""

from dataclasses import dataclass

import msgspec
import torch

from llmbus.backends.native.encoders.spec import NormSpec
from llmbus.backends.native.spec import LinearSpec, Vector, WeightsSpec
from llmbus.backends.native.vision.family import Pixels, VisionConfigs
from llmbus.backends.native.vision.gemma4_processor import Gemma4Processor, Patches
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.backends.native.vision.siglip import Size
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout

_EMBEDDER, _PROJECTOR = "model.vision_embedder", "model.embed_vision"
_LAYER_NORM_EPSILON = 1e-5  # The config's epsilon is for the RMS norm alone.


class _Embedder(Patches, frozen=True):
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120


@dataclass(frozen=True)
class _Spec(WeightsSpec):
    pixel_norm: NormSpec
    dense: LinearSpec
    dense_norm: NormSpec
    positions: Vector  # Each place has an embedding as a column, and one as a row.
    position_norm: NormSpec
    projection: LinearSpec


class Gemma4Unified(Gemma4Processor):
    spec: _Spec

    def __init__(self, configs: VisionConfigs) -> None:
        self._embedder = config = msgspec.convert(configs.model["vision_config"], _Embedder)
        self.read_processor(configs, config, config.mm_posemb_size)
        inputs, width = 3 * config.token_pixels**2, config.mm_embed_dim

        self.spec = _Spec(
            NormSpec.named(f"{_EMBEDDER}.patch_ln1", inputs),
            LinearSpec(((f"{_EMBEDDER}.patch_dense", width),), inputs, bias=True),
            NormSpec.named(f"{_EMBEDDER}.patch_ln2", width),
            Vector(f"{_EMBEDDER}.pos_embedding", (config.mm_posemb_size, 2, width)),
            NormSpec.named(f"{_EMBEDDER}.pos_norm", width),
            LinearSpec(((f"{_PROJECTOR}.embedding_projection", configs.text_width),), width),
        )

    def keys_of(self, name: str) -> list[str]:
        """The second name is that of transformers' own module, which an adapter has too."""
        renamed = name.replace(_PROJECTOR, f"{_PROJECTOR}.multimodal_embedder")
        return [name, renamed.replace(_EMBEDDER, _PROJECTOR)]

    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        spec, (rows, columns), embeddings = self.spec, layout.grid, []
        squares = self.squares(pixels, self._embedder.token_pixels, layers.device)
        table = layers.vector(spec.positions)
        positions = (table[None, :columns, 0] + table[:rows, None, 1]).flatten(0, 1)
        for some in layers.row_slices(len(squares), spec.dense, spec.projection):
            x = layers.layer_norm(spec.pixel_norm, squares[some], _LAYER_NORM_EPSILON)
            x = layers.linear(spec.dense, x)
            x = layers.layer_norm(spec.dense_norm, x, _LAYER_NORM_EPSILON) + positions[some]
            x = layers.layer_norm(spec.position_norm, x, _LAYER_NORM_EPSILON)
            embeddings.append(layers.linear(spec.projection, self.normed(x)))
            yield
        return torch.cat(embeddings)
