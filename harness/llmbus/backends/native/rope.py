"""Rotary position embeddings (RoPE): their settings, and the tables that attention reads."""

import math
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True, forbid_unknown_fields=True):
    """The settings of RoPE. The fields are those of a config's `rope_parameters`."""

    rope_theta: Annotated[float, Meta(gt=1)]
    original_max_position_embeddings: Annotated[int, Meta(gt=0)]
    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive = 1.0
    # Llama 3: wavelengths that fit the original context fewer times than these are stretched.
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # A GGUF file stores Llama 3's scaling as these divisors, one for each frequency.
    divisors: tuple[Positive, ...] = ()
    # YaRN
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    # With this, queries grow with each original context length that has passed.
    llama_4_scaling_beta: float = 0.0
    # LongRoPE: the divisors for a text within the original context, and for a longer one.
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    # M-RoPE: how many frequencies follow time, height and width. `mrope.py` has the positions.
    mrope_section: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    mrope_interleaved: bool = False

    def rotary_dim(self, head_dim: int) -> int:
        """Returns how many dimensions of a head are rotated.

        Proportional RoPE covers the whole head, with frequencies of 0 beyond its share.
        """
        whole = self.rope_type == "proportional"
        return head_dim if whole else int(head_dim * self.partial_rotary_factor)

    def fits(self, head_dim: int) -> bool:
        """Says whether the rotated dimensions pair up, with one of each listed factor a pair."""
        pairs, odd = divmod(self.rotary_dim(head_dim), 2)
        lists = [self.short_factor, self.long_factor] if self.rope_type == "longrope" else []
        lists_fit = len(self.divisors) in (0, pairs) and all(len(e) == pairs for e in lists)
        return not odd and lists_fit and len(self.axes(pairs)) == pairs

    def axes(self, pairs: int) -> list[int]:
        """Returns the axis whose position each frequency takes: 0, 1 or 2 as in M-RoPE."""
        sections = self.mrope_section
        if self.mrope_interleaved:
            return [i % 3 if i // 3 < sections[i % 3] else 0 for i in range(pairs)]
        axes = [i % 3 for i, size in enumerate(sections) for _ in range(min(size, pairs + 1))]
        return axes or [0] * pairs

    def frequencies(self, head_dim: int, *, long: bool = False) -> Tensor:
        """Returns the inverse frequencies, [rotary_dim / 2].

        `long` selects LongRoPE's long ones.
        """
        dim = self.rotary_dim(head_dim)
        plain = 1 / self.rope_theta ** (torch.arange(0, dim, 2).float() / dim)
        if self.divisors:
            plain /= torch.tensor(self.divisors)
        if self.rope_type == "default":
            return plain
        if self.rope_type == "longrope":
            return plain / torch.tensor(self.long_factor if long else self.short_factor)
        if self.rope_type == "proportional":
            plain[int(self.partial_rotary_factor * dim // 2) :] = 0
        stretched = torch.ones_like(plain)
        if self.rope_type == "llama3":
            turns = self.original_max_position_embeddings * plain / (2 * math.pi)
            stretched = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.rope_type == "yarn":
            stretched = _ramp(torch.arange(len(plain)), *self._yarn_range(dim))
        return plain / self.factor * stretched + plain * (1 - stretched)

    @property
    def amplitude(self) -> float:
        """The factor by which YaRN and LongRoPE scale the cosines and sines."""

        def growth(weight: float) -> float:
            return 1 + 0.1 * weight * math.log(max(self.factor, 1))

        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.rope_type == "longrope":
            return math.sqrt(
                1 + math.log(max(self.factor, 1), self.original_max_position_embeddings)
            )
        if self.mscale and self.mscale_all_dim:
            return growth(self.mscale) / growth(self.mscale_all_dim)
        return growth(1)

    def _yarn_range(self, head_dim: int) -> tuple[float, float]:
        def pair_with(turns: float) -> float:
            """Returns the index of the frequency that turns so often in the original context."""
            wavelength = self.original_max_position_embeddings / turns
            return head_dim / 2 * math.log(wavelength / (2 * math.pi), self.rope_theta)

        low, high = pair_with(self.beta_fast), pair_with(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, head_dim - 1)


class Rotation:
    """Computes RoPE as attention takes it: [cosines | sines | a gain for queries] for each row."""

    def __init__(self, rope: Rope, head_dim: int, device: torch.device) -> None:
        self._rope = rope
        self._short, self._long = (
            rope.frequencies(head_dim, long=long).to(device) for long in (False, True)
        )
        self._axes = torch.tensor(rope.axes(len(self._short)), dtype=torch.long).to(device)
        self.width = 2 * len(self._short) + 1

    def at(self, positions: Tensor, long: Tensor | None) -> Tensor:
        """Returns the rotations, [rows, width], for `positions` of the shape [rows, 1 or 3].

        `long`, [rows, 1], marks the rows of texts that are past the original context.
        """
        rope = self._rope
        frequencies = self._short if long is None else torch.where(long, self._long, self._short)
        if positions.shape[1] == 1:
            angles = positions * frequencies
        else:
            angles, positions = positions[:, self._axes] * frequencies, positions[:, :1]
        passed = (positions // rope.original_max_position_embeddings).log1p()
        turns = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
        return torch.cat([turns, 1 + rope.llama_4_scaling_beta * passed], dim=1)


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low or 0.001)).clamp(0, 1)
