"""Starts vLLM's engine from our settings and `--engine-args`."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from vllm import EngineArgs, LLMEngine
from vllm.utils.argparse_utils import FlexibleArgumentParser

from llmbus.backends.interface import Model
from llmbus.backends.vllm.backend import VllmBackend
from llmbus.backends.vllm.lora import LoraFolder
from llmbus.grammars.masks import GrammarCompiler
from llmbus.host_resources import thread_count
from llmbus.model_files import generation_config
from llmbus.model_files.adapters.registry import BASE, Adapters, named_sources
from llmbus.model_files.generation_config import end_ids
from llmbus.model_files.gguf.paths import find_gguf, is_gguf, is_on_disk
from llmbus.model_files.hub import as_load_error
from llmbus.model_files.hub_snapshot import snapshot
from llmbus.model_files.tokenizer.from_transformers import EosIds, HfTokenizer
from llmbus.model_files.tokenizer.loading import read_auto_tokenizer, read_tokenizer
from llmbus.protocol import LoadError
from llmbus.settings import ModelSettings

_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_MOST_LOGPROBS = 256  # beam search asks for twice its width
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)
_LORA_RANK_FOR_FOLDER = 64
_LORAS_IN_A_BATCH = 4


def load(settings: ModelSettings) -> Model:
    torch.set_num_threads(thread_count(settings))
    loras = {name: LoraFolder(source) for name, source in named_sources(settings).items()}
    with as_load_error(settings.model):
        engine = LLMEngine.from_engine_args(engine_arguments(settings, loras))
        config = engine.model_config
        tokenizer = _load_tokenizer(config)
        stated_ends = config.try_get_generation_config().get("eos_token_id")
        suppressed_ids = _suppressed_ids(settings, tokenizer.size)
    backend = VllmBackend(engine, tokenizer)
    for lora in loras.values():
        backend.install(lora)
    return Model(
        backend=backend,
        tokenizer=tokenizer,
        context=config.max_model_len,
        adapters=Adapters({None: None, BASE: None, **loras}, settings.adapter_dir, LoraFolder),
        compile=GrammarCompiler(tokenizer.for_constraints),
        facts={
            "backend": "vllm",
            "dtype": str(config.dtype).removeprefix("torch."),
            "device": engine.vllm_config.device_config.device_type,
        },
        suppressed_ids=suppressed_ids,
        auto_tokenizer=partial(_auto_tokenizer, config, stated_ends),
    )


def engine_arguments(settings: ModelSettings, loras: Mapping[str | None, LoraFolder]) -> Any:
    """Builds vLLM's `EngineArgs`. What `--engine-args` says wins over what our flags imply."""
    ours = {
        **_model_arguments(settings),
        "dtype": _DTYPES.get(settings.torch_dtype or "auto"),
        "trust_remote_code": settings.trust_remote_code,
        "max_model_len": settings.max_context,
        "max_num_seqs": settings.max_batch,
        "kv_cache_memory_bytes": settings.cache_memory,
        "max_logprobs": _MOST_LOGPROBS,
        "scheduling_policy": "priority",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if loras or settings.adapter_dir:
        ranks = [lora.rank for lora in loras.values()]
        rank = max([*ranks, _LORA_RANK_FOR_FOLDER if settings.adapter_dir else 0])
        ours |= {
            "enable_lora": True,
            "max_loras": _LORAS_IN_A_BATCH if settings.adapter_dir else len(loras),
            "max_lora_rank": next((r for r in _LORA_RANKS if r >= rank), _LORA_RANKS[-1]),
        }

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.set_defaults(**{name: value for name, value in ours.items() if value is not None})
    parser.error = _refuse
    try:
        words = shlex.split(settings.engine_args or "")
    except ValueError as error:
        _refuse(str(error))
    arguments = EngineArgs.from_cli_args(parser.parse_args(words))
    # Constraints are written for llguidance, and scores are the model's own on every back end.
    arguments.structured_outputs_config.backend = "guidance"
    if arguments.logprobs_mode != "raw_logprobs":
        _refuse("replies promise the model's own log-probabilities; leave --logprobs-mode out")
    return arguments


def _refuse(problem: str) -> NoReturn:
    raise LoadError(f"--engine-args: {problem}")


def _model_arguments(settings: ModelSettings) -> dict[str, Any]:
    """Pins the model to a commit, or to its cached folder if the hub is down.

    vLLM asks the hub by itself, and might otherwise load other files than the worker reads.
    """
    if is_on_disk(settings.model) or is_gguf(settings.model):
        return {"model": settings.model, "revision": settings.revision}
    found = snapshot(settings.model, settings.revision)
    if found.offline:
        return {"model": str(found.folder)}
    return {"model": settings.model, "revision": found.commit}


def _suppressed_ids(settings: ModelSettings, size: int) -> frozenset[int]:
    if is_gguf(settings.model):
        return generation_config.suppressed_in_gguf(
            find_gguf(settings.model, settings.revision), size
        )
    return generation_config.suppressed_in_checkpoint(settings.model, settings.revision, size)


def _load_tokenizer(config: Any) -> HfTokenizer:
    """Loads a second copy of the tokenizer, since our threads use it while vLLM uses its own."""
    tokenizer = _read(read_tokenizer, config)
    ends = end_ids(config.try_get_generation_config(), config.hf_config.to_dict(), tokenizer)
    return HfTokenizer(tokenizer, ends, config.get_vocab_size())


def _auto_tokenizer(config: Any, eos_ids: EosIds) -> HfTokenizer:
    with as_load_error(f"the tokenizer of {config.model}"):
        return HfTokenizer(_read(read_auto_tokenizer, config), eos_ids, config.get_vocab_size())


def _read(read: Callable[..., Any], config: Any) -> Any:
    return read(
        config.tokenizer,
        revision=config.tokenizer_revision,
        trust_remote_code=config.trust_remote_code,
    )
