from typing import Any, NewType

from numpy.typing import NDArray

Linear = NewType("Linear", object)
Attention = NewType("Attention", object)
_Array = NDArray[Any]
_Cpu = tuple[str, int]  # instruction set, threads
_Batch = tuple[_Array, _Array, _Array, _Array, _Array]  # positions, tables, pages, cos, sin
_Layer = tuple[Linear, Attention, Linear, Linear, Linear]
_Update = tuple[int, int, int, int, Linear, Linear]  # layer, projection, first row, rows, A, B

def instruction_sets() -> tuple[str, ...]: ...
def make_linear(
    weight: _Array,
    bias: _Array | None,
    norm: _Array | None,
    epsilon: float,
    inputs: int,
    outputs: int,
    gated: bool,
    bf16: bool,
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
    bf16: bool,
    /,
) -> Attention: ...
def linear(cpu: _Cpu, op: Linear, x: _Array, out: _Array, rows: int, /) -> None: ...
def attend(cpu: _Cpu, op: Attention, batch: _Batch, qkv: _Array, out: _Array, /) -> None: ...
def decode(
    cpu: _Cpu,
    layers: tuple[_Layer, ...],
    updates: tuple[_Update, ...],
    batch: _Batch,
    hidden: _Array,
    /,
) -> None: ...
