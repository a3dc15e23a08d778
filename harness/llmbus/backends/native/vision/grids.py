"""The parts that towers share if they take a whole picture of any size, as one grid of patches.

A square of `merge` by `merge` patches becomes one token. Patches are kept in the order of their
tokens, so merging is only a reshape.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from llmbus.backends.native.spec import LinearSpec
from llmbus.backends.native.vision.family import Pixels, Preprocessing, as_patches
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.execution.image_encoder import Slices
from llmbus.kernels.operations import MAX_HEAD, Activation
from llmbus.protocol import RequestError
from llmbus.protocol.errors import NotFused

Theta = Annotated[float, msgspec.Meta(gt=1)]
ActivationName = Literal["silu", "gelu", "gelu_pytorch_tanh"]
ACTIVATIONS = {
    "silu": Activation.SILU,
    "gelu": Activation.EXACT_GELU,
    "gelu_pytorch_tanh": Activation.GELU,
}


class GridPreprocessing(Preprocessing, frozen=True, kw_only=True):
    """The means and deviations default to CLIP's."""

    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)
    do_resize: Literal[True] = True
    do_center_crop: Literal[False] = False


class _AxialRope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Theta | None = None


class GridConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a `vision_config` for RoPE along the rows and the columns."""

    rope_parameters: _AxialRope | None = None
    rope_theta: Theta = 10_000.0  # Configs had it here before transformers 5.

    def frequencies(self, width: int, heads: int) -> Tensor:
        """Returns the inverse frequencies of plain RoPE over a whole head."""
        if width % (4 * heads) or max(heads, width // heads) > MAX_HEAD:
            raise NotFused("the tower's heads do not divide evenly, or are too large")
        theta = (self.rope_parameters and self.rope_parameters.rope_theta) or self.rope_theta
        dim = width // heads
        return 1 / theta ** (torch.arange(0, dim, 2).float() / dim)


def too_thin(width: int, height: int, ratio: int) -> RequestError:
    problem = f"an image of {width} by {height} pixels is too thin for this model"
    cure = f"crop or pad it, so that one side is at most {ratio} times the other"
    return RequestError("bad_request", f"{problem}; {cure}")


def patch_places(grid: tuple[int, int], merge: int) -> Tensor:
    """Returns each patch's row and column, [tokens, merge ** 2, 2], for a `grid` of tokens."""
    rows, columns = grid
    places = torch.cartesian_prod(torch.arange(rows * merge), torch.arange(columns * merge))
    return places.view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(-1, merge**2, 2)


def axial_rotation(places: Tensor, of_rows: Tensor, of_columns: Tensor) -> Tensor:
    """Returns the patches' rotation as attention takes it, given the frequencies of each axis."""
    row, column = places.reshape(-1, 2, 1).unbind(1)
    angles = torch.cat([row * of_rows, column * of_columns], 1)
    return torch.cat([angles.cos(), angles.sin(), torch.ones(len(angles), 1)], 1)


def embed_patches(
    preprocessing: Preprocessing, pixels: Pixels, weight: Tensor, merge: int
) -> Slices:
    """Applies a convolution's `weight`, [width, 3, size, size], and returns [patches, width].

    It takes one row of tokens at a time, so that a large picture is never held as floats.
    """
    size, bands = weight.shape[-1], []
    for top in range(0, len(pixels), merge * size):
        values = preprocessing.normalised(pixels[top : top + merge * size], weight.device)
        patches = as_patches(values, size).view(merge, -1, merge, 3 * size**2).transpose(0, 1)
        bands.append(patches.flatten(0, 2) @ weight.flatten(1).T)
        yield
    return torch.cat(bands)


def project(layers: TowerLayers, linears: Sequence[LinearSpec], x: Tensor) -> Slices:
    """Returns `x` after each of the linear operations in turn."""
    parts = []
    for rows in layers.row_slices(len(x), *linears):
        part = x[rows]
        for linear in linears:
            part = layers.linear(linear, part)
        parts.append(part)
        yield
    return torch.cat(parts)
