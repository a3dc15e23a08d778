"""Writes a random Qwen3 as GGUF files: `python -m benchmarks.gpu_gguf FOLDER TYPE...`.

llama.cpp's converter knows only real tokenizers, and its quantizer would take minutes. So Q4_K gets
random blocks, with a head in Q6_K as under `--bits 4`. Each file is `FOLDER.TYPE.gguf`.
"""

import sys
from typing import Any

import gguf
import numpy as np
import torch
import transformers

from benchmarks.random_models import WORDS_FROM
from tests.support.gguf_models import Type, blocks_of, writer_for


def _blocks(weight: torch.Tensor, kind: str) -> Any:
    if kind == "F32":
        return weight.float().numpy()
    if kind == "BF16":
        return weight.view(torch.uint8).numpy()
    return blocks_of(np.broadcast_to(float(weight[0, 0]), weight.shape), kind)


def main(folder: str, *kinds: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    config, head = model.config, model.requires_grad_(False).lm_head.weight
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for kind in kinds:
        writer = writer_for(f"{folder}.{kind}.gguf", folder, config.head_dim)
        for key, weight in model.named_parameters():
            is_quantized_head = weight is head and kind != "BF16"
            own = "F32" if weight.ndim == 1 else "Q6_K" if is_quantized_head else kind
            blocks = _blocks(weight, own)
            if is_quantized_head:
                blocks[:WORDS_FROM] = 0  # It writes only words, as the checkpoint does.
            writer.add_tensor(names.get_name(key, (".weight",)), blocks, raw_dtype=Type[own])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
