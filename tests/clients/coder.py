"""A tiny random model that is made to play a coding agent, behind a real tokenizer and template.

It runs on the real engine, so the prefix cache is the real one. `python -m tests.clients.coder
FOLDER TEMPLATE` saves it, and `--logits-processors tests.clients.coder:speak` gives it its lines.
"""

import json
import os
import re
import sys
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

from tests.backends.prepare import LLAMA_CPP, LLAMA_SOURCE, fetch_llama, once

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
_TURN = "<|im_start|>assistant\n"
PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-{old}\n+{new}\n*** End Patch\n"


def _claude_code(folder, old, new):
    yield "Read", {"file_path": f"{folder}/notes.txt"}
    yield "Bash", {"command": "expr 6 '*' 7001"}
    yield "Read", {"file_path": f"{folder}/picture.png"}
    yield "ToolSearch", {"query": "select:CronList"}
    yield "CronList", {}
    yield "Edit", {"file_path": f"{folder}/notes.txt", "old_string": old, "new_string": new}


def _codex(folder, old, new, *, knows_the_model):
    yield "exec_command", {"cmd": "cat notes.txt"}
    yield "exec_command", {"cmd": "expr 6 '*' 7001"}
    yield "view_image", {"path": f"{folder}/picture.png"}
    patch = PATCH.format(old=old, new=new)
    if knows_the_model:  # It then defers its namespaces, and offers a custom tool.
        yield "tool_search", {"query": "get_goal"}
    yield "goals__get_goal", {}
    if knows_the_model:
        yield "apply_patch", {"input": patch}
    else:
        yield "exec_command", {"cmd": f"apply_patch <<'END'\n{patch}END"}


def script(prompt):
    """Returns the next turn. The edit is made of what the earlier calls returned."""
    if not (task := re.search(r"Mend the notes in ([^\s<]+)", prompt)):
        return "Notes"  # An agent also asks for a title.
    head, done = prompt[: task.end()], prompt[task.end() :]
    old, product = (re.search(pattern, done) for pattern in (r"word is \w+", r"\b42\d{3}\b"))
    edit = task[1], old and old[0], f"{old and old[0]} {product and product[0]}"
    if "exec_command" in head:
        calls = list(_codex(*edit, knows_the_model="tool_search" in head))
    else:
        calls = list(_claude_code(*edit))
    if (step := done.count("</tool_response>")) >= len(calls):
        return "All done."
    name, arguments = calls[step]
    if "<function=" not in head:
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    given = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"


@cache
def _tokenizer():
    return Tokenizer.from_file(f"{os.environ['CODER']}/tokenizer.json")


@cache
def _lines(prompt_ids):
    prompt = _tokenizer().decode(prompt_ids, skip_special_tokens=False)
    Path(os.environ["CODER"], "prompt.txt").write_text(prompt)
    return script(prompt) + "<|im_end|>"


def speak(tokens, logits):
    tokenizer = _tokenizer()
    start = len(tokens) - 1 - tokens[::-1].index(tokenizer.token_to_id("<|im_start|>"))
    written = tokenizer.decode(tokens[start:], skip_special_tokens=False).removeprefix(_TURN)
    thought = "<think>\n\n</think>" if "<think>\n\n" in written else "<think>\nOn we go.\n</think>"
    gap = (
        "\n"
        if written.startswith("<think>\n\n</think>\n") and "</think>\n\n" not in written
        else "\n\n"
    )
    rest = (thought + gap + _lines(tokens[:start])).removeprefix(written)
    logits[tokenizer.encode(rest, add_special_tokens=False).ids[0]] = 1000


def save(folder, template):
    """`template` is SmolLM3's own, or one of llama.cpp's that has the same control tokens."""
    import transformers

    from tests.support.models import save_tiny

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM3)
    if template != "SmolLM3":
        once(LLAMA_SOURCE, fetch_llama)
        tokenizer.chat_template = (LLAMA_CPP / f"models/templates/{template}.jinja").read_text()
    sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 65536}
    save_tiny(folder, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
