from typing import Any, NewType

from numpy.typing import NDArray

Linear = NewType("Linear", object)
Attention = NewType("Attention", object)
_Array = NDArray[Any]
_Cpu = tuple[str, int]  # instruction set, threads
_Batch = tuple[_Array, _Array, _Array, _Array, _Array]  # positions, tables, pages, cos, sin
_Part = tuple[str, int, _Array]  # format, outputs, panels
_Layer = tuple[Linear, Attention, Linear, Linear, Linear]
_Update = tuple[int, int, int, int, Linear, Linear]  # layer, projection, first row, rows, A, B

def instruction_sets() -> tuple[str, ...]: ...
def make_linear(
    parts: tuple[_Part, ...],
    bias: _Array | None,
    norm: _Array | None,
    epsilon: float,
    inputs: int,
    gated: bool,
    /,
) -> Linear: ...
def make_attention(
    cache: _Array,
    query_norm: _Array | None,
    key_norm: _Array | None,
    epsilon: float,
    scale: float,
    heads: int,
    kv_heads: int,
    head_dim: int,
    pages: int,
    format: str,
    /,
) -> Attention: ...
def linear(cpu: _Cpu, op: Linear, x: _Array, out: _Array, rows: int, /) -> None: ...
def look_up(op: Linear, ids: _Array, out: _Array, rows: int, /) -> None: ...
def attend(cpu: _Cpu, op: Attention, batch: _Batch, qkv: _Array, out: _Array, /) -> None: ...
def decode(
    cpu: _Cpu,
    layers: tuple[_Layer, ...],
    updates: tuple[_Update, ...],
    batch: _Batch,
    hidden: _Array,
    /,
) -> None: ...
