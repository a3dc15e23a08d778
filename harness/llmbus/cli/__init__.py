"""The `llmbus` command. Each subcommand is a module, imported only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from llmbus.protocol import LlmbusError

_COMMANDS = {
    "demo": "start a private Redis and a worker, and chat",
    "serve": "run a worker",
    "status": "show a queue's workers and backlog",
}
_EXTRAS = {"rdh": "worker", "psutil": "worker", "prometheus_client": "worker", "uvloop": "worker"}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="llmbus",
        usage="llmbus COMMAND [options]",
        description="A language model behind Redis.\n\ncommands:\n"
        + "\n".join(f"  {name:<11}{text}" for name, text in _COMMANDS.items()),
        epilog="`llmbus COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    chosen = parser.parse_args(arguments[:1])
    if chosen.version:
        from importlib.metadata import version

        print("llmbus", version("llmbus"))
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return 2
    module = f"llmbus.cli.{chosen.command}"
    return _run(lambda: importlib.import_module(module).main(arguments[1:]))


def predict_redis() -> int:
    """`llmbus serve` with the original's defaults."""
    module = "llmbus.cli.serve"
    return _run(lambda: importlib.import_module(module).main(sys.argv[1:], as_original=True))


def _run(command: Callable[[], int]) -> int:
    try:
        return command()
    except LlmbusError as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        problem = f"this command needs {error.name}: pip install 'llmbus[{_EXTRAS[error.name]}]'"
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    print(f"llmbus: {problem}", file=sys.stderr)
    return 1
