"""SigLIP's vision transformer, which takes square pictures of one size. Several families use it."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from torch import Tensor

from llmbus.backends.native.encoders.spec import NormSpec
from llmbus.backends.native.spec import LinearSpec, Vector
from llmbus.backends.native.vision.family import as_patches
from llmbus.backends.native.vision.layers import Block, TowerLayers
from llmbus.execution.image_encoder import Slices
from llmbus.kernels.operations import Activation

Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
_ACTIVATIONS = {"gelu_pytorch_tanh": Activation.GELU, "gelu": Activation.EXACT_GELU}


class SiglipConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of a `vision_config`, with SigLIP's defaults."""

    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    image_size: Size = 224
    patch_size: Size = 16
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"
    num_channels: Literal[3] = 3

    @property
    def side(self) -> int:
        """Returns the patches along one side."""
        return self.image_size // self.patch_size


@dataclass(frozen=True)
class Siglip:
    """The weights of the transformer."""

    patches: Vector
    patch_bias: Vector
    positions: Vector
    blocks: tuple[Block, ...]
    final_norm: NormSpec

    def encode(self, layers: TowerLayers, values: Tensor) -> Slices:
        """Returns the features, [patches, width], of normalised pixels, [side, side, 3]."""
        weight = layers.vector(self.patches)
        x = layers.vector(self.positions) + layers.vector(self.patch_bias)
        x.addmm_(as_patches(values, weight.shape[-1]), weight.flatten(1).T)
        for block in self.blocks:
            yield from layers.block(block, x, [len(x)])
        return layers.layer_norm(self.final_norm, x)


def siglip(prefix: str, config: SiglipConfig) -> Siglip:
    """Returns the weights under the names that they have behind `prefix` in a checkpoint."""
    width, wide, patch = config.hidden_size, config.intermediate_size, config.patch_size

    def block(layer: str) -> Block:
        activation = _ACTIVATIONS[config.hidden_act]
        return Block(
            NormSpec.named(f"{layer}.layer_norm1", width),
            LinearSpec(tuple((f"{layer}.self_attn.{p}_proj", width) for p in "qkv"), width, True),
            LinearSpec(((f"{layer}.self_attn.out_proj", width),), width, True),
            NormSpec.named(f"{layer}.layer_norm2", width),
            LinearSpec(((f"{layer}.mlp.fc1", wide),), width, True),
            LinearSpec(((f"{layer}.mlp.fc2", width),), wide, True, activation=activation),
            config.num_attention_heads,
        )

    return Siglip(
        Vector(f"{prefix}.embeddings.patch_embedding.weight", (width, 3, patch, patch)),
        Vector(f"{prefix}.embeddings.patch_embedding.bias", (width,)),
        Vector(f"{prefix}.embeddings.position_embedding.weight", (config.side**2, width)),
        tuple(block(f"{prefix}.encoder.layers.{n}") for n in range(config.num_hidden_layers)),
        NormSpec.named(f"{prefix}.post_layernorm", width),
    )
