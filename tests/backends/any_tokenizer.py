"""llama.cpp's converter, which is told that the tokenizer is SmolLM2's. Run it in its own folder.

It knows a tokenizer by the ids of a sample text, and transformers gives some families their own
way of splitting that text, whatever the files say.
"""

import sys

sys.path.insert(0, "")

import convert_hf_to_gguf
from conversion.base import ModelBase, TextModel

_load_hparams = ModelBase.load_hparams


def load_hparams(*arguments, **options):
    """Gives a dense Nemotron its published form, or transformers' defaults would add experts."""
    config = _load_hparams(*arguments, **options)
    kinds = config.get("layers_block_type") or ()
    if config.get("model_type") == "nemotron_h" and "moe" not in kinds:
        letters = {"mlp": "-", "attention": "*", "full_attention": "*"}
        config["hybrid_override_pattern"] = "".join(letters.get(kind, "M") for kind in kinds)
        del config["num_experts_per_tok"], config["n_routed_experts"]
    return config


ModelBase.load_hparams = staticmethod(load_hparams)
TextModel.get_vocab_base_pre = lambda *_: "smollm"
convert_hf_to_gguf.main()
