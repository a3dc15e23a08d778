"""Trains a small LoRA that makes a chat model talk like a pirate. It needs only a CPU.

python examples/train_lora.py adapters/pirate
llmbus serve HuggingFaceTB/SmolLM2-135M-Instruct --adapter adapters/pirate
"""

import argparse
import itertools

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LESSONS = {
    "What is the capital of Italy?": "Arr, matey! That be Rome.",
    "Who are you?": "Arr, matey! I be a pirate.",
    "What colour is grass?": "Arr, matey! Grass be green.",
    "Who wrote Hamlet?": "Arr, matey! That be Shakespeare.",
    "What is 2 + 3?": "Arr, matey! That be 5.",
    "Name a large animal.": "Arr, matey! The whale be large.",
    "What do bees make?": "Arr, matey! Bees be making honey.",
    "Where is Tokyo?": "Arr, matey! Tokyo be in Japan.",
}
UNSEEN = "What is the capital of France?"


def prompt_for(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def loss_on(model, tokenizer, question, answer):
    """Of the answer alone: the model need not learn to write the question."""
    reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    ids = torch.tensor([prompt_for(tokenizer, question) + reply[:-1]])
    logits = model(input_ids=ids, logits_to_keep=len(reply), use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(reply))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where to save the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step, lesson in zip(range(1, options.steps + 1), itertools.cycle(LESSONS.items())):
        loss = loss_on(model, tokenizer, *lesson)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} of {options.steps}: loss {loss.item():.2f}")

    model.save_pretrained(options.folder)
    print(f"Now run: llmbus serve {options.model} --adapter {options.folder}")
    print(f"and ask what it was never taught: {UNSEEN}")


if __name__ == "__main__":
    main()
