"""Runs the C kernels and the torch ones on odd shapes and extreme values, and compares.

As a program, it does so for an extension built elsewhere: `python -m tests.kernels.compare FILE`.
"""

import importlib.util
import random
import sys
from dataclasses import replace
from itertools import product

import torch

from llmbus.kernels.formats import (
    BF16,
    F16,
    F32,
    FLOATS,
    FORMATS,
    INTEGERS,
    Q4_K,
    Q6_K,
    Floats,
    Matrix,
    Quantized,
    pack,
)
from llmbus.kernels.in_torch import TorchKernels
from llmbus.kernels.interface import Attention, Batch, Linear, Piece, Projection

SPEC = TorchKernels(torch.device("cpu"))


def c_kernels(name):
    from llmbus.kernels.in_c import CKernels

    torch.manual_seed(0)
    return CKernels(name)


def assert_close(actual, expected, *, rounded):
    """`rounded` says that activations, keys or values went through 16 bits or fewer."""
    limit = (0.03 if rounded else 2e-5) * float(expected.abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=limit)


def random_integers(format, outputs, inputs):
    """Every code and every factor can occur, also those that no quantizer would choose."""
    groups, count = -(-inputs // 32), 1 + format.offset + format.halved
    codes = torch.randint(1 << format.bits, (outputs, groups, 32), dtype=torch.uint8)
    size = 1 / (inputs**0.5 * (1 << format.bits))
    if not format.nested:
        return Quantized(format, codes, (size * torch.randn(outputs, groups, count)).half())
    factors = torch.randint(-128, 128, (outputs, groups, count), dtype=torch.int8)
    multipliers = size / 64 * torch.randn(outputs, -(-groups // 8), 1 + format.offset)
    return Quantized(format, codes, factors, multipliers.half())


def random_matrix(format, outputs, inputs):
    if isinstance(format, Floats):
        return Matrix.of((torch.randn(outputs, inputs) / inputs**0.5).to(format.dtype))
    return Matrix(format, outputs, inputs, pack(random_integers(format, outputs, inputs)))


def random_linear(outputs, inputs, format, *, bias=False, norm=False, gated=False):
    bias, norm = torch.randn(outputs) if bias else None, torch.randn(inputs) if norm else None
    return Linear([random_matrix(format, outputs, inputs)], bias, norm, 1e-5, gated)


def specified(linear):
    """With floats widened, since torch would also round the activations and sums to their type."""
    weight = [
        Matrix.of(m.values().float()) if isinstance(m.format, Floats) else m for m in linear.weight
    ]
    return SPEC.prepare_linear(replace(linear, weight=weight))


def rotation(batch, head_dim):
    angles = torch.from_numpy(batch.positions)[:, None] * 0.7 ** torch.arange(head_dim // 2)
    return angles.cos(), angles.sin()


def activations(rows, inputs):
    """None lies midway between two 8-bit codes, where the last bit would decide."""
    codes = torch.randint(-126, 127, (rows, inputs)) + 0.6 * (torch.rand(rows, inputs) - 0.5)
    codes[:, ::32] = 127
    scales = 0.01 + 0.05 * torch.rand(rows, -(-inputs // 32))
    return codes * scales.repeat_interleave(32, dim=1)[:, :inputs]


def check_linear(name, format):
    ours = c_kernels(name)
    shapes = [(1, 1, 1), (2, 17, 15), (13, 33, 47), (5, 64, 256), (61, 7, 2501), (131, 65, 290)]
    counts = range(3, 13) if isinstance(format, Floats) else (3, 4)
    for rows, outputs, inputs in shapes + [(rows, 50, 21) for rows in counts]:
        for options in ({}, {"bias": True, "norm": True}, {"gated": True}):
            linear = random_linear(outputs, inputs, format, **options)
            x = activations(rows, inputs * (1 + linear.gated))
            packed = ours.prepare_linear(linear)
            actual, expected = ours.linear(packed, x), SPEC.linear(specified(linear), x)
            if format in INTEGERS and options:
                # The last bit of a norm or a gate can tip a rounding, in a few rows.
                exact = (actual - expected).abs().amax(1) <= 2e-5 * expected.abs().max()
                assert exact.sum() >= 0.9 * rows - 1
            rounded = (name, format) == ("avx512bf16", BF16) or (format in INTEGERS and options)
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
    weights.codes[:20], weights.codes[20:30] = (1 << format.bits) - 1, 0
    linear = Linear([Matrix(format, 40, 288, pack(weights))])
    packed, ones = ours.prepare_linear(linear), torch.ones(288)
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
    packed = ours.prepare_linear(linear)
    assert_close(ours.linear(packed, x), SPEC.linear(specified(linear), x), rounded=False)
    assert torch.equal(ours.weight_rows(packed, [38])[0], parts[1].values()[1])


def steps(pages):
    """Three sequences on shuffled pages: prompts in uneven chunks, and single tokens."""
    order = random.Random(0).sample(range(pages), pages)
    tables = order[:6], order[6:9], order[9:]
    ends = [0, 0, 0]
    for lengths in [(37, 1, 16), (1, 15, 0), (45, 1, 1), (1, 1, 1), (0, 19, 3)]:
        pieces = [Piece(e, e + n, t) for e, n, t in zip(ends, lengths, tables, strict=True) if n]
        ends = [end + length for end, length in zip(ends, lengths, strict=True)]
        yield Batch(pieces)


def check_attention(name, format):
    ours = c_kernels(name)
    for heads, kv_heads, dim in [(1, 1, 2), (9, 3, 64), (7, 1, 22), (4, 4, 40), (13, 1, 16)]:
        norms = (torch.randn(dim), torch.randn(dim)) if dim == 22 else ()
        shape = Attention(heads, kv_heads, dim, dim**-0.5, format, *norms)
        our_op = ours.prepare_attention(shape, 11)
        spec_op = SPEC.prepare_attention(replace(shape, format=F32), 11)
        # An earlier owner of the pages left NaN in every slot.
        everything = Batch([Piece(0, 11 * 16, range(11))])
        poison = torch.full((11 * 16, (heads + 2 * kv_heads) * dim), torch.nan)
        ours.attend(our_op, everything, rotation(everything, dim), poison.clone())
        SPEC.attend(spec_op, everything, rotation(everything, dim), poison)
        for batch in steps(11):
            qkv = torch.randn(len(batch.positions), (heads + 2 * kv_heads) * dim)
            expected = SPEC.attend(spec_op, batch, rotation(batch, dim), qkv.clone())
            actual = ours.attend(our_op, batch, rotation(batch, dim), qkv)
            assert_close(actual, expected, rounded=format != F32)


def check_cached_values(name, format):
    """A first token attends to itself alone, which shows how its value was rounded."""
    ours, batch = c_kernels(name), Batch([Piece(0, 1, [0])])
    value = torch.cat([torch.randn(26), torch.tensor([0, 3e-6, -1e-5, 65504, 1e9, -7e4])])
    attention = ours.prepare_attention(Attention(1, 1, 32, 1.0, format), 1)
    qkv = torch.cat([torch.zeros(64), value])[None]
    largest = torch.finfo(format.dtype).max
    expected = value.clamp(-largest, largest).to(format.dtype).float()
    assert torch.equal(ours.attend(attention, batch, rotation(batch, 32), qkv)[0], expected)


def check_decoder(name, format):
    ours = c_kernels(name)
    parts = [
        random_linear(50, 27, format, bias=True, norm=True),
        random_linear(27, 30, format),
        random_linear(70, 27, format, norm=True),
        random_linear(27, 35, format, gated=True),
    ]
    floats = format if isinstance(format, Floats) else F16
    low_rank = random_linear(3, 35, floats, gated=True), random_linear(27, 3, floats)
    results = []
    for each, prepare, cache in (ours, ours.prepare_linear, floats), (SPEC, specified, F32):
        qkv, out, gate_up, down = map(prepare, parts)
        shape = Attention(3, 1, 10, 0.3, cache)
        layers = [(qkv, each.prepare_attention(shape, 11), out, gate_up, down) for _ in range(2)]
        updates = [(1, Projection.DOWN, 1, 2, *map(prepare, low_rank))]
        torch.manual_seed(1)
        hidden = [(batch, torch.randn(len(batch.positions), 27)) for batch in steps(11)]
        results.append([each.decode(layers, updates, b, rotation(b, 10), x) for b, x in hidden])
    assert_close(*map(torch.cat, results), rounded=format != F32)


OPERATIONS = [
    *product([check_linear], FORMATS.values()),
    *product([check_extremes], INTEGERS),
    (check_mixed_parts, Q4_K),
    *product([check_attention, check_cached_values], FLOATS.values()),
]
CHECKS = [*OPERATIONS, *product([check_decoder], [*FLOATS.values(), Q4_K])]

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("llmbus.kernels._cpu", sys.argv[1])
    extension = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    torch.set_num_threads(2)
    for name in extension.instruction_sets():
        for check, format in CHECKS:
            check(name, format)
        print(name)
