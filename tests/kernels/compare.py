"""Runs the C kernels and the torch ones on odd shapes and extreme values, and compares.

As a program, it does so for an extension built elsewhere: `python -m tests.kernels.compare FILE`.
"""

import importlib.util
import math
import random
import sys
from dataclasses import replace
from itertools import product

import torch

from llmbus.kernels.bit_planes import grid
from llmbus.kernels.formats import (
    BF16,
    F16,
    F32,
    FLOATS,
    FORMATS,
    FP8,
    INTEGERS,
    Q4_K,
    Q6_K,
    Q8_N,
    Codes,
    FloatFormat,
    Matrix,
    Quantized,
    Scales,
    pack,
)
from llmbus.kernels.interface import ForwardBatch, Instruction, LoraUpdate, Register, SequenceChunk
from llmbus.kernels.operations import (
    Activation,
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    EncoderAttention,
    Experts,
    Gate,
    LayerNorm,
    Linear,
    Router,
    ScaledNorm,
    SelectiveScan,
)
from llmbus.kernels.torch_kernels import TorchKernels

SPEC = TorchKernels(torch.device("cpu"))
WIDE, MIXED, RESULT, SPARE, ROUTING, GIVEN = Register
GATES = Activation.SILU, Activation.GELU


def c_kernels(name):
    from llmbus.kernels.c_kernels import CKernels

    torch.manual_seed(0)
    return CKernels(name)


def assert_close(actual, expected, *, rounded):
    """`rounded` says that activations, keys or values went through 16 bits or fewer."""
    limit = (0.03 if rounded else 2e-5) * float(expected.abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=limit)


