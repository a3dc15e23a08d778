"""Idefics3, which is also SmolVLM and granite-docling.

A picture is cut into square tiles, and the whole of it is one more. Each tile goes through SigLIP
by itself, and neighbouring patches are then joined into one token.
"""

import math
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import torch
from PIL.Image import Image, Resampling

from llmbus.backends.native.spec import LinearSpec, WeightsSpec
from llmbus.backends.native.vision.family import (
    Pixels,
    Preprocessing,
    VisionConfigs,
    VisionFamily,
    check_budget,
)
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.backends.native.vision.siglip import Siglip, SiglipConfig, Size, siglip
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout
from llmbus.protocol.errors import NotFused

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096


class _Tower(SiglipConfig, frozen=True, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class _Config(msgspec.Struct):
    vision_config: _Tower
    scale_factor: Size = 2


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Size


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    resample: Resampling = Resampling.LANCZOS
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_resize: Literal[True] = True
    do_image_splitting: bool = True


@dataclass(frozen=True)
class _Spec(WeightsSpec):
    siglip: Siglip
    projection: LinearSpec


class Idefics3(VisionFamily):
    placeholder = token = "<image>"
    spec: _Spec
    preprocessing: _Preprocessing

    def __init__(self, configs: VisionConfigs) -> None:
        config = msgspec.convert(configs.model, _Config)
        self.preprocessing = msgspec.convert(configs.processor, _Preprocessing)
        tower, self._joined = config.vision_config, config.scale_factor
        self.epsilon, self._tile, self._side = tower.layer_norm_eps, tower.image_size, tower.side
        if (
            self.preprocessing.max_image_size.longest_edge != self._tile
            or tower.side % self._joined
        ):
            raise NotFused("its tiles are not of the tower's own size")
        self._tile_tokens = (tower.side // self._joined) ** 2
        check_budget(configs, self._tile_tokens)
        self._most_tiles = (configs.max_image_tokens or math.inf) / self._tile_tokens
        projection = ("model.connector.modality_projection.proj", configs.text_width)
        self.spec = _Spec(
            siglip("model.vision_model", tower),
            LinearSpec((projection,), tower.hidden_size * self._joined**2),
        )

    def layout(self, width: int, height: int) -> ImageLayout:
        _, (rows, columns) = self._sizes(width, height)
        tile, markup = self.token * self._tile_tokens, ""
        if rows * columns > 1:
            for row in range(1, rows + 1):
                places = (f"<row_{row}_col_{column}>" for column in range(1, columns + 1))
                markup += "".join(_AROUND + place + tile for place in places) + "\n"
            markup += "\n"
        markup += _AROUND + _WHOLE + tile + _AROUND
        return ImageLayout(markup, _tiles(rows, columns) * self._tile_tokens, (rows, columns))

    def pixels(self, image: Image, layout: ImageLayout) -> Pixels:
        """Returns [tiles, side, side, 3]. Each scaling is one that the model's processor makes."""
        resample, tile = self.preprocessing.resample, self._tile
        size, (rows, columns) = self._sizes(*image.size)
        image = image.resize(size, resample).resize((columns * tile, rows * tile), resample)
        whole = np.array(image.resize((tile, tile), resample))[None]
        if rows * columns == 1:
            return whole
        tiles = np.asarray(image).reshape(rows, tile, columns, tile, 3).swapaxes(1, 2)
        return np.concatenate([tiles.reshape(-1, tile, tile, 3), whole])

    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        side, joined, embeddings = self._side // self._joined, self._joined, []
        for tile in pixels:
            values = self.preprocessing.normalised(tile, layers.device)
            features = yield from self.spec.siglip.encode(layers, values)
            squares = features.view(side, joined, side, -1).transpose(1, 2).reshape(side**2, -1)
            embeddings.append(layers.linear(self.spec.projection, squares))
        return torch.cat(embeddings)

    def _sizes(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the size that a picture is first scaled to, and its rows and columns of tiles.

        The longer side loses a tile at a time, until the tiles fit --max-image-tokens.
        """
        edge = min(self.preprocessing.size.longest_edge, _LONGEST_EDGE)
        while True:
            # The processor rounds in this order, and a pixel more or less changes the tiles.
            ratio, is_wide = width / height, width >= height
            short = int(edge / ratio if is_wide else edge * ratio)
            short = max(1, short + short % 2)
            size = (edge, short) if is_wide else (short, edge)
            if not self.preprocessing.do_image_splitting:
                return size, (1, 1)
            ratio, along = size[0] / size[1], math.ceil(max(size) / self._tile)
            across = int(along * self._tile / ratio if ratio >= 1 else along * self._tile * ratio)
            across = max(1, math.ceil(across / self._tile))
            if _tiles(along, across) <= self._most_tiles:
                return size, (across, along) if ratio >= 1 else (along, across)
            edge = (along - 1) * self._tile


def _tiles(rows: int, columns: int) -> int:
    return rows * columns + (rows * columns > 1)
