"""Tensor names in checkpoints that wrap a text model with a vision or audio tower."""

import re

_TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_TOWER = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector|connector)\."
)


def text_name(key: str) -> str:
    """What the text model alone, saved with its head, would call it."""
    key = _TEXT_MODEL.sub("", key)
    return key if key.startswith(("model.", "lm_head.")) else f"model.{key}"


def is_of_a_tower(key: str) -> bool:
    return bool(_TOWER.match(key))
