"""The start-up check by which both runners compare their logits with the model's plain forward."""

from typing import Any

import torch
from torch import Tensor

from llmbus.backends.transformers.placement import input_device

TOKENS = [11, 5, 17, 8, 23, 14]


@torch.inference_mode()
def plain_logits(model: Any, tokens: list[int]) -> Tensor:
    ids = torch.tensor([tokens], device=input_device(model))
    logits: Tensor = model(input_ids=ids, use_cache=False, return_dict=True).logits[0]
    return logits.float()


def agree(model: Any, found: Tensor, expected: Tensor) -> bool:
    """Returns whether two sets of logits [rows, vocabulary] are equal but for rounding.

    In 16 bits or fewer, rounding depends on the shape of the batch, so the tolerance is wide.
    """
    exact = model.dtype == torch.float32 and not getattr(model, "hf_quantizer", None)
    found, expected = (rows.float().softmax(-1).sqrt().cpu() for rows in (found, expected))
    return bool((found - expected).norm(dim=-1).mean() <= (2e-3 if exact else 0.3))
