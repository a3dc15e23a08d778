"""Gemma 4's tower: a transformer with a RoPE for each axis. Its patches are pooled into tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import gelu

from llmbus.backends.native.spec import LinearSpec, Vector, WeightsSpec
from llmbus.backends.native.vision.family import Pixels, VisionConfigs
from llmbus.backends.native.vision.gemma4_processor import Gemma4Processor, Patches
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.backends.native.vision.siglip import Size
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout
from llmbus.protocol.errors import NotFused

_TOWER = "model.vision_tower"


class _Rope(msgspec.Struct, frozen=True):
    rope_type: Literal["default", "axial"] = "axial"  # Both names mean the same here.
    rope_theta: Annotated[float, msgspec.Meta(gt=0)] = 100.0


class _Tower(Patches, frozen=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Annotated[Size, msgspec.Meta(multiple_of=4)] = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rope_parameters: _Rope | None = None
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


@dataclass(frozen=True)
class _Clipped:
    """A linear layer. In the smaller models, each has bounds of its own on both sides."""

    linear: LinearSpec
    input_bounds: tuple[Vector, ...]
    output_bounds: tuple[Vector, ...]

    def __call__(self, layers: TowerLayers, x: Tensor) -> Tensor:
        if not self.input_bounds:
            return layers.linear(self.linear, x)
        x = x.clamp(*map(layers.vector, self.input_bounds))
        return layers.linear(self.linear, x).clamp_(*map(layers.vector, self.output_bounds))


@dataclass(frozen=True)
class _Layer:
    """A transformer layer with a norm on both sides of each block, and on each head."""

    qkv: tuple[_Clipped, ...]
    out: _Clipped
    gate: _Clipped
    up: _Clipped
    down: _Clipped
    head_norms: tuple[Vector, ...]  # These are for the queries and the keys.
    attention_norms: tuple[Vector, ...]  # Each of these pairs comes before and after its block.
    mlp_norms: tuple[Vector, ...]


@dataclass(frozen=True)
class _Spec(WeightsSpec):
    patches: Vector
    positions: Vector  # It has a table for the columns, and then one for the rows.
    layers: tuple[_Layer, ...]
    standardizing: tuple[Vector, ...]  # This is a bias and a scale, or nothing.
    projection: LinearSpec


class Gemma4(Gemma4Processor):
    spec: _Spec

    def __init__(self, configs: VisionConfigs) -> None:
        self._tower = tower = msgspec.convert(configs.model["vision_config"], _Tower)
        longest = tower.position_embedding_size // tower.pooling_kernel_size
        self.read_processor(configs, tower, longest)
        if tower.num_key_value_heads != tower.num_attention_heads:
            raise NotFused("its heads share their keys")
        width, embedder = tower.hidden_size, f"{_TOWER}.patch_embedder"
        standardizing = ("std_bias", "std_scale") if tower.standardize else ()
        self.spec = _Spec(
            Vector(f"{embedder}.input_proj.weight", (width, 3 * tower.patch_size**2)),
            Vector(
                f"{embedder}.position_embedding_table", (2, tower.position_embedding_size, width)
            ),
            tuple(
                _layer(f"{_TOWER}.encoder.layers.{n}", tower)
                for n in range(tower.num_hidden_layers)
            ),
            tuple(Vector(f"{_TOWER}.{name}", (width,)) for name in standardizing),
            LinearSpec((("model.embed_vision.embedding_projection", configs.text_width),), width),
        )

    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        spec, patch, joined = self.spec, self._tower.patch_size, self._tower.pooling_kernel_size
        rows, columns = (each * joined for each in layout.grid)
        patches = 2 * self.squares(pixels, patch, layers.device) - 1
        across, down = layers.vector(spec.positions)
        x = (across[None, :columns] + down[:rows, None]).flatten(0, 1)
        x.addmm_(patches, layers.vector(spec.patches).T)
        rotation = self._rotation(rows, columns).to(layers.device)
        for layer in spec.layers:
            yield from self._apply(layers, layer, x, rotation)
        squares = x.view(rows // joined, joined, columns // joined, joined, -1)
        x = squares.mean((1, 3)).flatten(0, 1) * x.shape[1] ** 0.5
        if spec.standardizing:
            bias, scale = map(layers.vector, spec.standardizing)
            x = (x - bias) * scale
        return layers.linear(spec.projection, self.normed(x))

    def _rotation(self, rows: int, columns: int) -> Tensor:
        """Returns RoPE for each patch. Half of the angles go by its column, and half by its row."""
        half, rope = self._tower.head_dim // 2, self._tower.rope_parameters or _Rope()
        frequencies = 1 / rope.rope_theta ** (torch.arange(0, half, 2) / half)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        angles = (places[:, :, None] * frequencies).flatten(1)
        return torch.cat([angles.cos(), angles.sin(), torch.ones(len(angles), 1)], 1)

    def _apply(
        self, layers: TowerLayers, layer: _Layer, x: Tensor, rotation: Tensor
    ) -> Iterator[None]:
        """Applies a layer to `x`, [patches, width], in place."""
        heads, dim = self._tower.num_attention_heads, self._tower.head_dim
        before, after = map(layers.vector, layer.attention_norms)
        qkv = x.new_empty(len(x), 3, heads, dim)
        for rows in layers.row_slices(len(x), *(each.linear for each in layer.qkv)):
            normed = self.normed(x[rows], before)
            *rotated, values = (each(layers, normed).view(-1, heads, dim) for each in layer.qkv)
            for index, (each, norm) in enumerate(zip(rotated, layer.head_norms, strict=True)):
                # The model rotates each half of a head by itself, and the kernels pair the halves.
                quarters = self.normed(each, layers.vector(norm)).view(-1, heads, 2, 2, dim // 4)
                qkv[rows, index] = quarters.transpose(2, 3).flatten(2)
            qkv[rows, 2] = self.normed(values)
            yield
        mixed = yield from layers.attention(qkv.flatten(1), heads, [len(x)], rotation, scale=1.0)
        before_mlp, after_mlp = map(layers.vector, layer.mlp_norms)
        linears = (each.linear for each in (layer.out, layer.gate, layer.up, layer.down))
        for rows in layers.row_slices(len(x), *linears):
            own = x[rows].add_(self.normed(layer.out(layers, mixed[rows]), after))
            normed = self.normed(own, before_mlp)
            wide = gelu(layer.gate(layers, normed), approximate="tanh").mul_(
                layer.up(layers, normed)
            )
            own.add_(self.normed(layer.down(layers, wide), after_mlp))
            yield


def _layer(prefix: str, tower: _Tower) -> _Layer:
    width, wide = tower.hidden_size, tower.intermediate_size
    heads = tower.num_attention_heads * tower.head_dim

    def clipped(name: str, inputs: int, outputs: int) -> _Clipped:
        ends = ("min", "max") if tower.use_clipped_linears else ()
        return _Clipped(
            LinearSpec(((f"{prefix}.{name}.linear", outputs),), inputs),
            tuple(Vector(f"{prefix}.{name}.input_{end}", ()) for end in ends),
            tuple(Vector(f"{prefix}.{name}.output_{end}", ()) for end in ends),
        )

    def norms(size: int, *names: str) -> tuple[Vector, ...]:
        return tuple(Vector(f"{prefix}.{name}.weight", (size,)) for name in names)

    return _Layer(
        tuple(clipped(f"self_attn.{part}_proj", width, heads) for part in "qkv"),
        clipped("self_attn.o_proj", heads, width),
        clipped("mlp.gate_proj", width, wide),
        clipped("mlp.up_proj", width, wide),
        clipped("mlp.down_proj", wide, width),
        norms(tower.head_dim, "self_attn.q_norm", "self_attn.k_norm"),
        norms(width, "input_layernorm", "post_attention_layernorm"),
        norms(width, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    )
