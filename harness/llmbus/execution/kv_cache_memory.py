"""Decides how much memory the KV cache gets once the weights are loaded, on a CPU or on GPUs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from llmbus.execution.budgets import USUAL_CACHE_BYTES, cache_bytes, step_budget
from llmbus.kernels.paged_attention import GATHERED_COPIES, WORKING_BYTES
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

MOST_PAGES = 1 << 22
_ROW_COPIES = 4  # how many of a row's widest activations are alive at once
_LOGIT_COPIES = 3  # the model's logits, their fp32 copy, and the log-probabilities
_SPARE = 0.05  # of a GPU's free memory: for CUDA's libraries, graphs and fragmentation


@dataclass(frozen=True)
class MemoryDemand:
    """The sizes from which a model's need for memory, besides its weights, is estimated."""

    cache: Mapping[torch.device, int]  # how its cache divides among devices, in any unit
    widest_row: int  # the inputs and outputs of its widest operation, for one token
    vocabulary: int
    gathered: int = 0  # bytes of a whole context in one layer, if attention is in torch
    weights: int = 0  # bytes that a step widens, or fetches from where they were offloaded


def step_bytes(settings: ModelSettings, demand: MemoryDemand) -> int:
    """Returns an estimate of the peak GPU memory that one step needs for its activations."""
    budget = step_budget(settings, on_cpu=False)
    rows = budget.tokens + budget.sequences
    logit_rows = (budget.scored_rows or 0) + max(budget.sequences, budget.free_rows)
    activations = 4 * _ROW_COPIES * rows * demand.widest_row + demand.weights
    attention = WORKING_BYTES + GATHERED_COPIES * demand.gathered
    return activations + attention + 4 * _LOGIT_COPIES * logit_rows * demand.vocabulary


def cache_memory(settings: ModelSettings, demand: MemoryDemand, one_context: int) -> int:
    """Returns the bytes of the KV cache. `one_context` is what one full-length sequence needs."""
    gpus = [device for device, share in demand.cache.items() if share and device.type == "cuda"]
    if not gpus:
        return cache_bytes(settings, one_context)
    torch.cuda.empty_cache()  # what loading reserved would count as taken
    step, whole = step_bytes(settings, demand), sum(demand.cache.values())
    free = {gpu: int((1 - _SPARE) * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}

    def fitting(room: Mapping[torch.device, int]) -> int:
        return min(room[gpu] * whole // demand.cache[gpu] for gpu in gpus)

    if settings.cache_memory:
        if settings.cache_memory <= fitting(free):
            return settings.cache_memory
        log.warning("--cache-memory is more than the GPU has free, so it gets what fits")
    # On a card that is nearly full, the cache still gets a quarter of what is free, and steps that
    # run out of memory are made smaller.
    room = {gpu: max(size - step, size // 4) for gpu, size in free.items()}
    return min(fitting(room), max(settings.max_batch * one_context, USUAL_CACHE_BYTES))
