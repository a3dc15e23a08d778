"""Reads what a PEFT adapter has for a model's tower. Fine-tunes of vision models often train it."""

import re

from llmbus.backends.native.lora import Lora, low_rank
from llmbus.backends.native.vision.family import VisionFamily
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.model_files.tensor_names import is_tower_tensor, text_name
from llmbus.protocol.errors import NotFused

_HALF = re.compile(r"(.*)\.lora_[AB]\.weight")


def tower_lora(adapter: PeftAdapter, family: VisionFamily) -> Lora | None:
    """Returns the adapter's updates to the tower, or None if it has none.

    Raises NotFused if it changes the tower in any other way than by a LoRA on its matmuls.
    """
    keys = (key.removeprefix("base_model.model.") for key in adapter.weights)
    own = [key for key in keys if is_tower_tensor(key) and "audio" not in key]
    modules = {
        stored.removesuffix(".weight"): (name, (outputs, linear.inputs))
        for linear in family.spec.linears
        for name, outputs in linear.modules
        for stored in family.keys_of(f"{name}.weight")
    }
    updates = {}
    for key in own:
        half = _HALF.fullmatch(key)
        if not (half and text_name(half[1]) in modules):
            raise NotFused(f"it holds {key}")
        name, shape = modules[text_name(half[1])]
        updates[name] = low_rank(adapter, half[1], half[1], shape)
    return Lora(adapter.digest, updates) if updates else None
