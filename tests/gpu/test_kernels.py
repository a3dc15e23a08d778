"""Each Triton kernel against the torch specification on a CPU."""

from dataclasses import replace

import pytest
import torch

from llmbus.kernels.formats import BF16, F16, F32, FORMATS, Q4_K, Q6_K, QUANTIZED, Matrix
from llmbus.kernels.interface import ForwardBatch, Instruction, LoraUpdate, SequenceChunk
from llmbus.kernels.operations import (
    Activation,
    Attention,
    Combine,
    Experts,
    Gate,
    Linear,
    Router,
    ScaledNorm,
)
from llmbus.kernels.triton_kernels import TritonKernels
from tests.kernels.compare import (
    ATTENTIONS,
    GATES,
    GIVEN,
    SPEC,
    assert_close,
    batches,
    overflows,
    perform,
    random_linear,
    random_matrix,
    recurrent_operations,
    rotation,
)
from tests.support.families import extended_except
from tests.support.models import DEVICE

# Triton's interpreter is silently wrong in bf16.
TYPES = [F32, F16] if DEVICE == "cpu" else [F32, F16, BF16]


def unrounded(op):
    """In fp32 throughout, so that the specification rounds nothing."""
    if isinstance(op, Experts):
        return replace(op, linears=[unrounded(linear) for linear in op.linears])
    if isinstance(op, Linear):
        return replace(op, weight=[Matrix.of(part.values().float()) for part in op.weight])
    return replace(op, format=F32) if isinstance(op, Attention) else op


class Checked:
    """One operation, with any update to it. A short batch is padded and goes through a graph."""

    def __init__(self, gpu, floats, op, capacity=0, low_rank=()):
        self.gpu, self.rounded = gpu, floats != F32
        self.kernels = ours = TritonKernels(torch.device(gpu), floats.dtype)
        self.ops = ours.prepare(op, capacity), SPEC.prepare(unrounded(op), capacity)
        self.low_ranks = (
            [*map(ours.prepare, low_rank)],
            [*map(SPEC.prepare, map(unrounded, low_rank))],
        )
        self.programs = []

    def results(self, *inputs, batch=None, updated=None):
        rows = len(inputs[0])
        given = [torch.zeros(rows, 1), *inputs]
        batch = batch or ForwardBatch([SequenceChunk(0, rows, range(rows))])
        widths, other = [each.shape[1] for each in given], GIVEN + 2 if inputs[1:] else None
        sides = (self.kernels, self.gpu), (SPEC, "cpu")
        self.programs = self.programs or [
            kernels.link([Instruction(op, GIVEN + 1, GIVEN, other)], widths)
            for (kernels, _), op in zip(sides, self.ops, strict=True)
        ]
        for (kernels, device), program, pair in zip(
            sides, self.programs, self.low_ranks, strict=True
        ):
            updates = [LoraUpdate(0, *updated or (0, rows), *pair)] if pair else []
            there = [each.to(device) for each in given]
            yield kernels.run(program, batch, there, updates).float().cpu()

    def __call__(self, *inputs, **options):
        assert_close(*self.results(*inputs, **options), rounded=self.rounded)


@pytest.fixture(params=extended_except(TYPES, F16), ids=lambda each: each.name)
def floats(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize(
    "format", extended_except([None, *QUANTIZED], None, Q4_K), ids=lambda each: each and each.name
)
def test_linear(gpu, floats, format):
    for rows, outputs, inputs, options in [
        (1, 1, 1, {}),
        (19, 33, 47, {"bias": True, "norm": True}),
        (3, 40, 1100, {"gate": Activation.SILU}),
        (70, 65, 290, {"gate": Activation.GELU}),
    ][0 if floats == F32 else 2 :]:  # on a GPU, each shape and type is compiled anew
        linear = random_linear(outputs, inputs, format or floats, **options)
        check = Checked(gpu, floats, linear)
        check(torch.randn(rows, inputs * (2 if linear.gate else 1)))
        ids = [outputs - 1, 0]
        found = check.kernels.weight_rows(check.ops[0], ids).cpu()
        torch.testing.assert_close(found, linear.weight[0].values()[ids].float())


def test_linear_of_mixed_parts(gpu, floats):
    parts = [random_matrix(FORMATS[name], 37, 70) for name in ("Q4_K", "F32", "Q6_K", floats.name)]
    Checked(gpu, floats, Linear(parts, norm=torch.randn(70)))(torch.randn(5, 70))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from numpy, in Triton's interpreter
def test_a_key_or_value_beyond_fp16_spoils_the_rows_that_see_it(gpu):
    batch, op = ForwardBatch([SequenceChunk(0, 3, [0])]), Attention(1, 1, 20, 1.0, F16)
    for qkv in overflows():
        found, _ = Checked(gpu, F16, op, 1).results(qkv, batch=batch)
        in_torch = perform(SPEC, SPEC.prepare(op, 1), 20, qkv, batch=batch)
        for result in found, in_torch:
            assert not result[1:].isfinite().all(dim=1).any()


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(each, marks=() if each[2] == 36 else pytest.mark.extended)
        for each in ATTENTIONS
    ],
    ids=lambda each: str(each[:4]),
)
def test_attention(gpu, floats, shape):
    heads, kv_heads, dim, turned, options = shape
    op = Attention(heads, kv_heads, dim, dim**-0.5, floats, epsilon=1e-6, **options)
    check, width = Checked(gpu, floats, op, 11), heads * (1 + op.gated) + op.kv_inputs * kv_heads
    for store in check.ops[0].cache.keys, check.ops[0].cache.values:
        store.fill_(torch.nan)  # as an earlier owner of the pages may have left them
    for batch in batches(11):
        qkv = torch.randn(len(batch.positions), width * dim)
        check(qkv, *[rotation(batch, turned)] if turned else [], batch=batch)


