"""Applies adapters with PEFT inside the model's own forward, for both runners of this back end."""

import copy
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from llmbus.backends.transformers.placement import input_device
from llmbus.engine.jobs import Adapter
from llmbus.engine.step_batch import Span
from llmbus.model_files.adapters.peft_files import PeftAdapter, name_in_model, why_not_plain_lora
from llmbus.protocol import LoadError
from llmbus.protocol.values import collapse_spaces, shorten


class PeftSwitch:
    """Injects adapters into the model, and activates one of them at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.wrapped: Any = None  # the PeftModel around it, while there is an adapter
        self._own_weights = dict(model.named_parameters(remove_duplicate=False))
        self._own_children = {module: dict(module._modules) for module in model.modules()}
        # The keys are digests, which are also the adapters' names in PEFT. An adapter stays in the
        # model for as long as the registry or a job holds a reference to it.
        self._holders: dict[str, weakref.WeakSet[PeftAdapter]] = {}
        self._refused = weakref.WeakKeyDictionary[PeftAdapter, str]()
        self._active: str | None = None
        self._in_use = threading.RLock()  # a thread that loads an adapter waits for the step to end

    def changes_base(self, adapter: PeftAdapter) -> bool:
        """Returns whether loading the adapter overwrites base weights, which others use too."""
        config = adapter.config
        if adapter.rewrites_base_at_load or getattr(config, "layer_replication", None):
            return True
        kept_apart = getattr(config, "modules_to_save", None) or ()
        for key, weight in adapter.weights.items():
            own = self._own_weights.get(name_in_model(key))
            is_copy = ".original_module." not in key and any(f"{m}." in key for m in kept_apart)
            if own is None or is_copy:
                continue
            if own.is_meta or not torch.equal(own.data.cpu(), weight.to(own.dtype)):
                return True
        return False

    def install(self, adapter: Adapter | None) -> None:
        """Injects an adapter if it is new, and removes those that nothing refers to any more.

        Raises LoadError, and leaves the model as it was, if the adapter cannot run.
        """
        with self._in_use:
            self._install(adapter)

    def _install(self, adapter: Adapter | None) -> None:
        for digest in [digest for digest, holders in self._holders.items() if not holders]:
            self._remove(digest)
        if not isinstance(adapter, PeftAdapter):
            return
        if adapter.digest not in self._holders and adapter not in self._refused:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._add(adapter)
            except Exception as error:
                self._remove(adapter.digest)
                detail = shorten(collapse_spaces(str(error)), 300)
                refusal = error if isinstance(error, LoadError) else adapter.misfit(detail)
                self._refused[adapter] = str(refusal)  # trying again would stall the others
        if adapter in self._refused:
            raise LoadError(self._refused[adapter])
        self._holders.setdefault(adapter.digest, weakref.WeakSet()).add(adapter)

    def by_adapter(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        """Yields the spans grouped by adapter, each group while its adapter is active."""
        groups: dict[str | None, list[Span]] = {}
        for span in spans:
            groups.setdefault(span.adapter.digest if span.adapter else None, []).append(span)
        with self._in_use:
            for digest in sorted(groups, key=lambda digest: digest != self._active):
                if digest != self._active:
                    self._activate(digest)
                yield groups[digest]

    def _activate(self, digest: str | None) -> None:
        # Prompt learning lives in the wrapper alone, and has no layers to switch.
        has_layers = self.wrapped is not None and self.wrapped.base_model is not self._model
        if digest is not None:
            self.wrapped.set_adapter(digest, inference_mode=True)
        if has_layers and digest is None:
            self.wrapped.base_model.disable_adapter_layers()
        elif has_layers and self._active is None:
            self.wrapped.base_model.enable_adapter_layers()
        self._active = digest

    def _add(self, adapter: PeftAdapter) -> None:
        import peft

        offloaded = any(weight.is_meta for weight in self._own_weights.values())
        if offloaded and not adapter.virtual_tokens and (why := why_not_plain_lora(adapter)):
            problem = f"adapter {adapter.source} cannot run on offloaded weights, since {why}"
            raise LoadError(f"{problem}; raise --max-memory, or try --bits 4")
        name, config = adapter.digest, copy.deepcopy(adapter.config)
        if self.wrapped is None:
            seq2seq = self._model.config.is_encoder_decoder
            kind = peft.PeftModelForSeq2SeqLM if seq2seq else peft.PeftModelForCausalLM
            self.wrapped = kind(self._model, config, name)
        elif config.peft_type != self.wrapped.peft_type:
            kinds = f"{config.peft_type.value} beside {self.wrapped.peft_type.value}"
            raise LoadError(f"adapter {adapter.source}: PEFT cannot run {kinds}; use two workers")
        else:
            self.wrapped.add_adapter(name, config)
        self._keep_in_memory(name)
        result = peft.set_peft_model_state_dict(self.wrapped, dict(adapter.weights), name)
        untied = dict(self.wrapped.named_parameters())  # lists a tied weight once
        _check_keys(
            adapter, result.unexpected_keys, [k for k in result.missing_keys if k in untied]
        )
        self.wrapped.eval()
        self._active = None
        self._activate(name)
        self._test_forward()

    def _keep_in_memory(self, name: str) -> None:
        """Allocates adapter weights for offloaded layers, which PEFT leaves on the meta device."""
        for path, module in self._model.named_modules():
            if path.endswith(f".{name}") and any(p.is_meta for p in module.parameters()):
                layer = self._model.get_submodule(path.rsplit(".", 2)[0]).get_base_layer()
                module.to_empty(device=layer._hf_hook.execution_device)

    @torch.inference_mode()
    def _test_forward(self) -> None:
        """Runs two tokens, so that a broken adapter fails its own requests and not a whole step."""
        ids = torch.tensor([[1, 2]], device=input_device(self._model))
        seq2seq = {"decoder_input_ids": ids} if self._model.config.is_encoder_decoder else {}
        # Only prompt learning needs the wrapper, whose keywords remote code may not take.
        model = self.wrapped if self.wrapped.base_model is self._model else self._model
        model(input_ids=ids, use_cache=False, **seq2seq)

    def _remove(self, digest: str) -> None:
        self._holders.pop(digest, None)
        self._active = None
        if self._holders:
            self._activate(next(iter(self._holders)))
            if digest in self.wrapped.peft_config:
                self.wrapped.delete_adapter(digest)
            return
        # Unlike PEFT's `unload`, this also undoes an injection that failed halfway.
        for module, children in self._own_children.items():
            module._modules = dict(children)
        vars(self._model).pop("peft_config", None)
        self.wrapped = None


def _check_keys(adapter: PeftAdapter, unexpected: list[str], missing: list[str]) -> None:
    """Raises if a saved tensor matches nothing in the model, or a needed one is absent.

    PEFT's own strict check is no use: it refuses files that PEFT wrote, which hold some tensors
    twice.
    """
    from peft.peft_model import _filter_expected_adapter_keys

    def as_saved(keys: list[str]) -> list[str]:
        keys = _filter_expected_adapter_keys(keys, adapter.config)
        return [key.replace(f".{adapter.digest}", "") for key in keys]

    unused = as_saved(unexpected)
    used = [weight for key, weight in adapter.weights.items() if key not in unused]
    for key in unused:
        spare = adapter.weights.get(key)
        if spare is None or not any(torch.equal(spare, weight) for weight in used):
            raise adapter.misfit(f"{key} matches nothing")
    if absent := as_saved([key for key in missing if adapter.digest in key]):
        raise adapter.misfit(f"{absent[0]} is absent")
