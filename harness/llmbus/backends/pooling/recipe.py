"""Reads from a checkpoint's sentence-transformers files whether and how it embeds or classifies."""

import logging
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Struct

from llmbus.model_files.gguf.paths import is_gguf
from llmbus.model_files.hub import as_load_error, local_folder
from llmbus.protocol import LoadError
from llmbus.protocol.requests import Positive
from llmbus.protocol.values import shorten
from llmbus.settings import ModelSettings

log = logging.getLogger(__name__)

T = TypeVar("T")
# Pooling modes, in the order in which their vectors are joined when a model has several.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_ENCODER = re.compile(r"((distil|modern|camem|al)?bert|(xlm-)?roberta|mpnet|electra|deberta(-v2)?)")
_FILES = ["modules.json", "*sentence*.json", "config.json"]


class RecipeModule(NamedTuple):
    """A sentence-transformers module, such as Dense or Normalize, and the folder of its files."""

    kind: str
    folder: Path


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a checkpoint turns texts into vectors: its pooling, later modules and text options."""

    model: str  # the folder or repository of the transformer
    classifies: bool = False
    modes: tuple[Mode, ...] = ("mean",)
    pools_prompt: bool = True
    modules: tuple[RecipeModule, ...] = ()
    normalizes: bool = False
    dimensions: int | None = None  # unless a request says
    max_tokens: int | None = None
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""


class _Config(Struct):
    model_type: Any = None
    architectures: Any = None
    is_decoder: Any = None


class _Listed(Struct):
    type: str
    path: str = ""


class _Transformer(Struct):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    # With any of these, sentence-transformers would compute something else.
    config_args: Any = None
    config_kwargs: Any = None
    processing_kwargs: Any = None


class _Prompts(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None


class _Pooling(Struct):
    pooling_mode: Mode | tuple[Mode, ...] = ()
    include_prompt: bool = True


def find_recipe(settings: ModelSettings) -> Recipe | None:
    """Returns the recipe of a model that embeds or classifies, or None for one that generates."""
    others = settings.backend in ("llamacpp", "vllm") or settings.gpu_layers is not None
    if others or is_gguf(settings.model):
        if settings.task == "embed":
            raise LoadError("--task embed takes no GGUF file, and neither llama.cpp nor vLLM")
        return None
    if settings.task == "generate":
        return None
    with as_load_error(settings.model):
        folder = local_folder(settings.model, _FILES, settings.revision)
        try:
            config = read_struct(folder / "config.json", _Config)
        except ValueError:
            return None  # the back end that loads the model reports the error
        classifies = "ForSequenceClassification" in str(config.architectures)
        if classifies and settings.task == "auto":
            return _with_text_options(Recipe(model=settings.model, classifies=True), folder, folder)
        if (folder / "modules.json").is_file():
            return _from_modules(settings, folder)
    if _ENCODER.fullmatch(str(config.model_type)) and not config.is_decoder:
        cure = "if it has one on the hub, fetch that too"
        log.warning("%s has no modules.json, so its tokens are averaged; %s", settings.model, cure)
        return Recipe(model=settings.model)
    return Recipe(model=settings.model, modes=("lasttoken",)) if settings.task == "embed" else None


def read_struct(file: Path, shape: type[T]) -> T:
    """Parses a JSON file as `shape`. A missing file counts as an empty object."""
    try:
        text = file.read_text("utf-8-sig") if file.is_file() else "{}"
        return msgspec.json.decode(text, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file.parent.name}/{file.name} cannot be read ({error})") from None


def _from_modules(settings: ModelSettings, folder: Path) -> Recipe:
    model = settings.model
    listed = read_struct(folder / "modules.json", list[_Listed])
    for each in listed:
        if not (each.type.startswith("sentence_transformers.") and re.fullmatch(r"\w*", each.path)):
            raise ValueError(f"llmbus cannot run its module {shorten(each.type)}")
    modules = [RecipeModule(each.type.rpartition(".")[2], folder / each.path) for each in listed]
    if [module.kind for module in modules[:2]] != ["Transformer", "Pooling"]:
        kinds = shorten(", ".join(module.kind for module in modules), 200)
        raise ValueError(f"its modules are {kinds}, and llmbus needs a Transformer, then a Pooling")
    local_folder(model, [f"{each.path}/*" for each in listed if each.path], settings.revision)

    transformer, pooling, *later = (module for module in modules if module.kind != "Dropout")
    if normalizes := bool(later and later[-1].kind == "Normalize"):
        later.pop()  # a request may cut the vector first, or leave this out
    modes, pools_prompt = _pooling(pooling.folder / "config.json")
    recipe = Recipe(
        model=model if transformer.folder == folder else str(transformer.folder),
        modes=modes,
        pools_prompt=pools_prompt,
        modules=tuple(later),
        normalizes=normalizes,
    )
    return _with_text_options(recipe, folder, transformer.folder)


def _pooling(file: Path) -> tuple[tuple[Mode, ...], bool]:
    """Returns a Pooling module's modes, and whether the prompt's tokens are pooled too."""
    if not file.is_file():
        raise ValueError(f"it lacks {file.parent.name}/{file.name}; copy its folders too")
    config, fields = read_struct(file, _Pooling), read_struct(file, dict[str, Any])
    modes = (config.pooling_mode,) if isinstance(config.pooling_mode, str) else config.pooling_mode
    # Older files have a boolean field for each mode.
    on = [name.removeprefix("pooling_mode_") for name, value in fields.items() if value is True]
    flagged = [m for m in get_args(Mode) if {m, f"{m}_token", f"{m}_tokens"}.intersection(on)]
    return modes or tuple(flagged) or ("mean",), config.include_prompt


def _with_text_options(recipe: Recipe, folder: Path, transformer: Path) -> Recipe:
    """Adds the length limit, lowercasing and named prompts that the checkpoint's files state."""
    older = transformer.glob("sentence_*_config.json")  # named after the architecture
    options = read_struct(
        min(older, default=transformer / "sentence_bert_config.json"), _Transformer
    )
    if options.config_args or options.config_kwargs or options.processing_kwargs:
        raise ValueError(
            "its sentence_bert_config.json changes the config or the tokenizer's calls"
        )
    if "message" in options.modality_config:
        raise ValueError("it puts each text into a chat template, and llmbus reads them bare")
    named = read_struct(folder / "config_sentence_transformers.json", _Prompts)
    prompts = {name: text or "" for name, text in named.prompts.items()}
    return replace(
        recipe,
        max_tokens=options.max_seq_length,
        lowercases=options.do_lower_case,
        prompts=prompts,
        dimensions=named.truncate_dim,
        default_prompt=prompts.get(named.default_prompt_name or "", ""),
    )
