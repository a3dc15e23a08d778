"""The `llmbus` command. Each subcommand is a module, imported only when it runs.

To add one, write a module here with `main(arguments) -> int`, and list it in `_GROUPS`.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from llmbus.protocol import LlmbusError

_GROUPS = {
    "start here": {
        "demo": "start a private Redis and a worker, and chat",
        "up": "start Redis and the gateway, and load several models as they are needed",
    },
    "use a model": {
        "chat": "hold a conversation",
        "ask": "ask once, with pipes in and out",
        "batch": "answer every row of a file, or every image and page in a folder",
    },
    "run a service": {
        "serve": "run a worker",
        "gateway": "serve OpenAI's and Anthropic's HTTP APIs, and a chat page",
        "status": "show each queue's workers and backlog",
        "purge": "cancel a queue's waiting requests",
        "dead": "list, retry or drop the requests on which workers died",
        "templates": "list the prompt formats, or show a conversation's exact prompt",
    },
}
_COMMANDS = [name for group in _GROUPS.values() for name in group]
_EPILOG = """\
examples:
  llmbus demo
  llmbus up HuggingFaceTB/SmolLM2-360M-Instruct sentence-transformers/all-MiniLM-L6-v2
  llmbus serve HuggingFaceTB/SmolLM2-360M-Instruct
  git diff | llmbus ask "Write a commit message for this"

`llmbus COMMAND --help` describes a command."""
_EXTRAS = dict.fromkeys(["rdh", "psutil", "uvloop"], "worker")
_EXTRAS |= dict.fromkeys(["prometheus_client", "starlette", "uvicorn"], "gateway")
_POSIX_ONLY = ("demo", "serve", "up")
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="llmbus",
        usage="llmbus COMMAND [options]",
        description="A language model behind Redis."
        + "".join(
            f"\n\n{title}:" + "".join(f"\n  {name:<11}{text}" for name, text in group.items())
            for title, group in _GROUPS.items()
        ),
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "command", choices=_COMMANDS, nargs="?", metavar="COMMAND", help=argparse.SUPPRESS
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    chosen = parser.parse_args(arguments[:1])
    if chosen.version:
        from importlib.metadata import version

        print("llmbus", version("llmbus"))
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return 2
    return _run(lambda: _load(chosen.command).main(arguments[1:]))


def predict_redis() -> int:
    """Runs `llmbus serve` with the defaults of the original `predict_redis.py` script."""
    return _run(lambda: _load("serve").main(sys.argv[1:], as_original=True))


def _load(command: str) -> ModuleType:
    if command in _POSIX_ONLY and sys.platform.startswith("win"):
        cure = "run it in WSL or Docker; the other commands work here"
        raise LlmbusError(f"{command} starts a worker, which does not run on Windows: {cure}")
    return importlib.import_module(f"llmbus.cli.{command}")


def _run(command: Callable[[], int]) -> int:
    """Runs a command, and turns each expected failure into one line and an exit status."""
    try:
        return command()
    except LlmbusError as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        cure = f"pip install '.[{_EXTRAS[error.name]}]' in the llmbus checkout"
        problem = f"this command needs {error.name}: {cure}"
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    print(f"llmbus: {problem}", file=sys.stderr)
    return 1
