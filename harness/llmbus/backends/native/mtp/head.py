"""Picks the MTP layer's tokens with the decoder's head, or with a shortlist of it.

The head is a third of a small model's bytes, so reading it whole for each drafted token would cost
most of what drafts gain. A shortlist is made of bands, which are runs of adjacent token ids. Each
stream gets the bands that its own text uses, so no language is left out. A token outside them is
merely not drafted.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from llmbus.backends.native.decoder import FusedDecoder
from llmbus.kernels.formats import Matrix
from llmbus.kernels.interface import ForwardBatch, Instruction, Register
from llmbus.kernels.operations import Experts, Linear

BAND = 256  # tokens
_RECENT_TOKENS = 2048  # of a text, which choose its bands
# A language's tokens lie together, so a token also counts this much for the bands around its own.
_NEIGHBOURS = np.bartlett(35)[1:-1] / 17
# Vocabularies begin with their most frequent tokens. Band n counts as seen this often, over n + 1.
_PRIOR = 32

# It takes the rows of the first few texts, [rows, hidden], and returns their tokens, [rows].
Pick = Callable[[Tensor], Tensor]


class WholeHead:
    """Picks among all tokens, from rows that have the weights of the layer's own norm in them."""

    def __init__(self, decoder: FusedDecoder) -> None:
        self._decoder, final_norm = decoder, decoder.final_norm
        # The head has the decoder's final norm fused in. Dividing by its weights leaves only a
        # positive factor of it, which changes no choice and spares a GPU a second copy.
        self._undo = torch.where(final_norm == 0, 0, 1 / final_norm).to(decoder.device)

    def for_texts(self, texts: Sequence[Sequence[int]]) -> Pick:
        decoder = self._decoder
        return lambda rows: decoder.kernels.linear(decoder.head, rows * self._undo).argmax(1)


class ShortlistHead:
    """Picks among `count` bands for each text. It is for kernels that read weights in place.

    The bands run as the experts of a routed matmul, so nothing is copied when a shortlist changes.
    """

    def __init__(self, decoder: FusedDecoder, head: Matrix, count: int) -> None:
        self._kernels, self._count, self._bands = decoder.kernels, count, head.outputs // BAND
        bands = [
            Linear([replace(head, outputs=BAND, panels=panels)])
            for panels in head.panels.view(self._bands, -1)
        ]
        logits, rows, routing = range(Register.GIVEN, Register.GIVEN + 3)
        matmul = Instruction(self._kernels.prepare(Experts(bands, count)), rows, logits, routing)
        self._program = self._kernels.link([matmul], [count * BAND, head.inputs, 2 * count])

    def for_texts(self, texts: Sequence[Sequence[int]]) -> Pick:
        bands = np.stack([shortlist(text, self._bands, self._count) for text in texts])
        routing = torch.from_numpy(np.tile(bands, 2).astype(np.float32))  # No weight is read.

        def pick(rows: Tensor) -> Tensor:
            given = [torch.empty(len(rows), self._count * BAND), rows, routing[: len(rows)]]
            logits = self._kernels.run(self._program, ForwardBatch([]), given)
            places, within = np.divmod(logits.numpy().argmax(1), BAND)
            return torch.from_numpy(bands[np.arange(len(rows)), places] * BAND + within)

        return pick


def shortlist(text: Sequence[int], bands: int, count: int) -> NDArray[np.int64]:
    """Returns the `count` bands that are most likely to hold the next tokens of a text."""
    seen = np.bincount(np.array(text[-_RECENT_TOKENS:]) // BAND, minlength=bands)
    around = np.convolve(seen, _NEIGHBOURS)[len(_NEIGHBOURS) // 2 :][:bands]
    likelihood = seen + around + _PRIOR / np.arange(1, bands + 1)
    return np.argpartition(-likelihood, count - 1)[:count]
