"""Checks the Triton kernels against the torch ones at start-up, on this model and on this GPU.

The check also compiles every kernel. `hardware.use_triton` runs it.
"""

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
from llmbus.kernels.interface import PAGE_TOKENS, ForwardBatch, Instruction, SequenceChunk
from llmbus.kernels.operations import Attention, Router
from llmbus.kernels.torch_kernels import TorchOperation
from llmbus.kernels.triton.batch_metadata import BatchMetadata
from llmbus.kernels.triton_kernels import TritonKernels

_CACHE = CacheSpec(pages=24, page_tokens=PAGE_TOKENS, window_pages=24, states=3)
_LONG_TABLE, _SHORT_TABLE = range(23, 2, -1), (2, 0, 1)
# These two batches launch every variant of each kernel, so no request waits for the compiler.
_PREFILL = [
    SequenceChunk(300, 318, _LONG_TABLE, _LONG_TABLE, 0, [(304, 1)]),
    SequenceChunk(0, 19, _SHORT_TABLE, _SHORT_TABLE, None, [(19, 2)], [range(2, 18)]),
]
_DECODE = [
    SequenceChunk(318, 319, _LONG_TABLE, _LONG_TABLE, 0, [(319, 1)]),
    SequenceChunk(31, 33, _SHORT_TABLE, _SHORT_TABLE, 0, [(33, 2)]),
]
_WINDOW = 100  # A model's real window would hide none of these positions.
_TOLERANCE = 0.05  # This share of a row's largest value leaves room for rounding to bf16.


class KernelsDiffer(Exception):
    pass


@torch.inference_mode()
def checked_kernels(decoder: FusedDecoder) -> TritonKernels:
    """Returns the Triton kernels for this decoder, or raises KernelsDiffer."""
    kernels = TritonKernels(decoder.device, decoder.dtype)
    instructions = decoder.with_caches(_CACHE)
    generator = torch.Generator().manual_seed(0)
    for instruction in instructions:
        for memory in _cache_tensors(instruction.op):
            memory.copy_(torch.randn(memory.shape, generator=generator))

    ids, spec = [0, 1, 2], kernels.specification
    for table in decoder.tables:
        _compare("a look-up", kernels.weight_rows(table, ids), spec.weight_rows(table, ids))
    with torch.cuda.device(decoder.device):
        for batch in ForwardBatch(_PREFILL), ForwardBatch(_DECODE):
            checker = _Checker(kernels, batch, decoder.device)
            hidden = torch_kernels.execute(instructions, _inputs(decoder, batch), (), checker)
            checker(decoder.head, hidden, None)
    _check_replay(kernels, decoder, instructions)
    return kernels


class _Checker:
    """Performs operations in Triton, and compares the first of each signature with torch's result.

    Both start from the same rows and the same cache.
    """

    def __init__(self, kernels: TritonKernels, batch: ForwardBatch, device: torch.device) -> None:
        self._ours = partial(kernels.perform, BatchMetadata.of(batch, device))
        self._reference = partial(torch_kernels.perform, torch_kernels.TorchBatch(batch))
        self._checked: set[object] = set()

    def __call__(self, prepared: TorchOperation, x: Tensor, other: Tensor | None) -> Tensor:
        if (kind := _signature(prepared, x)) in self._checked:
            return self._ours(prepared, x, other)
        self._checked.add(kind)
        if isinstance(op := prepared.op, Attention) and op.window:
            prepared = replace(prepared, op=replace(op, window=min(op.window, _WINDOW)))
        name, twin = type(prepared.op).__name__, _with_copied_cache(prepared)
        expected = self._reference(twin, x.float(), None if other is None else other.float())
        found = self._ours(prepared, x, other)
        if isinstance(op, Router):  # A tie may give a row other experts.
            _compare(name, _by_expert(op, found), _by_expert(op, expected), odd_rows=len(x) // 3)
        else:
            _compare(name, found, expected)
        for ours, theirs in zip(_cache_tensors(prepared), _cache_tensors(twin), strict=True):
            _compare(f"the memory of {name}", ours.flatten(1), theirs.flatten(1))
        return found


def _check_replay(
    kernels: TritonKernels,
    decoder: FusedDecoder,
    instructions: Sequence[Instruction[TorchOperation]],
) -> None:
    """Checks that a CUDA graph that was captured on one batch computes another correctly."""
    first, second = ForwardBatch(_DECODE[::-1]), ForwardBatch(_DECODE)
    expected = kernels.run(
        kernels.link(instructions, decoder.widths), second, _inputs(decoder, second)
    )
    program = kernels.link(instructions, decoder.widths)
    for batch in first, second:
        found = kernels.run(program, batch, _inputs(decoder, batch))
    _compare("a CUDA graph", found, expected)


def _compare(what: str, found: Tensor, expected: Tensor, odd_rows: int = 0) -> None:
    """Raises KernelsDiffer if more than `odd_rows` rows are outside the tolerance."""
    found, expected = found.float().cpu(), expected.float().cpu()
    # A narrow row may be near zero by chance, so the median is a floor.
    sizes = expected.abs().amax(1)
    close = (found - expected).abs().amax(1) <= _TOLERANCE * sizes.maximum(sizes.median())
    if (~close).sum() > odd_rows:
        raise KernelsDiffer(f"{what} differs from torch's")


def _by_expert(op: Router, routing: Tensor) -> Tensor:
    experts, weights = routing.cpu().chunk(2, dim=1)
    return torch.zeros(len(routing), op.experts).scatter(1, experts.long(), weights)


def _inputs(decoder: FusedDecoder, batch: ForwardBatch) -> list[Tensor]:
    tokens = (batch.positions % decoder.vocabulary).tolist()
    return decoder.inputs(tokens, batch, [False] * len(batch.chunks))


def _signature(prepared: TorchOperation, x: Tensor) -> object:
    """Returns a key that is equal for operations that run the same compiled code."""
    fields = [
        each.shape if isinstance(each, Tensor) else each for each in vars(prepared.op).values()
    ]
    parts = [(p.format, p.outputs) if isinstance(p, Matrix) else p.shape for p in prepared.parts]
    return type(prepared.op), x.shape, x.dtype, *fields, *parts


def _cache_tensors(prepared: TorchOperation) -> Iterator[Tensor]:
    if prepared.cache:
        yield from (prepared.cache.keys, prepared.cache.values)
    if prepared.states.numel():
        yield prepared.states


def _with_copied_cache(prepared: TorchOperation) -> TorchOperation:
    return replace(prepared, cache=copy.deepcopy(prepared.cache), states=prepared.states.clone())
