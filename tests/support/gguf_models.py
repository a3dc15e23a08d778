"""Writes a checkpoint as a GGUF file, with the `gguf` package alone."""

import gguf
import numpy as np
import torch
import transformers

from tests.support.gguf_vocabulary import add_tokenizer

Type = gguf.GGMLQuantizationType
# Where a block of these types has its fp16 multipliers. The package cannot quantize to them.
MULTIPLIERS = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,), "Q2_K": (80, 82)}
MULTIPLIERS |= dict.fromkeys(["IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ1_S"], (0,))
MULTIPLIERS |= dict.fromkeys(["IQ2_S", "IQ2_XS", "IQ2_XXS"], (0,)) | {"IQ1_M": (), "NVFP4": ()}
# The scale of their random weights, and the offset's multiplier as a multiple of it.
_SCALES = {"Q4_K": (1e-4, 7.5), "Q5_K": (4e-5, 15.5), "Q6_K": (4e-5,), "Q3_K": (1e-3,)}
_SCALES |= {"Q2_K": (4e-3, 1.5), "IQ4_NL": (6e-4,), "IQ4_XS": (4e-5,), "IQ1_S": (6e-3,)}


def blocks_of(weights, kind):
    """For a type in MULTIPLIERS they are random, and have nothing of `weights` but the shape."""
    if kind not in MULTIPLIERS:
        return gguf.quantize(weights, Type[kind])
    dice = np.random.default_rng(abs(int(1e6 * weights[0, 0])))
    length, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = dice.integers(0, 256, (len(weights), weights.shape[1] // length, size), np.uint8)
    scale, *others = _SCALES.get(kind, (4e-4,))
    for place, factor in zip(MULTIPLIERS[kind], (1, *others), strict=False):
        values = scale * factor * dice.uniform(0.5, 1, (*blocks.shape[:2], 1))
        blocks[..., place : place + 2] = values.astype(np.float16).view(np.uint8)
    if kind == "IQ1_M":  # Its multiplier is spread over the high halves of four bytes.
        blocks[..., -1] = blocks[..., -1] & 0x0F | 0x10
    if kind == "NVFP4":  # Its four scales are 8-bit floats.
        blocks[..., :4] &= 0x0F
    return blocks.reshape(len(weights), -1)


def writer_for(path, checkpoint, head_dim, pre="gpt-2", **writer_options):
    """A writer that has the checkpoint's config and tokenizer, and no tensors yet."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    writer = gguf.GGUFWriter(path, config.model_type, **writer_options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for add in writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count:
        add(head_dim)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    add_tokenizer(writer, tokenizer, pre, config.vocab_size)
    return writer


def save_gguf(path, checkpoint, kind, *, edit=None, pre="gpt-2", **writer_options):
    """`kind` is a type's name, or a function from a tensor's name to one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    config, family = model.config, model.config.model_type
    head_dim = model.model.layers[0].self_attn.head_dim
    writer = writer_for(path, checkpoint, head_dim, pre, **writer_options)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for key, tensor in model.named_parameters():
        weights, name = tensor.detach().numpy(), names.get_name(key, (".weight", ".bias"))
        if family == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            halves = weights.reshape(-1, 2, head_dim // 2, *weights.shape[1:])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        own = "F32" if weights.ndim == 1 else kind(name) if callable(kind) else kind
        writer.add_tensor(name, blocks_of(weights, own), raw_dtype=Type[own])
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def dequantized(path):
    """Plain transformers in fp32, on the file's own values."""
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32).eval()
