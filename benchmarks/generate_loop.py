"""How the original works: `generate`, for one request after another. JSON lines on a socket."""

import json
import socket
import sys

import torch
import transformers


def main(name: str, device: str, port: str) -> None:
    # Without the CPU's help, torch is several times slower in bf16 than in fp32.
    in_halves = device != "cpu" or torch.cpu._is_avx512_bf16_supported()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16 if in_halves else torch.float32
    ).to(device)
    with socket.create_server(("127.0.0.1", int(port)), backlog=1024) as listener:
        while True:
            with listener.accept()[0] as link, link.makefile("rwb") as stream:
                messages, tokens = json.loads(stream.readline())
                inputs = tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, return_tensors="pt"
                ).to(device)
                output = model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens)
                new = output[0, inputs.input_ids.shape[1] :]
                stream.write(json.dumps([tokenizer.decode(new), len(new)]).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
