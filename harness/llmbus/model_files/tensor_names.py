"""Classifies a checkpoint's tensors by name: the text model's, a tower's, or safe to leave unread.

The native and transformers back ends refuse a checkpoint with any other unread tensor, since that
tensor might change what the model computes.
"""

import re
from collections.abc import Iterable

# The prefix that a multimodal checkpoint gives the tensors of its text model, or Nemotron all.
_TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model|backbone)\.(model\.)?")
_TOWER = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_tower|embed_(vision|audio)|multi_modal_projector|connector)\."
)
# Older versions of transformers saved these, and now derive them from the config.
_DERIVED = re.compile(
    r"""(^|\.)(
        inv_freq | (cos|sin)_cached | position_ids | token_type_ids | _float_tensor | version
        | (attn|attention)\.(bias|causal_mask) | masked_bias
    )$""",
    re.VERBOSE,
)
# Whole modules with another job: the heads of other tasks, and multi-token prediction layers.
_OTHER_MODULE = re.compile(
    r"""(model\.)?(\w+\.(?=pooler))?(?P<part>
        lm_head | score | (pre_)?classifier | pooler | cls | head | decoder | qa_outputs
        | vocab_(transform|layer_norm|projector) | (\w+_)?predictions | sop_classifier
        | (v|value|multiple_choice)_head | mtp\w*
    )\.""",
    re.VERBOSE,
)


def text_name(key: str) -> str:
    """Returns the name that a tensor would have if the text model and its head were saved alone."""
    key = _TEXT_MODEL.sub("", key)
    return key if key.startswith(("model.", "lm_head.")) else f"model.{key}"


def is_tower_tensor(key: str) -> bool:
    """Returns whether a tensor belongs to a vision or audio tower, or to its projector."""
    return bool(_TOWER.match(key))


def first_unknown(unread: Iterable[str], read: Iterable[str]) -> str | None:
    """Returns the first of the `unread` tensors that might matter, or None.

    A module with another job may go unread as a whole, but not in part.
    """
    running = {_other_module(name) for name in read}

    def is_known(name: str) -> bool:
        is_idle = (module := _other_module(name)) is not None and module not in running
        return is_idle or is_tower_tensor(text_name(name)) or bool(_DERIVED.search(name))

    return min((name for name in unread if not is_known(name)), default=None)


def _other_module(name: str) -> str | None:
    found = _OTHER_MODULE.match(name)
    return found["part"] if found else None
