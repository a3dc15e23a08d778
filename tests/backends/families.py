"""The real chat templates in llama.cpp's source, and what a model trained on each would write."""

import json
import os
import re
from functools import cache

from tests.backends.prepare import LLAMA_CPP
from tests.support.actors import tokenizer_for

FOLDER = LLAMA_CPP / "models/templates"
QWEN3, QWEN35, GEMMA4 = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "google-gemma-4-31B-it"
GPT_OSS, GLM, DEEPSEEK = "openai-gpt-oss-120b", "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.1"
LLAMA3, NEMO = "meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
MINISTRAL, LFM2 = "mistralai-Ministral-3-14B-Reasoning-2512", "LFM2.5-8B-A1B"
APRIEL, COHERE = "Apriel-1.6-15b-Thinker-fixed", "Cohere2MoE"
COMMAND_R, GIGACHAT = "CohereForAI-c4ai-command-r-plus-tool_use", "GigaChat3-10B-A1.8B"
FUNCTIONARY = "meetkai-functionary-medium-v3.2"
MAIN = [
    *(QWEN3, QWEN35, GEMMA4, GPT_OSS, GLM, "GLM-4.6", DEEPSEEK, "deepseek-ai-DeepSeek-V3.2"),
    *(LLAMA3, NEMO, MINISTRAL, "Mistral-Small-3.2-24B-Instruct-2506", LFM2),
    *("ibm-granite-granite-4.0", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
]

QUESTION = {"role": "user", "content": "Is it cold?"}
THINKING_ON = {"enable_thinking": True, "thinking": True}
CONTROL = r"<[|｜][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>|<seed:[be]os>|\[e~\["
CONTROL += r"|<(?:start|end|beginning)_of_\w+>|</assistant>|<sep>|\]<\]minimax\[>\["


def names():
    return sorted(path.stem for path in FOLDER.glob("*.jinja"))


@cache
def source_of(name):
    """A byte a token, with the template's markers. Its EOS is no token that a template writes."""
    template = (FOLDER / f"{name}.jinja").read_text()
    special = {*re.findall(CONTROL, template), "<EOS>"}
    source = tokenizer_for(template, sorted(t for t in special if "DSML" not in t and "'" not in t))
    source.eos_token = "<EOS>"
    return source


def render(name, messages, tools=None, *, prompt=False, **variables):
    """By transformers. None if the template refuses."""
    for offered in [tools] if tools else [None, []]:
        try:
            return source_of(name).apply_chat_template(
                messages, offered, add_generation_prompt=prompt, tokenize=False, **variables
            )
        except Exception:
            continue
    return None


def model_writes(name, message, tools=None, **variables):
    """The template's text for `message`, without what the prompt has already."""
    message = {"role": "assistant", "content": "", "reasoning_content": ""} | message
    message["thinking"] = message["reasoning_content"]
    if name == FUNCTIONARY:  # It takes arguments only as text.
        message["tool_calls"] = [
            {
                "function": call["function"]
                | {"arguments": json.dumps(call["function"]["arguments"])}
            }
            for call in message.get("tool_calls", ())
        ]
    texts = [
        render(name, [QUESTION], tools, prompt=True, **variables),
        render(name, [QUESTION, message], tools, **variables),
    ]
    if None in texts:
        return None
    prompt, turn = (text.rpartition(QUESTION["content"])[2] for text in texts)
    if name == COMMAND_R:  # It adds an instruction to every conversation.
        return turn.partition("<|CHATBOT_TOKEN|>")[2].partition("<|START_OF_TURN_TOKEN|>")[0]
    if turn.startswith(prompt):
        return turn[len(prompt) :]
    # The prompt opens or closes a block that the template leaves out of a finished turn.
    shared = re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([prompt, turn]))  # noqa: RUF071
    rest = turn[len(shared) :]
    if opened := re.search(r"<([\w:]*think)>\s*\Z", prompt):
        return rest if f"</{opened[1]}>" in rest[:20] else f"</{opened[1]}>{rest}"
    if message.get("tool_calls"):
        return rest
    closers = {"<|START_THINKING|>": "<|END_THINKING|>", "steps:\n": "[BEGIN FINAL RESPONSE]"}
    return next((close for end, close in closers.items() if prompt.endswith(end)), "") + rest
