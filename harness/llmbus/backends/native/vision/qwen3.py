"""Qwen3-VL and Qwen3.5, whose towers add learned positions that are stretched to each picture.

Qwen3-VL also takes features from inside its tower, for the decoder's first layers. They follow a
token's embedding in its row, where `native/deepstack.py` finds them.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import msgspec
import torch
from torch import Tensor

from llmbus.backends.native.encoders.spec import NormSpec
from llmbus.backends.native.spec import LinearSpec, Vector, WeightsSpec
from llmbus.backends.native.vision.family import Pixels, VisionConfigs
from llmbus.backends.native.vision.grids import ACTIVATIONS, ActivationName, patch_places, project
from llmbus.backends.native.vision.layers import Block, TowerLayers
from llmbus.backends.native.vision.qwen import VISUAL, QwenTowerConfig, QwenVision
from llmbus.backends.native.vision.siglip import Size
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout


class _Tower(QwenTowerConfig, frozen=True, kw_only=True):
    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    patch_size: Size = 16
    hidden_act: ActivationName = "gelu_pytorch_tanh"
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)

    def block(self, name: str) -> Block:
        width, wide, act = self.hidden_size, self.intermediate_size, ACTIVATIONS[self.hidden_act]
        return Block(
            NormSpec.named(f"{name}.norm1", width),
            LinearSpec(((f"{name}.attn.qkv", 3 * width),), width, True),
            LinearSpec(((f"{name}.attn.proj", width),), width, True),
            NormSpec.named(f"{name}.norm2", width),
            LinearSpec(((f"{name}.mlp.linear_fc1", wide),), width, True),
            LinearSpec(((f"{name}.mlp.linear_fc2", width),), wide, True, activation=act),
            self.num_heads,
        )


class _TowerWithoutDeepstack(_Tower, frozen=True, kw_only=True):
    deepstack_visual_indexes: tuple[()] = ()


@dataclass(frozen=True)
class _Merger:
    norm: NormSpec  # It is as wide as a patch, or as all the patches of a token.
    mlp: tuple[LinearSpec, ...]

    def apply(self, layers: TowerLayers, x: Tensor) -> Slices:
        x = layers.layer_norm(self.norm, x.view(-1, *self.norm.weight.shape))
        return project(layers, self.mlp, x.view(-1, self.mlp[0].inputs))


@dataclass(frozen=True)
class _Spec(WeightsSpec):
    patches: Vector
    patch_bias: Vector
    positions: Vector
    blocks: tuple[Block, ...]
    merger: _Merger
    deepstack: tuple[_Merger, ...]


class Qwen3Vision(QwenVision):
    _CONFIG: ClassVar[type[_Tower]] = _Tower
    spec: _Spec

    def __init__(self, configs: VisionConfigs) -> None:
        tower = msgspec.convert(configs.model["vision_config"], self._CONFIG)
        super().__init__(configs, tower)
        self._tapped, width = tower.deepstack_visual_indexes, tower.hidden_size
        side = math.isqrt(tower.num_position_embeddings)

        def merger(name: str, norm_width: int) -> _Merger:
            mlp = tower.merger(f"{name}.linear_fc1", f"{name}.linear_fc2", configs.text_width)
            return _Merger(NormSpec.named(f"{name}.norm", norm_width), mlp)

        self.spec = _Spec(
            tower.patches(),
            Vector(f"{VISUAL}.patch_embed.proj.bias", (width,)),
            Vector(f"{VISUAL}.pos_embed.weight", (side, side, width)),
            tuple(tower.block(f"{VISUAL}.blocks.{n}") for n in range(tower.depth)),
            merger(f"{VISUAL}.merger", width),
            tuple(
                merger(f"{VISUAL}.deepstack_merger_list.{n}", tower.merged_width)
                for n in range(len(self._tapped))
            ),
        )

    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        spec, features = self.spec, []
        rotation = self._rotation(layers, patch_places(layout.grid, self._merge))
        x = yield from self._embed(layers, spec.patches, pixels)
        x += layers.vector(spec.patch_bias)
        x += self._positions(layers, *layout.grid)
        for index, block in enumerate(spec.blocks):
            yield from layers.block(block, x, [len(x)], rotation)
            if index in self._tapped:
                merger = spec.deepstack[self._tapped.index(index)]
                features.append((yield from merger.apply(layers, x)))
        return torch.cat([(yield from spec.merger.apply(layers, x)), *features], 1)

    def _positions(self, layers: TowerLayers, rows: int, columns: int) -> Tensor:
        """Returns the learned positions, [patches, width], for a grid of that many tokens."""
        table, merge = layers.vector(self.spec.positions).permute(2, 0, 1)[None], self._merge
        stretched: Tensor = torch.nn.functional.interpolate(
            table, (rows * merge, columns * merge), mode="bilinear", align_corners=True
        )
        squares = stretched.view(-1, rows, merge, columns, merge).permute(1, 3, 2, 4, 0)
        return squares.flatten(0, 3)


class Qwen35Vision(Qwen3Vision):
    _CONFIG = _TowerWithoutDeepstack
