"""Finds files on disk or on the Hugging Face hub, and says in one line why a load failed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from llmbus.backends.common.resources import is_out_of_memory
from llmbus.protocol import LlmbusError, LoadError
from llmbus.protocol.values import shorten

log = logging.getLogger(__name__)

LESS_MEMORY = "try --bits 4, --max-memory with --offload-folder, or a smaller model"


def local_folder(source: str, patterns: list[str]) -> Path:
    """Fetches file by file, as transformers does: some mirrors of the hub cannot list a tree."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    names = [name for name in _listed(source) if any(fnmatchcase(name, p) for p in patterns)]
    if not names:  # this finds what an earlier start fetched, or says why there is nothing
        return Path(hub.snapshot_download(source, allow_patterns=patterns))
    revision = hub.resolve_revision(source)
    files = [Path(hub.hf_hub_download(source, name, revision=revision)) for name in names]
    return files[0].parents[names[0].count("/")]


def _listed(repository: str) -> list[str]:
    try:
        return [file.rfilename for file in hub.model_info(repository).siblings or ()]
    except Exception:  # offline or refused, in one of many ways
        return []


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Loaders raise all sorts of exceptions; --verbose shows the traceback."""
    try:
        yield
    except LlmbusError:
        raise
    except Exception as error:
        log.debug("loading %s failed", what, exc_info=True)
        raise LoadError(f"cannot load {what}: {_cause_and_cure(error)}") from None


def _cause_and_cure(error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(link, kinds) for link in chain)

    text = " ".join(str(error).split())
    if caused_by(errors.GatedRepoError):
        return "it is gated; accept its terms on huggingface.co, then set HF_TOKEN"
    if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
        return "no such folder or hub repository; check the name, and set HF_TOKEN if it is private"
    if "trust_remote_code" in text:
        return "it brings its own Python code; if you trust that, pass --trust-remote-code"
    if any(map(is_out_of_memory, chain)):
        return f"there is too little memory; {LESS_MEMORY}"
    if "offload_folder" in text:
        return "its weights do not fit in memory; pass --offload-folder, or try --bits 4"
    if "dispatched on the CPU or the disk" in text:
        return "quantized weights cannot be offloaded; raise --max-memory, or leave out --bits"
    if "Unrecognized configuration class" in text:
        return "it is not a model that generates text from text, or that embeds or classifies it"
    if "does not recognize this architecture" in text:
        return "transformers does not know its architecture; upgrade transformers"
    if caused_by(errors.HfHubHTTPError, errors.LocalEntryNotFoundError):
        return "no such folder, and the hub did not supply it; check the name, HF_TOKEN and network"
    if isinstance(error, KeyError):  # whose text is the key alone
        return f"its files name or need {shorten(text)}, which is unknown; check config.json"
    return shorten(text, 400) or type(error).__name__
