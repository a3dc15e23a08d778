"""A worker whose model thinks, asks for Oslo's weather if it has that tool, and reports it."""

import sys

from llmbus.cli.serve import main
from tests.support.actors import acting

CLOSED = "\n</think>\n\n"


def call(name, **arguments):
    given = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"


def script(prompt):
    said = prompt.rpartition("<|im_start|>user:\n")[2].partition("<|im_end|>")[0]
    if "<|im_start|>tool:" in prompt:
        result = prompt.rpartition("<|im_start|>tool:\n")[2].partition("<|im_end|>")[0]
        answer = f"It is {result}."
    else:
        answer = call("weather", city="Oslo") if '"weather"' in prompt else said
    _, has_thought, written = prompt.rpartition("<|im_start|>assistant")[2].partition("</think>")
    # A strict call is begun for the model.
    return answer.removeprefix(written.lstrip()) if has_thought else f"Let me see.{CLOSED}{answer}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], load=acting(script)))
