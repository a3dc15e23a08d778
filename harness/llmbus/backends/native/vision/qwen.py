"""What Qwen's vision models share: their image processor, and the shape of their towers.

A picture keeps about its size and proportions, within a least and a most number of pixels.
"""

import math
from typing import Annotated, Literal

import msgspec
import numpy as np
from PIL.Image import Image
from torch import Tensor

from llmbus.backends.native.spec import LinearSpec, Vector
from llmbus.backends.native.vision.family import Pixels, VisionConfigs, VisionFamily
from llmbus.backends.native.vision.grids import (
    GridConfig,
    GridPreprocessing,
    axial_rotation,
    embed_patches,
    too_thin,
)
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.backends.native.vision.siglip import Size
from llmbus.execution.image_encoder import Slices
from llmbus.kernels.operations import Activation
from llmbus.media.pictures import ImageLayout
from llmbus.protocol.errors import NotFused

VISUAL = "model.visual"
_MOST_RATIO = 200
_Area = Annotated[float, msgspec.Meta(ge=1)]


class QwenTowerConfig(GridConfig, frozen=True, kw_only=True):
    """The fields of a `vision_config` that all generations have. Each gives its own defaults."""

    depth: Size
    hidden_size: Size
    intermediate_size: Size
    patch_size: Size
    num_heads: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    in_channels: Literal[3] = 3

    @property
    def merged_width(self) -> int:
        return self.hidden_size * self.spatial_merge_size**2

    def patches(self) -> Vector:
        shape = self.hidden_size, 3, self.temporal_patch_size, self.patch_size, self.patch_size
        return Vector(f"{VISUAL}.patch_embed.proj.weight", shape)

    def merger(self, first: str, second: str, outputs: int) -> tuple[LinearSpec, LinearSpec]:
        """Returns the MLP that makes one embedding of a token's patches."""
        width = self.merged_width
        return (
            LinearSpec(((first, width),), width, True),
            LinearSpec(((second, outputs),), width, True, activation=Activation.EXACT_GELU),
        )


class _Areas(msgspec.Struct, frozen=True):
    """Despite their names, both count the pixels of a whole picture."""

    shortest_edge: _Area = 56 * 56
    longest_edge: _Area = 28 * 28 * 1280


class _Preprocessing(GridPreprocessing, frozen=True, kw_only=True):
    size: _Areas = _Areas()
    min_pixels: _Area | None = None  # These two are older, and overrule `size`.
    max_pixels: _Area | None = None
    patch_size: Size = 14
    merge_size: Size = 2


class QwenVision(VisionFamily):
    """A layout's grid counts tokens, which the decoder's M-RoPE relies on."""

    placeholder = token = "<|image_pad|>"
    around = "<|vision_start|>", "<|vision_end|>"
    epsilon = 1e-6
    preprocessing: _Preprocessing

    def __init__(self, configs: VisionConfigs, tower: QwenTowerConfig) -> None:
        self.preprocessing = given = msgspec.convert(configs.processor, _Preprocessing)
        if (given.patch_size, given.merge_size) != (tower.patch_size, tower.spatial_merge_size):
            raise NotFused("the processor's patches are not those of the tower")
        self._merge, self._side = given.merge_size, given.merge_size * given.patch_size
        self._budget = configs.max_image_tokens
        self._frequencies = tower.frequencies(tower.hidden_size, tower.num_heads)[::2]

    def layout(self, width: int, height: int) -> ImageLayout:
        if max(width, height) > _MOST_RATIO * min(width, height):
            raise too_thin(width, height, _MOST_RATIO)
        given, side = self.preprocessing, self._side
        least = given.min_pixels or given.size.shortest_edge
        most = given.max_pixels or given.size.longest_edge

        # The processor divides in these orders, and another might round to another grid.
        def within(area: float) -> list[int]:
            shrink = math.sqrt(height * width / area)
            return [max(1, math.floor(each / shrink / side)) for each in (height, width)]

        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            rows, columns = within(most)
        elif rows * columns * side**2 < least:
            growth = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(each * growth / side) for each in (height, width))
        if self._budget and rows * columns > self._budget:
            # A picture that is only one token high cannot keep its proportions.
            rows, columns = (min(each, self._budget) for each in within(self._budget * side**2))
        return ImageLayout(self.token * (rows * columns), rows * columns, (rows, columns))

    def pixels(self, image: Image, layout: ImageLayout) -> Pixels:
        rows, columns = layout.grid
        size = columns * self._side, rows * self._side
        return np.array(image.resize(size, self.preprocessing.resample))

    def _embed(self, layers: TowerLayers, patches: Vector, pixels: Pixels) -> Slices:
        # The tower takes video, and a picture as equal frames. So their weights add up.
        weight = layers.vector(patches).sum(2)
        return embed_patches(self.preprocessing, pixels, weight, self._merge)

    def _rotation(self, layers: TowerLayers, places: Tensor) -> Tensor:
        return axial_rotation(places, self._frequencies, self._frequencies).to(layers.device)
