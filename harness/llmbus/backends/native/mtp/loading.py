"""Loads the MTP layer of a decoder's files, if they have one."""

import logging
from dataclasses import replace

import torch

from llmbus.backends.native import hardware, packed_cache
from llmbus.backends.native.builder import DecoderBuilder
from llmbus.backends.native.decoder import FusedDecoder
from llmbus.backends.native.mtp.cost import StepBytes
from llmbus.backends.native.mtp.drafter import FusedMtpDrafter
from llmbus.backends.native.mtp.head import BAND, ShortlistHead, WholeHead
from llmbus.backends.native.mtp.layer import MtpLayer
from llmbus.backends.native.mtp.spec import ModelSpecWithMtp
from llmbus.backends.native.packing import Packer
from llmbus.backends.native.program import DecoderProgram
from llmbus.backends.native.source import DecoderSource, LoadedVectors
from llmbus.kernels.operations import MAX_EXPERTS
from llmbus.model_files.disk_cache import disk_cache
from llmbus.protocol.errors import NotFused
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

_HEAD_SHARE = 0.1  # of a step's bytes: the most that the head may cost a drafted token on a CPU
_FEWEST_BANDS = 192  # A shorter list would miss too many tokens of any language.


def load_mtp(
    settings: ModelSettings, source: DecoderSource, builder: DecoderBuilder, decoder: FusedDecoder
) -> FusedMtpDrafter | None:
    """Returns the drafter, and adds its cache to the decoder's needs.

    The text does not depend on the layer, so a model runs without one that is missing or unfit.
    """
    model = source.spec
    if settings.no_speculation or not isinstance(model, ModelSpecWithMtp):
        return None
    spec, in_place = model.mtp(), decoder.kernels.name not in ("torch", "triton")
    try:
        weights = source.part(spec)
        vectors = LoadedVectors(weights)
        packer = Packer(weights, vectors, builder.precision.of_weights)
        # Free memory has already lost the decoder's bytes, but a limit from --max-memory has not.
        size = packer.size + (builder.packer.size if settings.max_memory else 0)
        hardware.check_room(settings, decoder.device, size, gguf=True)
        if in_place:
            matrices = packed_cache.pack_all(weights, packer, None, disk_cache(settings), "mtp")
        else:
            matrices = packed_cache.pack_on_demand(packer, None)
        one_layer = replace(model, layers=(spec.layer,))
        program = DecoderProgram(one_layer, vectors, builder.precision.cache, builder.context)
        layer = MtpLayer(spec, program, matrices, decoder)
    except (NotFused, ValueError, torch.OutOfMemoryError) as error:
        log.info("no multi-token prediction layer drafts tokens: %s", error)
        return None

    step = StepBytes(model, builder.packer, decoder.needs.state)
    bands, rest = divmod(model.vocabulary, BAND)
    count = max(_FEWEST_BANDS, int(bands * _HEAD_SHARE * step.total / step.head))
    head: WholeHead | ShortlistHead
    if in_place and not rest and count < bands <= MAX_EXPERTS:
        [matrix] = decoder.matrices(model.head)
        head, head_bytes = ShortlistHead(decoder, matrix, count), step.head * count // bands
    else:
        head, head_bytes = WholeHead(decoder), step.head
    cost = step.mtp_cost(spec.layer, packer, head_bytes, on_cpu=decoder.device.type == "cpu")
    decoder.needs.page += layer.page_bytes
    decoder.needs.state += 4 * model.embedding.inputs
    log.info("the model's multi-token prediction layer drafts tokens")
    return FusedMtpDrafter(decoder, layer, head, cost, packer.size)
