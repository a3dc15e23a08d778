"""Pooling heads, which turn a text's hidden states into a vector as sentence-transformers does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from msgspec import Struct
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from llmbus.backends.pooling.recipe import Mode, Recipe, RecipeModule, read_struct
from llmbus.protocol.values import shorten

Layer = Callable[[Tensor], Tensor]

ACTIVATIONS: Mapping[str, Layer] = {
    "identity": lambda vector: vector,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
_NORM_WEIGHTS = "norm.weight", "norm.bias"
_DENSE_WEIGHTS = "linear.weight", "linear.bias", "residual.weight"


@dataclass(frozen=True)
class Head:
    """Pools hidden states [tokens, hidden] in each of `modes`, joins them, and applies `layers`.

    It takes one text at a time, so that no bit of a vector depends on another text.
    """

    modes: Sequence[Mode]
    layers: Sequence[Layer] = ()

    def __call__(self, rows: Tensor, skipped: int) -> Tensor:
        skipped = min(skipped, len(rows) - 1)
        pooled = [_pool(mode, rows[skipped:], skipped) for mode in self.modes]
        vector = pooled[0] if len(pooled) == 1 else torch.cat(pooled)
        for layer in self.layers:
            vector = layer(vector)
        return vector


def normalised(vector: Tensor) -> Tensor:
    return vector / max(float(torch.linalg.vector_norm(vector)), 1e-12)


def head_of(recipe: Recipe) -> Head:
    return Head(recipe.modes, [_layer(module) for module in recipe.modules])


def _pool(mode: Mode, rows: Tensor, first_position: int) -> Tensor:
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return rows.mean(0)
        case "mean_sqrt_len_tokens":
            return rows.sum(0).div_(len(rows) ** 0.5)
        case "weightedmean":
            weights = torch.arange(len(rows))[:, None] + first_position + 1.0
            return (rows * weights).sum(0) / weights.sum()


class _Dense(Struct):
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


def _layer(module: RecipeModule) -> Layer:
    """Builds a sentence-transformers module that follows the pooling, as a function of a vector."""
    if module.kind == "Normalize":
        return normalised
    if module.kind == "LayerNorm":
        weight, bias = map(_weights(module, _NORM_WEIGHTS).__getitem__, _NORM_WEIGHTS)
        return partial(torch.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias)
    if module.kind != "Dense":
        raise ValueError(f"llmbus cannot run its module {shorten(module.kind)}")
    config, weights = (
        read_struct(module.folder / "config.json", _Dense),
        _weights(module, _DENSE_WEIGHTS),
    )
    activate = ACTIVATIONS.get(config.activation_function.rpartition(".")[2].lower())
    if activate is None:
        raise ValueError(f"llmbus lacks its activation {shorten(config.activation_function)}")
    residual = weights.get("residual.weight")

    def dense(x: Tensor) -> Tensor:
        out = activate(functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
        return out + (x if residual is None else residual @ x) if config.use_residual else out

    return dense


def _weights(module: RecipeModule, known: Sequence[str]) -> dict[str, Tensor]:
    if (file := module.folder / "model.safetensors").is_file():
        found = load_file(file)
    else:
        found = torch.load(module.folder / "pytorch_model.bin", "cpu", weights_only=True)
    if unknown := found.keys() - set(known):
        raise ValueError(f"llmbus does not know {shorten(min(unknown))} in {module.folder.name}")
    # They are copied, since a mapped file may be overwritten while the worker runs.
    return {name: tensor.to(torch.float32, copy=True) for name, tensor in found.items()}
