"""Qwen2.5-VL, in most of whose tower's layers a patch attends only within its square window."""

from dataclasses import dataclass

import msgspec
import torch

from llmbus.backends.native.spec import LinearSpec, Vector, WeightsSpec
from llmbus.backends.native.vision.family import Pixels, VisionConfigs
from llmbus.backends.native.vision.grids import ACTIVATIONS, ActivationName, patch_places, project
from llmbus.backends.native.vision.layers import Block, TowerLayers
from llmbus.backends.native.vision.qwen import VISUAL, QwenTowerConfig, QwenVision
from llmbus.backends.native.vision.siglip import Size
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout
from llmbus.protocol.errors import NotFused


class _Tower(QwenTowerConfig, frozen=True, kw_only=True):
    depth: Size = 32
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    patch_size: Size = 14
    hidden_act: ActivationName = "silu"
    window_size: Size = 112  # in pixels
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    def block(self, name: str) -> Block:
        width, wide = self.hidden_size, self.intermediate_size
        first, second = (Vector(f"{name}.norm{n}.weight", (width,)) for n in (1, 2))
        gate_up = tuple((f"{name}.mlp.{part}_proj", wide) for part in ("gate", "up"))
        gate = ACTIVATIONS[self.hidden_act]
        return Block(
            None,
            LinearSpec(((f"{name}.attn.qkv", 3 * width),), width, True, first),
            LinearSpec(((f"{name}.attn.proj", width),), width, True),
            None,
            LinearSpec(gate_up, width, True, second),
            LinearSpec(((f"{name}.mlp.down_proj", width),), wide, True, gate=gate),
            self.num_heads,
        )


@dataclass(frozen=True)
class _Spec(WeightsSpec):
    patches: Vector
    blocks: tuple[Block, ...]
    final_norm: Vector
    merger: tuple[LinearSpec, ...]


class Qwen25Vision(QwenVision):
    spec: _Spec

    def __init__(self, configs: VisionConfigs) -> None:
        tower = msgspec.convert(configs.model["vision_config"], _Tower)
        super().__init__(configs, tower)
        self._window = tower.window_size // self._side  # in tokens
        if not self._window:
            raise NotFused("the tower's windows are smaller than a token")
        self._full_layers = tower.fullatt_block_indexes
        self.spec = _Spec(
            tower.patches(),
            tuple(tower.block(f"{VISUAL}.blocks.{n}") for n in range(tower.depth)),
            Vector(f"{VISUAL}.merger.ln_q.weight", (tower.hidden_size,)),
            tower.merger(f"{VISUAL}.merger.mlp.0", f"{VISUAL}.merger.mlp.2", configs.text_width),
        )

    def encode(self, layers: TowerLayers, pixels: Pixels, layout: ImageLayout) -> Slices:
        # Tokens are sorted by their windows, so that each window is one run of rows.
        row, column = (patch_places(layout.grid, 1)[:, 0] // self._window).unbind(1)
        windows, order = (row * layout.grid[1] + column).sort(stable=True)
        lengths = (windows.unique_consecutive(return_counts=True)[1] * self._merge**2).tolist()
        rotation = self._rotation(layers, patch_places(layout.grid, self._merge)[order])
        x = yield from self._embed(layers, self.spec.patches, pixels)
        x = x.view(layout.tokens, -1)[order.to(layers.device)].view(x.shape)
        for index, block in enumerate(self.spec.blocks):
            runs = [len(x)] if index in self._full_layers else lengths
            yield from layers.block(block, x, runs, rotation)
        x = torch.rms_norm(x, x.shape[1:], layers.vector(self.spec.final_norm), self.epsilon)
        embeddings = yield from project(layers, self.spec.merger, x.view(layout.tokens, -1))
        return embeddings[order.argsort().to(layers.device)]