def random_integers(format, outputs, inputs):
    """Every code and every factor can occur, also those that no quantizer would choose."""
    groups = -(-inputs // 32)
    codes = torch.randint(1 << format.bits, (outputs, groups, 32), dtype=torch.uint8)
    if format.codes == Codes.GRID:
        codes = grid()[torch.randint(512, (outputs, groups, 8))].view(torch.uint8) | codes & 8
    if format == FP8:
        codes[codes | 0x80 == 0xFF] = 0  # NaN
    size = 0.5 / (inputs**0.5 * float(format.levels.nan_to_num().abs().max()))
    shape, nests = (outputs, groups, format.factor_count), -(-groups // (format.nest or 1))
    if format.scales == Scales.HALVES:
        return Quantized(format, codes, (size * torch.randn(shape)).half())
    if format.scales == Scales.EXPONENTS:
        exponents = 128 + round(math.log2(size)) + torch.randint(-3, 2, shape)
        return Quantized(format, codes, exponents.to(torch.uint8))
    if format.scales == Scales.WORDS:
        scales = size * torch.randn(outputs, nests)
        zeros = torch.randint(min(256, 1 + 2**format.bits), scales.shape)
        scales = scales.half() if format.offset else scales
        return Quantized.scaled(format, codes.flatten(1), scales, zeros)
    factors = torch.randint(256, shape, dtype=torch.uint8).view(format.factor_type)
    size /= 8 if format.scales == Scales.NIBBLES else 64
    multipliers = size * torch.randn(outputs, nests, format.multiplier_count)
    return Quantized(format, codes, factors, multipliers.half())


def random_matrix(format, outputs, inputs):
    if isinstance(format, FloatFormat):
        return Matrix.of((torch.randn(outputs, inputs) / inputs**0.5).to(format.dtype))
    return Matrix(format, outputs, inputs, pack(random_integers(format, outputs, inputs)))


def random_linear(outputs, inputs, format, *, bias=False, norm=False, gate=None):
    bias, norm = torch.randn(outputs) if bias else None, torch.randn(inputs) if norm else None
    return Linear([random_matrix(format, outputs, inputs)], bias, norm, 1e-5, gate)


def widened(op):
    """With floats in fp32, since torch would also round the activations and sums to their type."""
    if isinstance(op, Experts):
        return replace(op, linears=[widened(linear) for linear in op.linears])
    if isinstance(op, Linear):
        floats = [
            isinstance(m.format, FloatFormat) and Matrix.of(m.values().float()) for m in op.weight
        ]
        return replace(op, weight=[wide or m for wide, m in zip(floats, op.weight, strict=True)])
    return replace(op, format=F32) if isinstance(op, Attention) else op


def specified(op, *arguments):
    return SPEC.prepare(widened(op), *arguments)


def rotation(batch, turned):
    positions = torch.from_numpy(batch.positions)[:, None]
    angles = positions * 0.7 ** torch.arange(turned // 2)
    return torch.cat([angles.cos(), angles.sin(), 1 + positions / 100], dim=1)


def perform(kernels, prepared, width, x, other=None, *, batch=None, onto=None):
    """Runs a program of one instruction, whose result is `width` wide."""
    given = [torch.zeros(len(x), width) if onto is None else onto, x, other][
        : 2 + (other is not None)
    ]
    instruction = Instruction(
        prepared, GIVEN + 1, GIVEN, None if other is None else GIVEN + 2, onto is not None
    )
    program = kernels.link([instruction], [each.shape[1] for each in given])
    return kernels.run(program, batch or ForwardBatch([]), [each.clone() for each in given])


class Both:
    """One operation on both sets of kernels."""

    def __init__(self, ours, op, width, capacity=0):
        self.sides = (
            (ours, ours.prepare(op, capacity), width),
            (SPEC, specified(op, capacity), width),
        )

    def __call__(self, *arguments, **options):
        return [perform(*side, *arguments, **options) for side in self.sides]


def activations(rows, inputs):
    """None lies midway between two 8-bit codes, where the last bit would decide."""
    codes = torch.randint(-126, 127, (rows, inputs)) + 0.6 * (torch.rand(rows, inputs) - 0.5)
    codes[:, ::32] = 127
    scales = 0.01 + 0.05 * torch.rand(rows, -(-inputs // 32))
    return codes * scales.repeat_interleave(32, dim=1)[:, :inputs]


def check_linear(name, format):
    ours = c_kernels(name)
    shapes = [(1, 1, 1), (2, 17, 15), (13, 33, 47), (5, 64, 256), (61, 7, 2501), (131, 65, 290)]
    counts = (3, 4) if format in INTEGERS else range(3, 13)
    for rows, outputs, inputs in shapes + [(rows, 50, 21) for rows in counts]:
        for options in ({}, {"bias": True, "norm": True}, {"gate": GATES[rows % 2]}):
            linear = random_linear(outputs, inputs, format, **options)
            x = activations(rows, inputs * (2 if linear.gate else 1))
            packed = ours.prepare(linear)
            actual, expected = ours.linear(packed, x), SPEC.linear(specified(linear), x)
            if format in INTEGERS and options:
                # The last bit of a norm or a gate can tip a rounding, in a few rows.
                exact = (actual - expected).abs().amax(1) <= 2e-5 * expected.abs().max()
                assert exact.sum() >= 0.9 * rows - 1
            in_bf16 = name == "avx512bf16" and format in (BF16, FP8)
            rounded = in_bf16 or (format in INTEGERS and options)
            assert_close(actual, expected, rounded=rounded)
            for alone in slice(1), slice(-1, None):
                assert torch.equal(actual[alone], ours.linear(packed, x[alone])), "batching shows"
        ids = [outputs - 1, 0]
        expected = linear.weight[0].values()[ids].float()
        assert torch.equal(ours.weight_rows(packed, ids), expected)
        assert torch.equal(SPEC.weight_rows(specified(linear), ids), expected)


def check_extremes(name, format):
    """The largest codes against the largest activations, where 16-bit sums would saturate."""
    ours = c_kernels(name)
    weights = random_integers(format, 40, 288)
    if format.codes == Codes.GRID:
        largest = grid().view(torch.uint8).view(-1, 4).sum(1).argmax()
        weights.codes.view(torch.int32)[:30] = grid()[largest]
        weights.codes[20:30] |= 8
    else:
        weights.codes[:20], weights.codes[20:30] = format.levels.argmax(), format.levels.argmin()
    linear = Linear([Matrix(format, 40, 288, pack(weights))])
    packed, ones = ours.prepare(linear), torch.ones(288)
    spike = torch.cat([torch.tensor([1e4]), 1e-4 * ones[1:]])
    for x in ones, -ones, 1e30 * ones, 1e-25 * ones, 1e-44 * ones, 0 * ones, spike:
        expected = SPEC.linear(specified(linear), x[None])
        assert_close(ours.linear(packed, x[None]), expected, rounded=False)

    for bad, place in product((torch.nan, torch.inf), (0, 21, 287)):
        x = torch.ones(3, 288)
        x[1, place] = bad
        out = ours.linear(packed, x)
        assert out[1].isnan().all(), "a broken row must not pass for a sound one"
        assert torch.equal(out[::2], ours.linear(packed, x[::2].contiguous()))


def check_mixed_parts(name, format):
    ours = c_kernels(name)
    parts = [random_matrix(*part, 300) for part in ((format, 37), (Q6_K, 5), (F32, 18))]
    linear, x = Linear(parts, bias=torch.randn(60)), torch.randn(7, 300)
    packed = ours.prepare(linear)
    assert_close(ours.linear(packed, x), SPEC.linear(specified(linear), x), rounded=False)
    assert torch.equal(ours.weight_rows(packed, [38])[0], parts[1].values()[1])


def batches(pages):
    """Three sequences on shuffled pages: prompts in uneven chunks, and single tokens.

    The first and the last have runs that only a bidirectional attention heeds.
    """
    runs = [range(3, 35), range(38, 41), range(41, 83)], [], [range(0, 15), range(18, 21)]
    order = random.Random(0).sample(range(pages), pages)
    tables = order[:6], order[6:9], order[9:]
    ends = [0, 0, 0]
    for lengths in [(37, 1, 16), (1, 15, 0), (45, 1, 1), (1, 1, 1), (0, 19, 3)]:
        chunks = [
            SequenceChunk(
                *(end, end + n, table, table[::-1], slot if end else None, [(end + n, slot)]),
                [run for run in runs[slot] if end <= run.start < end + n],
            )
            for slot, (end, n, table) in enumerate(zip(ends, lengths, tables, strict=True))
            if n
        ]
        ends = [end + length for end, length in zip(ends, lengths, strict=True)]
        yield ForwardBatch(chunks)


ATTENTIONS = [  # heads, KV heads, their size, how much of that is rotated, and the rest
    (1, 1, 2, 2, {}),
    (9, 3, 64, 64, {}),
    (7, 1, 22, 22, {"query_norm": torch.linspace(-1, 2, 22), "key_norm": torch.linspace(2, 0, 22)}),
    (4, 4, 40, 10, {"gated": True}),
    (13, 1, 16, 16, {"window": 1}),
    (4, 2, 19, 0, {"window": 21, "value_norm": True}),
    (2, 1, 36, 36, {"window": 32, "kv_inputs": 1, "key_norm": torch.linspace(2, 0, 36)}),
    (2, 2, 18, 18, {"bidirectional": True}),
    (4, 2, 24, 24, {"bidirectional": True, "window": 9}),
    (6, 2, 16, 16, {"sinks": torch.tensor([-200.0, 2, 0, 200, -1, 4])}),
    (8, 1, 20, 20, {"sinks": torch.linspace(-2, 3, 8), "window": 5}),
]


def check_attention(name, format):
    ours = c_kernels(name)
    for heads, kv_heads, dim, turned, options in ATTENTIONS:
        op = Attention(heads, kv_heads, dim, dim**-0.5, format, epsilon=1e-6, **options)
        both, width = (
            Both(ours, op, heads * dim, 11),
            heads * (1 + op.gated) + op.kv_inputs * kv_heads,
        )
        # An earlier owner of the pages left NaN in every slot.
        everything = ForwardBatch([SequenceChunk(0, 11 * 16, range(11), range(11))])
        both(torch.full((11 * 16, width * dim), torch.nan), batch=everything)
        for batch in batches(11):
            qkv = torch.randn(len(batch.positions), width * dim)
            results = both(qkv, rotation(batch, turned) if turned else None, batch=batch)
            assert_close(*results, rounded=format != F32)


def check_bidirectional(name, format):
    """Equal scores make each row the mean of the values that it sees. Text keeps its bits."""
    ours, values, run = c_kernels(name), torch.randn(50, 20), range(7, 37)
    batch = ForwardBatch([SequenceChunk(0, 50, range(4), range(4), bidirectional=[run])])
    text = [row for row in range(50) if row not in run]
    for window in None, 12:
        op = Attention(1, 1, 20, 1.0, format, window=window, bidirectional=True)
        both, causal = (Both(ours, each, 20, 4) for each in (op, replace(op, bidirectional=False)))
        ends = [run.stop if row in run else row + 1 for row in range(50)]
        seen = [values[max(0, row + 1 - (window or 50)) : end] for row, end in enumerate(ends)]
        for result in both(torch.cat([torch.zeros(50, 40), values], 1), batch=batch):
            assert_close(result, torch.stack([v.mean(0) for v in seen]), rounded=format != F32)
        qkv = torch.randn(50, 60)
        assert torch.equal(both(qkv, batch=batch)[0][text], causal(qkv, batch=batch)[0][text])


def check_cached_values(name, format):
    """A first token attends to itself alone, which shows how its value was rounded."""
    ours, batch = c_kernels(name), ForwardBatch([SequenceChunk(0, 1, [0])])
    value = torch.cat([torch.randn(26), torch.tensor([0, 3e-6, -1e-5, 65504, 65519, -65519])])
    attention = ours.prepare(Attention(1, 1, 32, 1.0, format), 1)
    qkv = torch.cat([torch.zeros(64), value])[None]
    expected = value.to(format.dtype).float()
    assert torch.equal(perform(ours, attention, 32, qkv, batch=batch)[0], expected)


def overflows():
    """Three rows of one head. The second has a key, or a value, that fp16 cannot hold."""
    for place in 20 + 19, 40 + 3:
        qkv = torch.rand(3, 60) + 1
        qkv[1, place] = -65520  # as infinity, a key would only hide its token from these queries
        yield qkv


def check_overflow(name, format):
    """No row gets a result from a clipped number, and the rows before it stay sound."""
    ours, batch = c_kernels(name), ForwardBatch([SequenceChunk(0, 3, [0])])
    attention = ours.prepare(Attention(1, 1, 20, 1.0, format), 1)
    for qkv in overflows():
        result = perform(ours, attention, 20, qkv, batch=batch)
        assert result[0].isfinite().all() and result[1:].isnan().all()


def recurrent_operations():
    """Each with the widths of its result, of `x` and of `other`."""
    yield Convolution(torch.randn(523, 4)), 523, 530, 0
    yield Convolution(torch.randn(21, 4), torch.randn(21), first=9), 21, 33, 0
    yield Convolution(torch.randn(5, 2), torch.randn(5), gated=True), 5, 15, 0
    for heads, key_heads, key_dim, value_dim, tiled in (
        (1, 1, 1, 3, 0),
        (4, 2, 19, 70, 0),
        (6, 2, 32, 8, 1),
    ):
        vectors = torch.rand(heads) / 3, torch.randn(heads), torch.randn(value_dim)
        op = DeltaRule(heads, key_heads, key_dim, value_dim, *vectors, 1e-3, bool(tiled))
        width = 2 * key_heads * key_dim + heads * value_dim
        yield op, heads * value_dim, width, width + heads * (value_dim + 2)
    for heads, groups, state_dim, head_dim in (1, 1, 1, 3), (6, 2, 19, 40):
        outputs, width = heads * head_dim, heads * head_dim + 2 * groups * state_dim
        vectors = torch.rand(heads) / 3, *torch.randn(2, heads), torch.randn(outputs)
        op = SelectiveScan(heads, groups, state_dim, head_dim, *vectors, 1e-3)
        yield op, outputs, width, outputs + width + heads


def check_recurrence(name, _):
    ours = c_kernels(name)
    for op, width, *inputs in recurrent_operations():
        both = Both(ours, op, width, 5)

        def run(chunk, rows, both=both):
            results = both(
                *(each[chunk.start : chunk.end] for each in rows), batch=ForwardBatch([chunk])
            )
            assert_close(*results, rounded=False)
            return results[0]

        for batch in batches(11):
            rows = [torch.randn(len(batch.positions), size) for size in inputs if size]
            assert_close(*both(*rows, batch=batch), rounded=False)
        # Going on from a state that was saved on the way changes no bit, and not that state.
        text = [torch.randn(70, size) for size in inputs if size]
        whole = run(SequenceChunk(0, 70, saves=[(1, 3), (66, 4), (70, 0)]), text)
        for start, slot in (1, 3), (66, 4), (66, 4):
            assert torch.equal(
                run(SequenceChunk(start, 70, state=slot, saves=[(70, 1)]), text), whole[start:]
            )


def check_rowwise(name, _):
    ours, x = c_kernels(name), torch.randn(9, 21)
    vectors = {"bias": torch.randn(21), "scales": torch.randn(21)}
    for op, width, *inputs in [
        (Router(21, 3), 6, x),
        (Router(21, 21, normalises=False), 42, x),
        (Router(21, 1, sigmoid=True, epsilon=0.1, scale=2.0, **vectors), 2, x),
        (Router(21, 5, sigmoid=True, groups=7, top_groups=2, **vectors), 10, x),
        (Gate(Activation.CLAMPED_SILU, 0, 21), 21, 6 * x, 6 * torch.randn(9, 21)),
        (Combine(3), 7, x, torch.randn(9, 6)),
        (ScaledNorm(scale=0.3), 21, x),
        (ScaledNorm(torch.randn(7), 0.1, 2.0, after=0.7), 21, x),
        (Gate(Activation.GELU, 4, 21), 21, 5 * x, torch.randn(9, 30)),
        (Gate(Activation.SIGMOID, 0, 21), 21, torch.randn(9, 1), x),
    ]:
        for onto in [None] if isinstance(op, Router) else [None, torch.randn(9, width)]:
            assert_close(*Both(ours, op, width)(*inputs, onto=onto), rounded=False)
    broken = perform(ours, ours.prepare(Router(21, 3)), 6, torch.full((1, 21), torch.nan))
    assert broken[0, 3:].isnan().all(), "a broken row must not pass for a sound one"


def check_encoder_rows(name, _):
    ours = c_kernels(name)
    for rows, width in (1, 1), (9, 21), (130, 64):
        x = 3 + torch.randn(rows, width)
        for bias in None, torch.randn(width):
            norm = LayerNorm(torch.randn(width), bias, 1e-3)
            assert_close(*Both(ours, norm, width)(x), rounded=False)
    x = torch.linspace(-12, 12, 21 * 300).view(-1, 21)
    for activation in Activation:
        op = Linear([Matrix.of(torch.eye(21))], activation=activation)
        torch.testing.assert_close(*Both(ours, op, 21)(x), rtol=0, atol=2e-6)
    for activation in Activation.SQUARED_RELU, Activation.CLAMPED_SILU:
        unit = Both(ours, Linear([Matrix.of(torch.eye(1))], gate=activation), 1)
        assert_close(*unit(6 * torch.randn(99, 2)), rounded=False)
        assert unit(torch.tensor([[torch.nan, 1], [1, torch.nan]]))[0].isnan().all()


def check_encoder_attention(name, _):
    ours, lengths = c_kernels(name), [1, 70, 16, 5]
    batch = ForwardBatch([SequenceChunk(0, length) for length in lengths])
    for heads, dim, turned, options in [
        (3, 32, 0, {}),
        (2, 22, 22, {"reach": 17}),
        (1, 70, 0, {"reach": 0}),
        (5, 7, 4, {"bias": torch.randn(5, 139), "reach": 40}),
    ]:
        both = Both(ours, EncoderAttention(heads, dim, dim**-0.5, **options), heads * dim)
        given = (
            torch.randn(sum(lengths), 3 * heads * dim),
            rotation(batch, turned) if turned else None,
        )
        actual, expected = both(*given, batch=batch)
        assert_close(actual, expected, rounded=False)
        given[0][:-5] = torch.nan  # which must reach no other text
        assert torch.equal(both(*given, batch=batch)[0][-5:], actual[-5:])


def check_narrow_sums(name, format):
    """Codes of every size against activations that would overflow 16 bits, if rounded as usual."""
    ours, weights = c_kernels(name), random_integers(format, 40, 290)
    weights.codes[:10], weights.codes[10:20] = 255, 0
    weights.codes[20:30] = torch.tensor([255, 0, 0, 255]).repeat(8)
    linear = Linear([Matrix(format, 40, 290, pack(weights))])
    packed, places = ours.prepare(linear), torch.arange(290)
    patterns = [places >= 0, places % 32 < 2, places % 32 == 1, places % 4 < 2, places % 3 == 0]
    x = torch.stack([sign * each.float() for each in patterns for sign in (1, -1)])
    x = torch.cat([x, (-1.0) ** places[None], torch.randn(70, 290)])
    actual, expected = ours.linear(packed, x), SPEC.linear(specified(linear), x)
    assert_close(actual, x @ linear.weight[0].values().T, rounded=True)
    assert ((actual - expected).abs().amax(1) <= 2e-5 * expected.abs().max()).sum() >= 70
    assert torch.equal(actual[-1:], ours.linear(packed, x[-1:])), "batching shows"
    for bad, place in product((torch.nan, torch.inf), (0, 2, 289)):
        assert ours.linear(packed, x[:1].index_fill(1, places[place], bad)).isnan().all()


def check_experts(name, format):
    ours = c_kernels(name)
    for rows, count, top_k, each in (1, 9, 3, 1), (5, 4, 4, 4), (70, 3, 2, 1), (6, 40, 2, 2):
        parts = [[random_matrix(format, 37, 64), random_matrix(F32, 5, 64)] for _ in range(count)]
        op = Experts([Linear(weight, torch.randn(42)) for weight in parts], top_k)
        choices = torch.rand(rows, count).argsort()[:, :top_k]
        x, routing = activations(rows, each * 64), torch.cat([choices, torch.ones(rows, top_k)], 1)
        both = Both(ours, op, top_k * 42)
        actual, expected = both(x, routing)
        assert_close(actual, expected, rounded=name == "avx512bf16" and format in (BF16, FP8))
        assert torch.equal(both(x[-1:], routing[-1:])[0], actual[-1:]), "batching shows"
        for wild in torch.nan, -1, count, 1e30:  # which must read no memory but the experts'
            assert perform(*both.sides[0], x, torch.full_like(routing, wild)).isfinite().all()


def check_program(name, format):
    """Two layers, of which the second reads the cache of the first; and updates to some rows."""
    ours, floats = c_kernels(name), format if isinstance(format, FloatFormat) else F16
    attention = Attention(3, 1, 10, 0.3, floats)

    def experts(outputs, inputs, format, **options):
        first = random_linear(outputs, inputs, format, **options)
        weights = ([random_matrix(format, outputs, inputs)] for _ in range(4))
        return Experts([replace(first, weight=weight) for weight in weights], 2)

    plan = [
        (random_linear(50, 27, format, bias=True, norm=True), GIVEN, WIDE),
        (attention, WIDE, MIXED, GIVEN + 1),
        (random_linear(27, 30, format), MIXED, GIVEN, None, True),
        (random_linear(30, 27, format, norm=True), GIVEN, WIDE),
        (replace(attention, kv_inputs=0), WIDE, MIXED, GIVEN + 1),
        (random_linear(27, 30, format), MIXED, RESULT),
        (ScaledNorm(torch.randn(27), 1e-5), RESULT, GIVEN, None, True),
        (Router(4, 2), GIVEN + 2, ROUTING),
        (experts(70, 27, format, norm=True), GIVEN, WIDE, ROUTING),
        (experts(27, 35, format, gate=Activation.SILU), WIDE, MIXED, ROUTING),
        (Combine(2), MIXED, GIVEN, ROUTING, True),
    ]
    low_ranks = {
        2: (random_linear(3, 30, floats), random_linear(27, 3, floats)),
        9: (experts(3, 35, floats, gate=Activation.SILU), experts(27, 3, floats)),
    }
    results = []
    for kernels, prepare in (ours, ours.prepare), (SPEC, specified):
        first = prepare(attention, 11)
        linked = [
            Instruction(first if op is attention else prepare(op, 11, first), *rest)
            for op, *rest in plan
        ]
        program = kernels.link(linked, [27, 11, 4])
        updates = [
            LoraUpdate(instruction, 1, 2, *map(prepare, pair))
            for instruction, pair in low_ranks.items()
        ]
        torch.manual_seed(1)
        for batch in batches(11):
            rows = len(batch.positions)
            given = [torch.randn(rows, 27), rotation(batch, 10), torch.randn(rows, 4)]
            results.append(kernels.run(program, batch, given, updates))
    assert_close(*torch.cat(results).chunk(2), rounded=format != F32)


OPERATIONS = [
    *product([check_linear], FORMATS.values()),
    *product([check_extremes], INTEGERS),
    (check_mixed_parts, Q4_K),
    (check_overflow, F16),
    *product([check_attention, check_bidirectional, check_cached_values], FLOATS.values()),
    *product([check_recurrence, check_rowwise, check_encoder_rows, check_encoder_attention], [F32]),
    (check_narrow_sums, Q8_N),
    *product([check_experts], [BF16, Q4_K, FP8]),
]
CHECKS = [*OPERATIONS, *product([check_program], [*FLOATS.values(), Q4_K])]

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("llmbus.kernels._cpu", sys.argv[1])
    extension = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    torch.set_num_threads(2)
    for name in extension.instruction_sets():
        for check, format in CHECKS:
            check(name, format)
        print(name)
