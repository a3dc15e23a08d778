"""Keeps a library from fetching code as it is imported."""

import importlib
import logging
import sys


def import_bitsandbytes() -> None:
    """Imports bitsandbytes without letting it fetch kernels from the hub, as it does on some CPUs.

    Call this before transformers or PEFT imports it.
    """
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # else it warns at every matmul
    others = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]  # makes its import fail
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if others:
            sys.modules["kernels"] = others
