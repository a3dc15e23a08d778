"""What a fused model is made of. Each operation maps the rows of `x`, and some read `other` too.

`torch_kernels.py` is their specification. The C kernels know them by their order in `Operation`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from llmbus.kernels.formats import Floats, Matrix

MAX_EXPERTS = 1024
MAX_TAPS = 8
MAX_HEAD = 2048  # heads, and the size of one


class Activation(IntEnum):
    SILU = 1
    GELU = 2  # in its tanh form
    SIGMOID = 3
    EXACT_GELU = 4


@dataclass(frozen=True)
class Linear:
    """`activate(x) @ weight.T + bias`, where the activation is any of the options below.

    Where weights are integers, the activated `x` is rounded to 8 bits, in groups of 32 of one row.
    A GPU gains nothing by that, and leaves it out.
    """

    weight: Sequence[Matrix]  # stacked: the outputs of the first, then those of the next
    bias: Tensor | None = None
    norm: Tensor | None = None
    epsilon: float = 0.0
    gate: Activation | None = None  # x is [gate | up] and stands for activation(gate) * up
    activation: Activation | None = None  # of x as it is


@dataclass(frozen=True)
class Experts:
    """A row's product with each expert that it chose, side by side. `other` is the routing.

    A row of `x` is one input for all of its choices, or one for each. The experts differ in their
    weights alone, and have no bias.
    """

    linears: Sequence[Linear]
    top_k: int


@dataclass(frozen=True)
class Router:
    """Turns a logit for each expert into a routing: the chosen experts, then their weights."""

    experts: int
    top_k: int
    sigmoid: bool = False  # in place of a softmax
    normalises: bool = True  # divides the weights by their sum, plus `epsilon`
    epsilon: float = 0.0
    scale: float = 1.0
    bias: Tensor | None = None  # counts in the choice, and not in the weights
    scales: Tensor | None = None  # of each expert's weight


@dataclass(frozen=True)
class Combine:
    """The weighted sum of a row's experts. `other` is the routing."""

    top_k: int


@dataclass(frozen=True)
class Attention:
    """Causal, grouped-query attention. `x` is [queries | keys | values], and may be overwritten.

    `other`, if any, is the rotation: [cosines | sines | a gain for queries]. It may cover only the
    first part of each head.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    format: Floats  # of the cache
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    window: int | None = None  # the positions that a row sees, its own included
    kv_inputs: int = 2  # with 1, the raw keys are the values too; with 0, another fills its cache
    value_norm: bool = False  # an RMS norm without weights
    gated: bool = False  # each query is followed by as many gates, whose sigmoids scale its result


@dataclass(frozen=True)
class Convolution:
    """Causal, over each of the first channels of `x`, and followed by a SiLU.

    If gated, `x` is [a | b | c] and the result is b * convolve(a * c), with no SiLU.
    """

    weight: Tensor  # [channels, taps]
    bias: Tensor | None = None
    gated: bool = False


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
    rates: Tensor  # of each head's decay
    time_bias: Tensor
    norm: Tensor
    epsilon: float
    tiled: bool = False  # heads take the key heads in turn, where otherwise neighbours share one


@dataclass(frozen=True)
class ScaledNorm:
    """`scale * normalise(x)`, with a norm for each stretch of its width."""

    norm: Tensor | None = None
    epsilon: float = 0.0
    scale: float = 1.0
    after: float = 1.0  # multiplies the step's result, with whatever that was added to


@dataclass(frozen=True)
class Gate:
    """`activation(x)` times some columns of `other`. `x` is as wide as those, or one column."""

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
    """An encoder's: a row sees its whole piece, and nothing is kept.

    `x` and `other` are as for `Attention`, but a rotation's gain goes unread.
    """

    heads: int
    head_dim: int
    scale: float
    reach: int | None = None  # how many positions a row sees on either side
    # [heads, 2 * longest - 1], added to each score: by the key's position less the query's, with 0
    # in the middle. No piece may be longer than `longest`.
    bias: Tensor | None = None


Operation = (
    Linear
    | Experts
    | Router
    | Combine
    | Attention
    | Convolution
    | DeltaRule
    | ScaledNorm
    | Gate
    | LayerNorm
    | EncoderAttention
)
Stateful = Attention | Convolution | DeltaRule  # these keep pages, or slots of state
