"""The operations that a fused model is made of, as plain data.

Each one maps an input `x` of the shape [rows, width] to a result with as many rows, and some read a
second input, `other`. `[a | b]` stands for columns that lie side by side in a row.
`torch_kernels.py` is the reference implementation. The C kernels know the operations by their order
in `Operation`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from llmbus.kernels.formats import FloatFormat, Matrix

MAX_EXPERTS = 1024
MAX_TAPS = 8
MAX_HEAD = 2048  # This bounds both the number of heads and the size of one.
SWIGLU_LIMIT = 7.0
SWIGLU_ALPHA = 1.702


class Activation(IntEnum):
    SILU = 1
    GELU = 2  # in its tanh form
    SIGMOID = 3
    EXACT_GELU = 4
    SQUARED_RELU = 5
    # This is gpt-oss's `x * sigmoid(SWIGLU_ALPHA * x)`, of an `x` that is capped at SWIGLU_LIMIT.
    # What it gates is clamped to that limit on both sides, and then raised by 1.
    CLAMPED_SILU = 6


@dataclass(frozen=True)
class Linear:
    """A matmul with a fused prologue: `activate(x) @ weight.T + bias`.

    `activate` is an RMS norm if `norm` is set, a gated unit if `gate` is, or a plain `activation`.

    With quantized weights, a CPU rounds the activated `x` to 8 bits, in groups of 32 within a row.
    A GPU gains nothing by that, and leaves it out.
    """

    weight: Sequence[Matrix]  # The matrices are stacked: their outputs lie side by side.
    bias: Tensor | None = None
    norm: Tensor | None = None
    epsilon: float = 0.0
    gate: Activation | None = None  # `x` is [gate | up], and becomes activation(gate) * up.
    activation: Activation | None = None  # It is applied to the whole of `x`.


@dataclass(frozen=True)
class Experts:
    """Multiplies each row with its top-k experts, and gives [rows, top_k * outputs].

    `other` is the routing. A row of `x` holds either one input for all of its experts, or one input
    for each. The experts differ only in their weights and their biases.
    """

    linears: Sequence[Linear]
    top_k: int


@dataclass(frozen=True)
class Router:
    """Turns logits, [rows, experts], into a routing: [top-k expert indices | their weights]."""

    experts: int
    top_k: int
    sigmoid: bool = False  # The scores are sigmoids, and not a softmax.
    normalises: bool = True  # The top-k weights are divided by their sum plus `epsilon`.
    epsilon: float = 0.0
    scale: float = 1.0
    bias: Tensor | None = None  # [experts]: it counts in the choice, but not in the weights.
    scales: Tensor | None = None  # [experts]: it multiplies each expert's weight.
    # The experts form this many equal groups, which rank by the sum of their best two. Only those
    # in the best `top_groups` can be chosen.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Combine:
    """Sums the outputs of each row's top-k experts, weighted by the routing in `other`."""

    top_k: int


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention, fused with QK norms, RoPE and the write to the KV cache.

    `x` is [queries | keys | values], and may be overwritten. `other`, if given, is the rotation for
    RoPE: [cosines | sines | a gain for queries]. It may cover only the first part of each head.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    format: FloatFormat  # of the KV cache
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    window: int | None = None  # The number of positions that a row sees, its own included.
    # With 2, `x` has keys and values. With 1, its raw keys are the values too. With 0, it has only
    # queries, and another layer fills the KV cache.
    kv_inputs: int = 2
    value_norm: bool = False  # Values go through an RMS norm without weights.
    # Each query head is followed by as many gates, whose sigmoids scale its result.
    gated: bool = False
    # A row in one of the batch's `bidirectional` runs sees up to the end of that run. The window
    # still limits how far it sees back.
    bidirectional: bool = False
    # [heads]: each head's softmax has this score too, as of a token whose value is zero.
    sinks: Tensor | None = None


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution over `channels` columns of `x`, and then a SiLU.

    The columns start at `first`. If it is gated, they are [a | b | c] and the result is
    b * convolve(a * c), with no SiLU.
    """

    weight: Tensor  # [channels, taps]
    bias: Tensor | None = None
    gated: bool = False
    first: int = 0


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, and the gated norm after it. Each head's state is [key_dim, value_dim].

    `x` is [queries | keys | values]. `other` is as much again, which goes unread, and then
    [the norm's gates | the logit of each head's beta | the input of each head's time step].
    """

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor  # [heads]: how fast each head's state decays
    time_bias: Tensor
    norm: Tensor
    epsilon: float
    # If it is set, value heads take the key heads in turn. Otherwise neighbours share one.
    tiled: bool = False


@dataclass(frozen=True)
class SelectiveScan:
    """Mamba-2's scan, and the gated norm after it. Each head's state is [state_dim, head_dim].

    `x` is [inputs | B | C], where B writes to a state and C reads from it. Neighbouring heads form
    a group, which shares its B and its C and is normalised together. `other` is
    [the norm's gates | as much as `x`, which goes unread | the input of each head's time step].
    """

    heads: int
    groups: int
    state_dim: int
    head_dim: int
    rates: Tensor  # [heads]: how fast each head's state decays
    time_bias: Tensor
    skip: Tensor  # [heads]: how much of its input each head adds to its result
    norm: Tensor  # [heads * head_dim]
    epsilon: float


@dataclass(frozen=True)
class ScaledNorm:
    """Computes `scale * rms_norm(x)`, or `scale * x` if there is no `norm`.

    If `x` is wider than `norm`, each segment of that width is normalised by itself.
    """

    norm: Tensor | None = None
    epsilon: float = 0.0
    scale: float = 1.0
    after: float = 1.0  # It multiplies the instruction's result, after any addition to `out`.


@dataclass(frozen=True)
class Gate:
    """Multiplies `activation(x)` with the `width` columns of `other` that start at `first`.

    `x` has as many columns, or only one.
    """

    activation: Activation
    first: int
    width: int


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True)
class EncoderAttention:
    """Bidirectional attention without a KV cache. Each chunk must be a whole text.

    `x` and `other` are as for `Attention`, but a rotation's gain goes unread.
    """

    heads: int
    head_dim: int
    scale: float
    reach: int | None = None  # how many positions a row sees on either side
    # [heads, 2 * longest - 1]: it is added to each score, and indexed by the key's position less
    # the query's, with 0 in the middle. No text may be longer than `longest`.
    bias: Tensor | None = None


Operation = (
    Linear
    | Experts
    | Router
    | Combine
    | Attention
    | Convolution
    | DeltaRule
    | SelectiveScan
    | ScaledNorm
    | Gate
    | LayerNorm
    | EncoderAttention
)
Recurrent = Convolution | DeltaRule | SelectiveScan  # These keep state slots.
Stateful = Attention | Recurrent
