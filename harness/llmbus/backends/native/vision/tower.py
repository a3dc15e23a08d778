"""A loaded tower, as the prompter and the image encoder use it. `loading.py` makes one."""

import logging
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from PIL.Image import Image

from llmbus.backends.native.lora import Lora
from llmbus.backends.native.vision.adapters import tower_lora
from llmbus.backends.native.vision.family import Pixels, VisionFamily
from llmbus.backends.native.vision.layers import TowerLayers
from llmbus.engine.jobs import Adapter
from llmbus.execution.image_encoder import Slices
from llmbus.media.pictures import ImageLayout
from llmbus.model_files.adapters.peft_files import PeftAdapter
from llmbus.protocol import RequestError
from llmbus.protocol.errors import NotFused

log = logging.getLogger(__name__)


class FusedTower:
    """A family with its weights. It is the model's `ImageFormat`, and the encoder's `Tower`.

    An adapter that has trained the tower gets a copy of it, into which its updates are merged.
    """

    def __init__(
        self,
        family: VisionFamily,
        pack: Callable[[Lora | None], TowerLayers],
        digest: str,
        size: int,
    ) -> None:
        self.family = family
        self.placeholder, self.token, self.around = family.placeholder, family.token, family.around
        self.digest = digest
        self.size = size  # This counts the bytes of its matrices.
        self._pack = pack
        self._base = self._usual = _Variant("", pack(None))
        self._adapted: WeakKeyDictionary[Adapter, _Variant] = WeakKeyDictionary()

    def adapt(self, adapter: Adapter | None, trained: PeftAdapter) -> None:
        """Makes the tower for the jobs of `adapter`, which is None if `trained` was merged."""
        try:
            lora = tower_lora(trained, self.family)
            variant = _Variant(trained.digest, self._pack(lora)) if lora else self._base
        except NotFused as reason:
            problem = f"its adapter changes the tower in a way that llmbus cannot follow ({reason})"
            log.warning("adapter %s takes no images: %s", trained.source, problem)
            variant = _Variant(problem, None)
        if adapter is None:
            self._usual = variant
        else:
            self._adapted[adapter] = variant

    def variant(self, adapter: Adapter | None) -> str:
        name, layers = self._variant(adapter)
        if layers is None:
            raise RequestError("unsupported", f"{name}; merge the adapter into the model with PEFT")
        return name

    def layout(self, width: int, height: int) -> ImageLayout:
        return self.family.layout(width, height)

    def pixels(self, image: Image, layout: ImageLayout) -> Pixels:
        return self.family.pixels(image, layout)

    def encode(self, pixels: Pixels, layout: ImageLayout, adapter: Adapter | None) -> Slices:
        layers = self._variant(adapter).layers
        assert layers is not None  # `variant` has refused the job otherwise.
        return self.family.encode(layers, pixels, layout)

    def _variant(self, adapter: Adapter | None) -> "_Variant":
        return self._usual if adapter is None else self._adapted.get(adapter, self._base)


class _Variant(NamedTuple):
    name: str  # Without layers, this says why there are none.
    layers: TowerLayers | None
