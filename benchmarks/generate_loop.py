"""Plain transformers behind a socket that takes JSON lines.

`loop` is how the original works: `generate`, for one request after another. `batch` is
transformers' own continuous batching.
"""

import asyncio
import json
import sys
import uuid
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

import torch
import transformers
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

Generate = Callable[[list[int], int], Awaitable[list[int]]]


def one_by_one(model: Any) -> Generate:
    async def generate(prompt: list[int], tokens: int) -> list[int]:
        """It holds the event loop, so the other requests wait."""
        ids = torch.tensor([prompt], device=model.device)
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **lengths)
        return list(output[0, len(prompt) :].tolist())

    return generate


def batched(model: Any) -> Generate:
    """Drives the manager that `generate_batch` wraps, which gives all its replies one length."""
    batching = transformers.ContinuousBatchingConfig(
        # Otherwise it may fetch a kernel from the hub, and fail without a network.
        auto_switch_to_flash=is_flash_attn_2_available() or is_flash_attn_3_available(),
        max_memory_percent=0.1 if model.device.type == "cpu" else None,
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    manager = model.init_continuous_batching(greedy, batching)
    manager.warmup()
    manager.start()

    async def generate(prompt: list[int], tokens: int) -> list[int]:
        name, done = uuid.uuid4().hex, asyncio.get_running_loop().create_future()
        manager.register_result_handler(name, done.set_result)
        if not manager.add_request(prompt, name, max_new_tokens=tokens):
            raise RuntimeError("the manager takes no more requests")
        if (output := await done).error:
            raise RuntimeError(output.error)
        return list(output.generated_tokens)

    return generate


async def main(way: str, name: str, device: str, port: str) -> None:
    # Without the CPU's help, torch is several times slower in bf16 than in fp32.
    in_halves = device != "cpu" or torch.cpu._is_avx512_bf16_supported()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16 if in_halves else torch.float32
    ).to(device)
    generate = {"loop": one_by_one, "batch": batched}[way](model.requires_grad_(False))

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            messages, tokens = json.loads(await reader.readline())
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
            new = await generate(prompt, tokens)
            writer.write(json.dumps([tokenizer.decode(new), len(new)]).encode() + b"\n")

    server = await asyncio.start_server(answer, "127.0.0.1", int(port), backlog=1024)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
