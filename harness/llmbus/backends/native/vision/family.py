"""What a family of vision models must say about itself. It holds no kernel and no weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from torch import Tensor

from llmbus.backends.native.spec import WeightsSpec
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout
from llmbus.protocol import LoadError
from llmbus.protocol.errors import NotFused

Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class VisionConfigs:
    """A checkpoint's settings, in transformers' form."""

    model: Mapping[str, Any]  # This is the whole of config.json.
    processor: Mapping[str, Any]  # These are the settings of the processor and its image processor.
    text_width: int
    max_image_tokens: int | None


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that all image processors share. A family's subclass adds its own."""

    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    resample: Resampling = Resampling.BICUBIC

    def normalised(self, pixels: Pixels, device: torch.device) -> Tensor:
        """Returns bytes of the shape [..., 3] as the floats that the tower was trained on."""
        values = torch.from_numpy(pixels).to(device).float()
        values = values * self.rescale_factor if self.do_rescale else values
        if not self.do_normalize:
            return values
        return (values - values.new_tensor(self.image_mean)) / values.new_tensor(self.image_std)


class VisionFamily(ABC):
    """One model's image processor and tower. Raises NotFused for settings that it cannot follow."""

    placeholder: ClassVar[str]  # `media/pictures.py` explains these three.
    token: ClassVar[str]
    around: ClassVar[tuple[str, str]] = "", ""
    spec: WeightsSpec
    preprocessing: Preprocessing
    epsilon: float  # Its norms add this.
    # If the decoder attends both ways inside an image, this is the most tokens that one has.
    whole_image_tokens = 0

    @abstractmethod
    def __init__(self, configs: VisionConfigs) -> None: ...

    @classmethod
    def read(cls, configs: VisionConfigs) -> Self:
        try:
            return cls(configs)
        except msgspec.ValidationError as error:
            raise NotFused(f"it cannot follow the settings of the tower ({error})") from None

    def keys_of(self, name: str) -> list[str]:
        """Returns the names that a tensor of the spec may have in a checkpoint."""
        return [name]

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout: ...

    @abstractmethod
    def pixels(self, image: Image, layout: ImageLayout) -> Pixels:
        """Scales and cuts a picture. It runs on another thread, and so uses no torch."""

    @abstractmethod
    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        """Yields after each slice of work, and returns the embeddings of the image tokens."""


def check_budget(configs: VisionConfigs, least: int) -> None:
    if configs.max_image_tokens and configs.max_image_tokens < least:
        raise LoadError(f"--max-image-tokens must be at least {least} for this model")


def as_patches(values: Tensor, size: int) -> Tensor:
    """Cuts [height, width, 3] into rows of [3, size, size], as a convolution's weights lie."""
    height, width, channels = values.shape
    grid = values.view(height // size, size, width // size, size, channels)
    return grid.permute(0, 2, 4, 1, 3).reshape(-1, channels * size * size)
