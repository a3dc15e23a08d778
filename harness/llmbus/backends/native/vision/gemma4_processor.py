"""What all the Gemma 4s share: a picture keeps its shape, and is scaled to a budget of tokens."""

import math
from typing import Literal

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from llmbus.backends.native.vision.family import (
    Pixels,
    Preprocessing,
    VisionConfigs,
    VisionFamily,
    check_budget,
)
from llmbus.backends.native.vision.siglip import Size
from llmbus.media.pictures import ImageLayout
from llmbus.protocol.errors import NotFused

_BUDGETS = 70, 140, 280, 560, 1120  # The models were trained with these numbers of tokens.


class Patches(msgspec.Struct, frozen=True):
    """The fields that every `vision_config` has. A token stands for a square of patches."""

    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    rms_norm_eps: float = 1e-6

    @property
    def token_pixels(self) -> int:
        return self.patch_size * self.pooling_kernel_size


class _Text(msgspec.Struct):
    use_bidirectional_attention: Literal["vision"] | None = None
    pad_token_id: Literal[0] = 0  # The runner looks this token up for the rows of an image.


class _Preprocessing(Preprocessing, frozen=True, kw_only=True):
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    image_std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    do_resize: Literal[True] = True
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280


class Gemma4Processor(VisionFamily):
    """A family that lacks only its tower. The grid of a layout counts tokens."""

    placeholder = token = "<|image|>"
    preprocessing: _Preprocessing

    def read_processor(self, configs: VisionConfigs, patches: Patches, longest: int) -> None:
        """`longest` is the most tokens along one side that the tower has positions for."""
        self.preprocessing = own = msgspec.convert(configs.processor, _Preprocessing)
        self.epsilon, self._token_pixels = patches.rms_norm_eps, patches.token_pixels
        sizes = {(each.patch_size, each.pooling_kernel_size) for each in (own, patches)}
        if len(sizes) > 1:
            raise NotFused("its processor and its config disagree on the patches")
        check_budget(configs, _BUDGETS[0])
        most = min(own.max_soft_tokens, configs.max_image_tokens or _BUDGETS[-1])
        self._budget = max(each for each in _BUDGETS if each <= most)
        if longest < self._budget:
            raise NotFused("it has too few position embeddings for a long picture")
        if msgspec.convert(configs.model["text_config"], _Text).use_bidirectional_attention:
            self.whole_image_tokens = self._budget

    def layout(self, width: int, height: int) -> ImageLayout:
        """A picture that is too thin for one row or column of tokens is stretched to one."""
        side, budget = self._token_pixels, self._budget
        # The processor rounds in this order, and the last bit can decide about a row.
        factor = math.sqrt(budget * side**2 / (width * height))
        rows, columns = (math.floor(factor * each / side) for each in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, budget)
        elif not columns:
            rows, columns = min(height // width, budget), 1
        tokens = rows * columns
        return ImageLayout(f"<|image>{self.token * tokens}<image|>", tokens, (rows, columns))

    def pixels(self, image: Image, layout: ImageLayout) -> Pixels:
        height, width = (each * self._token_pixels for each in layout.grid)
        return np.array(image.resize((width, height), self.preprocessing.resample))

    def squares(self, pixels: Pixels, size: int, device: torch.device) -> Tensor:
        """Cuts a picture into rows of [size, size, 3], with the channels last."""
        values = self.preprocessing.normalised(pixels, device)
        grid = values.view(len(values) // size, size, -1, 3 * size)
        return grid.transpose(1, 2).reshape(-1, 3 * size**2)

    def normed(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], weight, self.epsilon)
