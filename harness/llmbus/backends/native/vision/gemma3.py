"""Gemma 3. A picture is scaled to SigLIP's square, and its patches are averaged into tokens."""

import math
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import torch
from PIL.Image import Image, Resampling

from llmbus.backends.native.spec import Vector, WeightsSpec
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

_PROJECTOR = "model.multi_modal_projector"


class _Tower(SiglipConfig, frozen=True, kw_only=True):
    model_type: Literal["siglip_vision_model"] = "siglip_vision_model"


class _Config(msgspec.Struct):
    vision_config: _Tower
    mm_tokens_per_image: Size = 256


class _Size(msgspec.Struct, frozen=True):
    height: Size
    width: Size


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    resample: Resampling = Resampling.BILINEAR
    size: _Size = _Size(224, 224)
    image_seq_length: Size = 256
    do_resize: Literal[True] = True
    do_pan_and_scan: Literal[False] = False


@dataclass(frozen=True)
class _Spec(WeightsSpec):
    siglip: Siglip
    norm: Vector
    projection: Vector  # It is stored with its inputs first, unlike a linear layer.


class Gemma3(VisionFamily):
    placeholder, token = "<start_of_image>", "<image_soft_token>"
    spec: _Spec
    preprocessing: _Preprocessing

    def __init__(self, configs: VisionConfigs) -> None:
        config = msgspec.convert(configs.model, _Config)
        self.preprocessing = msgspec.convert(configs.processor, _Preprocessing)
        tower, tokens = config.vision_config, config.mm_tokens_per_image
        self.epsilon, self.whole_image_tokens = tower.layer_norm_eps, tokens
        self._pixels, self._side = tower.image_size, math.isqrt(tokens)
        if self.preprocessing.size != _Size(self._pixels, self._pixels):
            raise NotFused("its pictures are not of the tower's own size")
        if tower.image_size % (self._side * tower.patch_size) or self._side**2 != tokens:
            raise NotFused("its patches do not divide evenly into tokens")
        if self.preprocessing.image_seq_length != tokens:
            raise NotFused("its processor and its config disagree on the tokens of an image")
        check_budget(configs, tokens)
        width = tower.hidden_size
        self.spec = _Spec(
            siglip("model.vision_tower.vision_model", tower),
            Vector(f"{_PROJECTOR}.mm_soft_emb_norm.weight", (width,), offset=1.0),
            Vector(f"{_PROJECTOR}.mm_input_projection_weight", (width, configs.text_width)),
        )

    def keys_of(self, name: str) -> list[str]:
        """Transformers 5 saves the tower without its inner prefix."""
        return [name, name.replace(".vision_model.", ".")]

    def layout(self, width: int, height: int) -> ImageLayout:
        tokens = self.whole_image_tokens
        markup = f"\n\n{self.placeholder}{self.token * tokens}<end_of_image>\n\n"
        return ImageLayout(markup, tokens, (self._side, self._side))

    def pixels(self, image: Image, layout: ImageLayout) -> Pixels:
        return np.array(image.resize((self._pixels, self._pixels), self.preprocessing.resample))

    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        values = self.preprocessing.normalised(pixels, layers.device)
        features = yield from self.spec.siglip.encode(layers, values)
        side, norm = self._side, layers.vector(self.spec.norm)
        joined = math.isqrt(len(features)) // side
        pooled = features.view(side, joined, side, joined, -1).mean((1, 3)).flatten(0, 1)
        normed = torch.rms_norm(pooled, norm.shape, norm, self.epsilon)
        return normed @ layers.vector(self.spec.projection)
