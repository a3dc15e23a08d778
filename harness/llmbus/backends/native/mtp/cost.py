"""Estimates what the MTP layer's drafts cost, from the bytes that a step reads."""

from collections import Counter
from collections.abc import Iterable

from llmbus.backends.native.packing import Packer
from llmbus.backends.native.spec import ExpertsSpec, LayerSpec, LinearSpec, ModelSpec
from llmbus.engine.mtp_pacing import MtpCost

# A row's arithmetic, as a share of the time that reading the weights takes.
_ROW_ON_CPU, _ROW_ON_GPU = 0.1, 0.02
# A GPU could read about this much while Python launches a pass of the layer and waits for it.
_LAUNCH_BYTES = 500 << 20


class StepBytes:
    """The bytes that a step of one stream moves."""

    def __init__(self, spec: ModelSpec, packer: Packer, state: int) -> None:
        """`state` is the size of a recurrent state, which a step reads and writes."""
        sizes = _sizes(packer)
        self.head = sizes[spec.head]
        self._state = state
        self._routed, unread = _expert_bytes(spec.layers, sizes)
        self.total = packer.size - unread - sizes[spec.embedding] + 2 * state

    def mtp_cost(self, layer: LayerSpec, packer: Packer, head: float, *, on_cpu: bool) -> MtpCost:
        """Returns the cost with this MTP layer, and with `head` bytes of the head for a token."""
        drafting = packer.size - _expert_bytes([layer], _sizes(packer))[1] + head
        # A further row mostly chooses other experts, and its state is saved in a slot of its own.
        row = (self._routed + 2 * self._state) / self.total
        if on_cpu:
            return MtpCost(drafting / self.total, row + _ROW_ON_CPU)
        return MtpCost((drafting + _LAUNCH_BYTES) / (self.total + _LAUNCH_BYTES), row + _ROW_ON_GPU)


def _sizes(packer: Packer) -> Counter[LinearSpec]:
    sizes = Counter[LinearSpec]()
    for recipe in packer.recipes:
        sizes[recipe.linear] += recipe.size
    return sizes


def _expert_bytes(layers: Iterable[LayerSpec], sizes: Counter[LinearSpec]) -> tuple[int, int]:
    """Returns the bytes of the experts that a token chooses, and of those that it does not."""
    chosen = others = 0
    for mlp in (layer.mlp for layer in layers):
        if isinstance(mlp, ExpertsSpec):
            one = sizes[mlp.experts[0].gate_up] + sizes[mlp.experts[0].down]
            chosen += one * mlp.router.top_k
            others += one * (len(mlp.experts) - mlp.router.top_k)
    return chosen, others
