"""Random PEFT adapters, and PEFT itself as the reference."""

import asyncio
import random
import warnings

import peft
import torch
import transformers

from tests.support.models import logprobs, reference_logprobs


def tokens_of(length, seed=0):
    return random.Random(length + seed).choices(range(3, 259), k=length)


TEXT = tokens_of(40)


def fresh(base):
    """Never the cached reference, since PEFT changes the model that it wraps."""
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def lora(**options):
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**usual | options)


def save_adapter(folder, base, config=None, seed=1, noise=0.05):
    """Moves every trainable weight, as training would. Returns the PEFT model, as the reference."""
    model = fresh(base) if isinstance(base, str) else base
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, config or lora())
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += noise * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return model.eval()


def adapter_named(model, name):
    return asyncio.run(model.adapters.get(name))


def assert_matches(model, name, expected, tokens=TEXT):
    """The log-probabilities under adapter `name` are those of the `expected` model."""
    found = logprobs(model.backend, tokens, adapter=adapter_named(model, name))
    torch.testing.assert_close(found, reference_logprobs(expected, tokens), atol=1e-4, rtol=0)
