"""Mistral Small 3.1 and its successors, and Ministral 3. They have Pixtral's tower.

A picture keeps its size, up to a longest edge. In the prompt, a token ends each of its rows.
"""

import math
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import torch
from PIL.Image import Image

from llmbus.backends.native.families import spec_of
from llmbus.backends.native.spec import LinearSpec, Vector, WeightsSpec
from llmbus.backends.native.vision.family import Pixels, VisionConfigs, VisionFamily
from llmbus.backends.native.vision.grids import (
    ACTIVATIONS,
    ActivationName,
    GridConfig,
    GridPreprocessing,
    axial_rotation,
    embed_patches,
    patch_places,
    project,
    too_thin,
)
from llmbus.backends.native.vision.layers import Block, TowerLayers
from llmbus.backends.native.vision.siglip import Size
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout

_TOWER, _PROJECTOR = "model.vision_tower", "model.multi_modal_projector"


class _Tower(GridConfig, frozen=True, kw_only=True):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    patch_size: Size = 16
    hidden_act: ActivationName = "gelu"
    num_channels: Literal[3] = 3

    def block(self, name: str) -> Block:
        width, wide, gate = self.hidden_size, self.intermediate_size, ACTIVATIONS[self.hidden_act]
        qkv = tuple((f"{name}.attention.{part}_proj", width) for part in "qkv")
        gate_up = tuple((f"{name}.feed_forward.{part}_proj", wide) for part in ("gate", "up"))
        return Block(
            None,
            LinearSpec(qkv, width, norm=Vector(f"{name}.attention_norm.weight", (width,))),
            LinearSpec(((f"{name}.attention.o_proj", width),), width),
            None,
            LinearSpec(gate_up, width, norm=Vector(f"{name}.ffn_norm.weight", (width,))),
            LinearSpec(((f"{name}.feed_forward.down_proj", width),), wide, gate=gate),
            self.num_attention_heads,
        )


class _Config(msgspec.Struct):
    vision_config: _Tower
    spatial_merge_size: Size = 2
    multimodal_projector_bias: bool = False
    projector_hidden_act: ActivationName = "gelu"
    vision_feature_layer: Literal[-1] = -1

    def projector(self, outputs: int) -> tuple[LinearSpec, ...]:
        width, bias = self.vision_config.hidden_size, self.multimodal_projector_bias
        merging, act = f"{_PROJECTOR}.patch_merger.merging_layer", self.projector_hidden_act
        return (
            LinearSpec(((merging, width),), width * self.spatial_merge_size**2),
            LinearSpec(((f"{_PROJECTOR}.linear_1", outputs),), width, bias),
            LinearSpec(
                ((f"{_PROJECTOR}.linear_2", outputs),), outputs, bias, activation=ACTIVATIONS[act]
            ),
        )


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Size


class _Preprocessing(GridPreprocessing, frozen=True, kw_only=True):
    size: _Edge = _Edge(1024)
    # Other makers' models have this tower under other tokens, which they also arrange otherwise.
    image_token: Literal["[IMG]"] = "[IMG]"
    image_break_token: Literal["[IMG_BREAK]"] = "[IMG_BREAK]"
    image_end_token: Literal["[IMG_END]"] = "[IMG_END]"


@dataclass(frozen=True)
class _Spec(WeightsSpec):
    patches: Vector
    first_norm: Vector
    blocks: tuple[Block, ...]
    final_norm: Vector
    projector: tuple[LinearSpec, ...]


class Mistral3Vision(VisionFamily):
    placeholder = token = "[IMG]"
    epsilon = 1e-5
    spec: _Spec
    preprocessing: _Preprocessing

    def __init__(self, configs: VisionConfigs) -> None:
        config = msgspec.convert(configs.model, _Config)
        self.preprocessing = msgspec.convert(configs.processor, _Preprocessing)
        tower, self._merge = config.vision_config, config.spatial_merge_size
        width, patch = tower.hidden_size, tower.patch_size
        self._side, self._budget = patch * self._merge, configs.max_image_tokens or math.inf
        self._frequencies = tower.frequencies(width, tower.num_attention_heads)
        self._final_epsilon = spec_of(configs.model).epsilon  # The projector takes the decoder's.
        layers = (f"{_TOWER}.transformer.layers.{n}" for n in range(tower.num_hidden_layers))
        self.spec = _Spec(
            Vector(f"{_TOWER}.patch_conv.weight", (width, 3, patch, patch)),
            Vector(f"{_TOWER}.ln_pre.weight", (width,)),
            tuple(map(tower.block, layers)),
            Vector(f"{_PROJECTOR}.norm.weight", (width,)),
            config.projector(configs.text_width),
        )

    def layout(self, width: int, height: int) -> ImageLayout:
        """The longer side loses a token at a time, until the grid fits --max-image-tokens."""
        given, side = self.preprocessing, self._side

        def within(edge: int) -> list[int]:
            shrink = max(1, max(width, height) / edge)
            return [math.ceil(math.floor(each / shrink) / side) for each in (height, width)]

        rows, columns = within(given.size.longest_edge)
        if not (rows and columns):
            raise too_thin(width, height, given.size.longest_edge)
        while rows * columns > self._budget:
            rows, columns = (max(1, each) for each in within((max(rows, columns) - 1) * side))
        markup = given.image_break_token.join([self.token * columns] * rows)
        return ImageLayout(markup + given.image_end_token, rows * columns, (rows, columns))

    def pixels(self, image: Image, layout: ImageLayout) -> Pixels:
        rows, columns = layout.grid
        size = columns * self._side, rows * self._side
        return np.array(image.resize(size, self.preprocessing.resample))

    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        spec, places = self.spec, patch_places(layout.grid, self._merge)
        rotation = axial_rotation(places, self._frequencies[::2], self._frequencies[1::2])
        rotation, weight = rotation.to(layers.device), layers.vector(spec.patches)
        x = yield from embed_patches(self.preprocessing, pixels, weight, self._merge)
        x = torch.rms_norm(x, x.shape[1:], layers.vector(spec.first_norm), self.epsilon)
        for block in spec.blocks:
            yield from layers.block(block, x, [len(x)], rotation)
        x = torch.rms_norm(x, x.shape[1:], layers.vector(spec.final_norm), self._final_epsilon)
        # The projector takes the first channel of each of a token's patches, then the second.
        merged = x.view(layout.tokens, self._merge**2, -1).transpose(1, 2).flatten(1)
        return (yield from project(layers, spec.projector, merged))
