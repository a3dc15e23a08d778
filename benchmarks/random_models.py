"""Saves random weights in a real model's shape: `python -m benchmarks.random_models NAME FOLDER`.

Speed depends on shapes, not on what the weights have learnt.
"""

import argparse
import json
import string
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-8B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262_144,
    },
    "Gemma-3-1B": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "max_position_embeddings": 32_768,
    },
    # Qwen3-MoE's layers and vocabulary, at a size that two cores can serve.
    "MoE-1.4B-A0.5B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
    },
    # The next four keep their family's heads, order of layers and share of experts at work, as far
    # as a billion parameters allow.
    "gpt-oss-1B": {
        "model_type": "gpt_oss",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "intermediate_size": 1024,
        "num_hidden_layers": 8,
        "num_attention_heads": 24,
        "num_key_value_heads": 3,
        "num_local_experts": 32,
        "tie_word_embeddings": False,
    },
    "Qwen3-Next-1B": {
        "model_type": "qwen3_next",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 16,
        "num_experts": 128,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
        "tie_word_embeddings": False,
    },
    # These are the first 20 of the 40 layers of Granite-4.0-H-1B.
    "Granite-4-H-0.8B": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100_352,
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "shared_intermediate_size": 4096,
        "num_hidden_layers": 20,
        "layer_types": 2 * (5 * ["mamba"] + ["attention"] + 4 * ["mamba"]),
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "position_embedding_type": "nope",
        "attention_multiplier": 1 / 128,
        "residual_multiplier": 0.22,
        "max_position_embeddings": 131_072,
    },
    "Nemotron-3-1B": {
        "model_type": "nemotron_h",
        "vocab_size": 65_536,
        "hidden_size": 1024,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEME",
        "num_attention_heads": 16,
        "num_key_value_heads": 1,
        "mamba_num_heads": 24,
        "n_groups": 3,
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 704,
        "moe_shared_expert_intermediate_size": 1408,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 262_144,
        "tie_word_embeddings": False,
    },
}
SHRUNK = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
WORDS_FROM = 259  # In the made-up tokenizer, the ids below this are special tokens and bytes.
_DRAWN = 1_000_003  # It is a prime, so no two rows of a matrix begin at the same number.


def random_model(config: Any) -> Any:
    """Fills the matrices by repeating a million numbers, since drawing billions takes minutes."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    drawn = (config.initializer_range * torch.randn(_DRAWN)).bfloat16()
    for weight in model.parameters():
        if weight.numel() > _DRAWN // 10:
            numbers = drawn.roll(int(torch.randint(_DRAWN, ())))
            whole, rest = divmod(weight.numel(), _DRAWN)
            weight.view(-1)[: whole * _DRAWN].view(whole, _DRAWN).copy_(numbers)
            weight.view(-1)[whole * _DRAWN :] = numbers[:rest]
            weight._is_hf_initialized = True
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()  # Norms and the other small tensors get their family's own values.
    return model


def use_published_layer_types(folder: Path) -> None:
    """Gives a Granite 4's layers their older names, the only ones that llama.cpp converts."""
    config = json.loads((file := folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":
        older = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [older.get(each, each) for each in config["layer_types"]]
        file.write_text(json.dumps(config, indent=2))


def save_made_up_tokenizer(folder: Path, size: int) -> None:
    """Bytes, and words of a space and some syllables. It needs no hub."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens, merges, words = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())], [], ["Ġ"]
    for letters in cycle(["bcdfghjklmnpqrstvwxyz", "aeiou"]):
        if not (pairs := list(islice(product(words, letters), size - len(tokens)))):
            break
        words = ["".join(pair) for pair in pairs]
        tokens, merges = tokens + words, merges + pairs
    steps = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    steps.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps.decoder = decoders.ByteLevel()
    steps.add_special_tokens(specials)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=steps, eos_token=specials[2], chat_template=CHATML
    ).save_pretrained(folder)


def save_known_tokenizer(folder: Path, size: int) -> None:
    """SmolLM2's, since llama.cpp converts only those that it knows.

    It is filled up with words that end in a capital, so that any reply reads back alike.
    """
    steps = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text())
    ids, merges = steps["model"]["vocab"], steps["model"]["merges"]
    words = [t for t in ids if t[0] == "Ġ" and len(t) > 4 and t[1:].isascii() and t[1:].islower()]
    pairs = (pair for pair in product(words, string.ascii_uppercase) if "".join(pair) not in ids)
    for word, capital in islice(pairs, size - len(ids)):
        ids[word + capital] = len(ids)
        merges.append(f"{word} {capital}")
    (folder / "tokenizer.json").write_text(json.dumps(steps))
    about = Path(hf_hub_download(TOKENIZER, "tokenizer_config.json")).read_text()
    (folder / "tokenizer_config.json").write_text(about)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--offline", action="store_true", help="with a made-up tokenizer")
    parser.add_argument("--shrink", action="store_true", help="to one small layer, for Qwen3")
    options = parser.parse_args()
    usual = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "tie_word_embeddings": True}
    shape = SHAPES[options.name] | (SHRUNK if options.shrink else {})
    config = transformers.AutoConfig.for_model(**usual | shape)
    torch.manual_seed(0)
    model = random_model(config)
    if options.offline:  # It writes only words, since a server may hold back or refuse stray bytes.
        model.get_output_embeddings().weight[:WORDS_FROM] /= 100
    model.save_pretrained(options.folder)
    use_published_layer_types(options.folder)
    save_tokenizer = save_made_up_tokenizer if options.offline else save_known_tokenizer
    save_tokenizer(options.folder, config.vocab_size)


if __name__ == "__main__":
    main()
