"""Squeezes the 32 codes of a group into as few bits as they need. `c/formats.h` draws the result.

A quad is four adjacent codes, as the bytes of one int32, so a group has eight. A plane is an int32
that holds some bits of several quads, each still in its own byte.
"""

from functools import cache

import torch
from torch import Tensor

GRID_BYTES = 13  # A group on the grid has eight indexes of 9 bits, and 32 signs.


def to_planes(quads: Tensor, bits: int) -> Tensor:
    """Turns a group's quads, [..., 8], into [..., bits] planes."""
    if bits == 8:
        return quads
    low = 4 if bits >= 4 else 2
    spare, planes = bits - low, quads.new_zeros(*quads.shape[:-1], bits)
    for shift in range(0, 8, low):
        planes[..., :low] |= (quads[..., shift : shift + low] & _each_byte(low)) << shift
    for quad in range(8 if spare else 0):
        plane, shift = divmod(quad * spare, 8)
        planes[..., low + plane] |= (quads[..., quad] >> low & _each_byte(spare)) << shift
    return planes


def from_planes(planes: Tensor, bits: int) -> Tensor:
    """Undoes `to_planes`."""
    if bits == 8:
        return planes
    low = 4 if bits >= 4 else 2
    spare, shifts = bits - low, range(0, 8, low)
    quads = torch.cat([planes[..., :low] >> shift for shift in shifts], dim=-1) & _each_byte(low)
    for quad in range(8 if spare else 0):
        plane, shift = divmod(quad * spare, 8)
        quads[..., quad] |= (planes[..., low + plane] >> shift & _each_byte(spare)) << low
    return quads


@cache
def grid() -> Tensor:
    """Returns IQ3_S's 512 patterns as quads. A code c of 0 to 7 stands for the size 2c + 1."""
    from gguf.quants import IQ3_S  # It is slow to import, and few files need it.

    IQ3_S.init_grid()  # type: ignore[no-untyped-call]
    return (torch.tensor(IQ3_S.grid).to(torch.uint8) >> 1).view(torch.int32).flatten()


def to_grid(quads: Tensor) -> tuple[Tensor, Tensor]:
    """Turns quads, [..., 8], whose codes are a pattern of `grid` and a sign in bit 3, into indexes.

    It returns three planes, [..., 3], of the indexes' low bytes and of the signs, and a byte,
    [..., 1], of the indexes' ninth bits.
    """
    index_of = torch.zeros(1 << 12, dtype=torch.int32)
    index_of[_twelve_bits(grid())] = torch.arange(len(grid()), dtype=torch.int32)
    indexes, places = index_of[_twelve_bits(quads)], torch.arange(8, dtype=torch.int32)
    # Quads q and q + 4 lie 16 bits apart, so that one mask leaves both their indexes.
    low_bytes = indexes[..., [0, 1, 4, 5, 2, 3, 6, 7]].to(torch.uint8).view(torch.int32)
    signs = ((quads >> 3 & _each_byte(1)) << places).sum(-1, keepdim=True, dtype=torch.int32)
    ninth_bits = (indexes >> 8 << places).sum(-1, keepdim=True, dtype=torch.uint8)
    return torch.cat([low_bytes, signs], dim=-1), ninth_bits


def from_grid(planes: Tensor, ninth_bits: Tensor) -> Tensor:
    """Undoes `to_grid`."""
    places = torch.arange(8, dtype=torch.int32, device=planes.device)
    low_bytes = planes[..., :2].contiguous().view(torch.uint8)[..., [0, 1, 4, 5, 2, 3, 6, 7]]
    indexes = low_bytes | (ninth_bits >> places & 1) << 8
    return grid().to(planes.device)[indexes] | (planes[..., 2:] >> places & _each_byte(1)) << 3


def _twelve_bits(quads: Tensor) -> Tensor:
    """Returns a number that tells patterns apart: the low three bits of each code, side by side."""
    return quads & 0o7 | quads >> 5 & 0o70 | quads >> 10 & 0o700 | quads >> 15 & 0o7000


def _each_byte(bits: int) -> int:
    """Returns a mask for the low bits of each code in a quad."""
    return 0x01010101 * ((1 << bits) - 1)