@pytest.mark.parametrize("window", [None, 100])
def test_attention_far_into_a_text_and_on_another_layers_cache(gpu, floats, window):
    """The keys are divided among programs, and those before a window have no pages."""
    op = Attention(8, 1, 128, 0.1, floats, window=window, kv_inputs=0)
    check = Checked(gpu, floats, op, 40)
    check.ops[1].cache.copy_page(0, 39)  # which makes it grow
    for name in "keys", "values":
        content = torch.randn(640, 1, 128)
        for prepared in check.ops:
            getattr(prepared.cache, name).copy_(content)
    pages = range(39, -1, -1)
    for start, end in (600, 601), (636, 639), (590, 610):
        batch = ForwardBatch([SequenceChunk(start, end, pages, [10**6] * 30 + [*pages[30:]])])
        check(torch.randn(end - start, 8 * 128), batch=batch)


@pytest.mark.extended
def test_recurrence(gpu, floats):
    for op, _, *widths in recurrent_operations():
        check = Checked(gpu, floats, op, 5)
        for batch in [*batches(11)][:2]:
            check(*(torch.randn(len(batch.positions), w) for w in widths if w), batch=batch)
        text = [torch.randn(7, width) for width in widths if width]
        check(*text, batch=ForwardBatch([SequenceChunk(0, 7, saves=[(1, 3), (5, 4), (7, 0)])]))
        for start, slot in (1, 3), (5, 4), (5, 4):
            chunk = SequenceChunk(start, 7, state=slot, saves=[(7, 1)])
            check(*(each[start:] for each in text), batch=ForwardBatch([chunk]))


def test_rowwise(gpu, floats):
    x = torch.randn(9, 21).to(floats.dtype).float()
    vectors = {"bias": torch.randn(21), "scales": torch.randn(21)}
    for op, *inputs in [
        (Router(21, 3), x),
        (Router(21, 21, normalises=False), torch.randn(9, 21)),
        (Router(21, 1, sigmoid=True, epsilon=0.1, scale=2.0, **vectors), x),
        (Router(21, 5, sigmoid=True, groups=7, top_groups=2, **vectors), x),
        (Gate(Activation.CLAMPED_SILU, 0, 21), 6 * x, 6 * torch.randn(9, 21)),
        (Linear([random_matrix(floats, 5, 21)], activation=Activation.SQUARED_RELU), x),
        (Combine(3), torch.randn(2, 3300), torch.randn(2, 6)),
        (ScaledNorm(scale=0.3), x),
        (ScaledNorm(torch.randn(7), 0.1, 2.0, after=0.7), x),
        (Gate(Activation.GELU, 4, 21), 5 * x, torch.randn(9, 30)),
        (Gate(Activation.SIGMOID, 0, 21), torch.randn(9, 1), x),
    ]:
        Checked(gpu, floats, op)(*inputs)
    broken = next(Checked(gpu, floats, Router(21, 3)).results(torch.full((1, 21), torch.nan)))
    assert broken[0, 3:].isnan().all(), "a broken row must not pass for a sound one"
    assert len(set(broken[0, :3].tolist()) & set(range(21))) == 3


def routing(rows, experts, top_k):
    choices = torch.rand(rows, experts).argsort()[:, :top_k]
    return torch.cat([choices, torch.ones(rows, top_k)], 1)


@pytest.mark.parametrize("format", extended_except([None, Q4_K], None), ids=["floats", "Q4_K"])
def test_experts(gpu, floats, format):
    for rows, count, top_k, each in (1, 9, 3, 1), (20, 4, 4, 4), (270, 3, 2, 1):
        options = {"gate": GATES[0]} if each > 1 else {"norm": torch.randn(64)}
        parts = (
            [random_matrix(format or floats, 37, 64), random_matrix(Q6_K, 5, 64)]
            for _ in range(count)
        )
        op = Experts([Linear(weight, torch.randn(42), **options) for weight in parts], top_k)
        x = torch.randn(rows, each * (128 if each > 1 else 64))
        Checked(gpu, floats, op)(x, routing(rows, count, top_k))


def test_updates_to_all_rows_and_to_some(gpu, floats):
    def linear(outputs, inputs, format=floats):
        return random_linear(outputs, inputs, format)

    def experts(*sizes):
        return Experts([linear(*sizes) for _ in range(4)], 2)

    for make in linear, experts:
        check = Checked(gpu, floats, make(27, 35, Q4_K), low_rank=[make(3, 35), make(27, 3)])
        for rows, updated in (3, None), (4, None), (3, (1, 2)):
            other = [routing(rows, 4, 2)] if make is experts else []
            check(torch.randn(rows, 35), *other, updated=updated)
