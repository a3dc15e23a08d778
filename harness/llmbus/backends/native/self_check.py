"""Compares the Triton kernels with the torch ones, on this model's weights and on this GPU."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from llmbus.backends.native.decoder import FusedDecoder
from llmbus.engine.step_batch import CacheSpec
from llmbus.kernels import torch_kernels
from llmbus.kernels.formats import Matrix
from llmbus.kernels.interface import PAGE_TOKENS, ForwardBatch, Instruction, Piece
from llmbus.kernels.operations import Attention, Router
from llmbus.kernels.torch_kernels import Placed
from llmbus.kernels.triton.batch_metadata import BatchMetadata
from llmbus.kernels.triton_kernels import TritonKernels

_CACHE = CacheSpec(pages=24, page_tokens=PAGE_TOKENS, window_pages=24, states=3)
_FAR, _NEAR = range(23, 2, -1), (2, 0, 1)
# Between them these launch every form of each kernel, so that no request waits for the compiler.
_PROMPTS = [Piece(300, 318, _FAR, _FAR, 0, [(304, 1)]), Piece(0, 19, _NEAR, _NEAR, None, [(19, 2)])]
_STREAMS = [Piece(318, 319, _FAR, _FAR, 0, [(319, 1)]), Piece(31, 33, _NEAR, _NEAR, 0, [(33, 2)])]
_WINDOW = 100  # a real one would hide none of these positions
_TOLERANCE = 0.05  # of a row's largest value, which leaves room for rounding to bf16


class KernelsDiffer(Exception):
    pass


@torch.inference_mode()
def checked_kernels(decoder: FusedDecoder) -> TritonKernels:
    kernels = TritonKernels(decoder.device, decoder.dtype)
    steps = decoder.with_caches(_CACHE)
    dice = torch.Generator().manual_seed(0)
    for step in steps:
        for memory in _memories(step.op):
            memory.copy_(torch.randn(memory.shape, generator=dice))

    ids, spec = [0, 1, 2], kernels.specification
    for table in decoder.tables:
        _compare("a look-up", kernels.weight_rows(table, ids), spec.weight_rows(table, ids))
    with torch.cuda.device(decoder.device):
        for batch in ForwardBatch(_PROMPTS), ForwardBatch(_STREAMS):
            checker = _Checker(kernels, batch, decoder.device)
            hidden = torch_kernels.execute(steps, _inputs(decoder, batch), (), checker)
            checker(decoder.head, hidden, None)
    _check_replay(kernels, decoder, steps)
    return kernels


class _Checker:
    """Performs the first operation of each kind twice, from the same rows and the same memory."""

    def __init__(self, kernels: TritonKernels, batch: ForwardBatch, device: torch.device) -> None:
        self._ours = partial(kernels.perform, BatchMetadata.of(batch, device))
        self._specified = partial(torch_kernels.perform, torch_kernels.TorchBatch(batch))
        self._checked: set[object] = set()

    def __call__(self, placed: Placed, x: Tensor, other: Tensor | None) -> Tensor:
        if (kind := _kind(placed, x)) in self._checked:
            return self._ours(placed, x, other)
        self._checked.add(kind)
        if isinstance(op := placed.op, Attention) and op.window:
            placed = replace(placed, op=replace(op, window=min(op.window, _WINDOW)))
        name, twin = type(placed.op).__name__, _with_copied_memory(placed)
        expected = self._specified(twin, x.float(), None if other is None else other.float())
        found = self._ours(placed, x, other)
        if isinstance(op, Router):  # a tie may give a row other experts
            _compare(name, _by_expert(op, found), _by_expert(op, expected), odd_rows=len(x) // 3)
        else:
            _compare(name, found, expected)
        for ours, theirs in zip(_memories(placed), _memories(twin), strict=True):
            _compare(f"the memory of {name}", ours.flatten(1), theirs.flatten(1))
        return found


def _check_replay(
    kernels: TritonKernels, decoder: FusedDecoder, steps: Sequence[Instruction[Placed]]
) -> None:
    """A graph that was captured on one batch must compute another."""
    first, second = ForwardBatch(_STREAMS[::-1]), ForwardBatch(_STREAMS)
    expected = kernels.run(kernels.link(steps, decoder.widths), second, _inputs(decoder, second))
    program = kernels.link(steps, decoder.widths)
    for batch in first, second:
        found = kernels.run(program, batch, _inputs(decoder, batch))
    _compare("a CUDA graph", found, expected)


def _compare(what: str, found: Tensor, expected: Tensor, odd_rows: int = 0) -> None:
    found, expected = found.float().cpu(), expected.float().cpu()
    sizes = expected.abs().amax(1)  # a narrow row may be near zero by chance
    close = (found - expected).abs().amax(1) <= _TOLERANCE * sizes.maximum(sizes.median())
    if (~close).sum() > odd_rows:
        raise KernelsDiffer(f"{what} differs from torch's")


def _by_expert(op: Router, routing: Tensor) -> Tensor:
    experts, weights = routing.cpu().chunk(2, dim=1)
    return torch.zeros(len(routing), op.experts).scatter(1, experts.long(), weights)


def _inputs(decoder: FusedDecoder, batch: ForwardBatch) -> list[Tensor]:
    tokens = (batch.positions % decoder.vocabulary).tolist()
    return decoder.inputs(tokens, batch, [False] * len(batch.pieces))


def _kind(placed: Placed, x: Tensor) -> object:
    """Operations that are alike in all this run the same compiled code."""
    fields = [each.shape if isinstance(each, Tensor) else each for each in vars(placed.op).values()]
    parts = [(p.format, p.outputs) if isinstance(p, Matrix) else p.shape for p in placed.parts]
    return type(placed.op), x.shape, x.dtype, *fields, *parts


def _memories(placed: Placed) -> Iterator[Tensor]:
    if placed.cache:
        yield from (placed.cache.keys, placed.cache.values)
    if placed.states.numel():
        yield placed.states


def _with_copied_memory(placed: Placed) -> Placed:
    return replace(placed, cache=copy.deepcopy(placed.cache), states=placed.states.clone())
