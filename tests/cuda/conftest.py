"""Models on stand-in GPUs."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from llmbus.backends.transformers import weights
from tests.support.stand_in import StandIn


@pytest.fixture
def stand_in(monkeypatch):
    """Makes the machine's GPUs. transformers loads on the CPU, and `places` moves the model."""
    load_weights = weights.load_weights

    def make(places=lambda model: model.to("cuda:0"), **options):
        def load_and_place(settings, loader, config, device, dtype):
            on_cpu = replace(settings, device="cpu")
            return places(load_weights(on_cpu, loader, config, torch.device("cpu"), dtype))

        monkeypatch.setattr(weights, "load_weights", load_and_place)
        return stack.enter_context(StandIn(**options))

    with ExitStack() as stack:
        yield make
