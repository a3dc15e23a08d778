"""Keeps a library from fetching code as it is imported."""

import importlib
import logging
import sys


def import_bitsandbytes() -> None:
    """Ahead of transformers and PEFT: on some CPUs, the import fetches code from the hub."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # else a warning at every product
    others = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes its import fail
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if others:
            sys.modules["kernels"] = others
