"""Checks a PEFT LoRA, and makes the `LoRARequest` by which vLLM loads it."""

import json
import shutil
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from vllm.lora.request import LoRARequest

from llmbus.model_files.adapters.registry import digest_of
from llmbus.model_files.hub import as_load_error, local_folder
from llmbus.protocol import LoadError

_numbers = count(1)


class LoraFolder:
    """A private copy of a LoRA's files.

    vLLM may read them in any step, and dies if they are gone.
    """

    def __init__(self, source: str | Path) -> None:
        self.source = source
        self.installed = False
        self._copy = tempfile.TemporaryDirectory(prefix="llmbus-lora-")
        folder = Path(self._copy.name)
        with as_load_error(f"adapter {source}"):
            for path in local_folder(str(source), ["adapter_*"]).glob("adapter_*"):
                shutil.copyfile(path, folder / path.name)
            if not (folder / "adapter_config.json").is_file():
                raise LoadError(f"adapter {source} has no adapter_config.json")
            config = json.loads((folder / "adapter_config.json").read_bytes())
            if config.get("peft_type") != "LORA" or any(
                config.get(option) for option in ("rank_pattern", "alpha_pattern")
            ):
                # vLLM would load the patterns' weights and scale them wrongly.
                cure = "use the transformers back end"
                raise LoadError(f"adapter {source} is not a LoRA of one rank and scale; {cure}")
            self.rank = int(config["r"])
            _check_whole(folder, self.rank)
        self.digest = digest_of(folder.iterdir())
        # The name is the key of vLLM's prefix cache, and the number that of its weight cache.
        self.request = LoRARequest(self.digest, next(_numbers), str(folder))


def _check_whole(folder: Path, rank: int) -> None:
    """Refuses weights that are cut short or do not match the config.

    vLLM reads them only when a request needs them, by when the older weights would be gone.
    """
    file = folder / "adapter_model.safetensors"
    if not file.is_file():
        torch.load(folder / "adapter_model.bin", "cpu", weights_only=True)
        return
    tensors: Any = safe_open(file, "pt")  # which refuses a file that is cut short
    with tensors:
        halves = (key for key in tensors.offset_keys() if ".lora_A." in key)
        plain = (key for key in halves if ".experts." not in key)  # a stack has a rank for each
        if any(tensors.get_slice(key).get_shape()[0] != rank for key in plain):
            raise ValueError("its config and its weights disagree about the rank; copy both again")
