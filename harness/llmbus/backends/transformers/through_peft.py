"""Adapters that PEFT itself applies, inside the model's own forward."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from llmbus.backends.hub import explained
from llmbus.backends.transformers.lora import SavedAdapter
from llmbus.engine.jobs import Adapter
from llmbus.engine.scheduler import Span
from llmbus.protocol import StartupError


def reads_whole_input(adapter: SavedAdapter) -> bool:
    """Prompt tuning and activated LoRA act on the input as a whole, so no cache can be kept."""
    config = adapter.config
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


class PeftSwitch:
    """Puts adapters into the model and turns one on at a time. Used by the model thread alone."""

    def __init__(self, model: Any) -> None:
        self._base = model
        self.model = model  # the PeftModel around it, once there is an adapter
        self._own_weights = dict(model.named_parameters())
        self._holders: dict[str, weakref.WeakSet[SavedAdapter]] = {}
        self._active: str | None = None

    def changes_base(self, adapter: SavedAdapter) -> bool:
        """Whether loading it overwrites the model's own weights, for every other adapter too."""
        kept_apart = tuple(getattr(adapter.config, "modules_to_save", None) or ())
        for key, weight in adapter.weights.items():
            name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            own = self._own_weights.get(name)
            shared = own is not None and not any(part in name for part in kept_apart)
            if shared and not torch.equal(own.data.cpu(), weight.to(own.dtype)):  # type: ignore[union-attr]
                return True
        return adapter.rewrites_base_at_load or bool(
            getattr(adapter.config, "layer_replication", 0)
        )

    def install(self, adapter: Adapter | None) -> None:
        if not isinstance(adapter, SavedAdapter):
            return
        if adapter.digest not in self._holders:
            with explained(f"adapter {adapter.folder.name}"), torch.inference_mode(False):
                self._load(adapter)
        self._holders.setdefault(adapter.digest, weakref.WeakSet()).add(adapter)
        self._active = ""  # loading may have switched
        for digest in [digest for digest, holders in self._holders.items() if not holders]:
            self.model.delete_adapter(digest)
            del self._holders[digest]

    def each(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        """The spans by adapter, with that adapter on while its spans are out."""
        groups: dict[str | None, list[Span]] = {}
        for span in spans:
            groups.setdefault(span.sequence.holding.root, []).append(span)
        for digest in sorted(groups, key=lambda digest: digest != self._active):
            if digest is None and self._holders:
                with self.model.disable_adapter():
                    yield groups[digest]
                continue
            if digest is not None and digest != self._active:
                self.model.set_adapter(digest, inference_mode=True)
                self._active = digest
            yield groups[digest]

    def _load(self, adapter: SavedAdapter) -> None:
        from peft import PeftModel

        folder, name = str(adapter.folder), adapter.digest
        options = {"adapter_name": name, "strict_adapter_check": "error"}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if self.model is self._base:
                    self.model = PeftModel(self._base, adapter.config, name)
                self.model.load_adapter(folder, **options)
        except (ValueError, RuntimeError) as error:
            if name in getattr(self.model, "peft_config", {}):
                self.model.delete_adapter(name)
            reason = " ".join(str(error).split())[:300]
            problem = f"the weights of adapter {adapter.folder.name} do not match this model"
            raise StartupError(f"{problem}: {reason}") from None
        self.model.eval()
