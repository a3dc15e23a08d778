"""Rotary embeddings whose frequencies stay the same at any length of text."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, forbid_unknown_fields=True):
    """The fields are those of a config's `rope_parameters`."""

    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Annotated[int, Meta(gt=0)]
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: Positive = 1.0
    # Llama 3: wavelengths that fit the original context fewer times than these are stretched.
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    divisors: tuple[Positive, ...] = ()  # of each frequency: how a GGUF file says the same
    # YaRN
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def frequencies(self, head_dim: int) -> Tensor:
        plain = 1 / self.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if self.divisors:
            plain /= torch.tensor(self.divisors)
        if self.rope_type == "default":
            return plain
        stretched = torch.ones_like(plain)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            stretched = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.rope_type == "yarn":
            stretched = _ramp(torch.arange(len(plain)), *self._yarn_range(head_dim))
        return plain / self.factor * stretched + plain * (1 - stretched)

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""

        def growth(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self.factor, 1))

        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return growth(self.mscale) / growth(self.mscale_all_dim)
        return growth(1)

    def _yarn_range(self, head_dim: int) -> tuple[float, float]:
        def pair_with(turns: float) -> float:
            """The index of the frequency that turns so often within the original context."""
            wavelength = self.original_max_position_embeddings / turns
            return head_dim / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

        low, high = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, head_dim - 1)


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low or 0.001)).clamp(0, 1)
