"""The Mamba-2 block, which Granite 4 and Nemotron 3 share under different names."""

import math
from dataclasses import dataclass
from typing import Any

from llmbus.backends.native.families.family import Family
from llmbus.backends.native.spec import SelectiveScanSpec, Vector
from llmbus.protocol.errors import NotFused

_GGUF_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
# JSON has no infinity, so transformers has had two ways to write it.
_NO_LIMIT = None, [0, math.inf], [0, {"__float__": "Infinity"}]


def gguf_names(module: str) -> dict[str, str]:
    return {f"{module}.{name}": stored for name, stored in _GGUF_NAMES.items()}


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """The sizes and options of a model's Mamba-2 blocks."""

    heads: int
    groups: int
    state_dim: int
    head_dim: int
    taps: int
    convolution_bias: bool
    projection_bias: bool
    time_step_limit: list[Any] | None

    def block(self, family: Family, module: str, input_norm: Vector) -> SelectiveScanSpec:
        if self.heads % self.groups:
            raise NotFused("the heads do not divide evenly")
        # transformers applies a limit to a prompt but not to a reply, so there is nothing to equal.
        if self.time_step_limit not in _NO_LIMIT:
            raise NotFused("the config has a time_step_limit")
        width, bias = self.heads * self.head_dim, self.projection_bias
        channels = width + 2 * self.groups * self.state_dim
        in_proj = {f"{module}.in_proj": width + channels + self.heads}
        convolution_bias = Vector(f"{module}.conv1d.bias", (channels,))
        return SelectiveScanSpec(
            in_proj=family.input_projection(in_proj, input_norm, bias=bias),
            out=family.output_projection(f"{module}.out_proj", width, bias=bias),
            heads=self.heads,
            groups=self.groups,
            state_dim=self.state_dim,
            head_dim=self.head_dim,
            convolution=Vector(f"{module}.conv1d.weight", (channels, self.taps)),
            convolution_bias=convolution_bias if self.convolution_bias else None,
            log_rates=Vector(f"{module}.A_log", (self.heads,)),
            time_bias=Vector(f"{module}.dt_bias", (self.heads,)),
            skip=Vector(f"{module}.D", (self.heads,)),
            norm=Vector(f"{module}.norm.weight", (width,)),
        )
