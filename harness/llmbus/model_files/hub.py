"""Finds files on disk or on the Hugging Face hub, and says in one line why a load failed."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import errors

from llmbus.host_resources import is_out_of_memory
from llmbus.model_files.hub_snapshot import snapshot
from llmbus.protocol import LlmbusError, LoadError
from llmbus.protocol.values import collapse_spaces, shorten

log = logging.getLogger(__name__)

LESS_MEMORY = "try --bits 4, --max-memory with --offload-folder, or a smaller model"


def local_folder(source: str, patterns: list[str], revision: str | None = None) -> Path:
    """Returns a model's folder. From the hub, it first fetches the files that match a pattern."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    found = snapshot(source, revision)
    for name in found.names:
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            found.fetch(name)
    return found.folder


def has_file(source: str, name: str, revision: str | None = None) -> bool:
    """Returns whether a model has a file, without fetching it."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return (folder / name).is_file()
    return name in snapshot(source, revision).names


def pinned(source: str, revision: str | None) -> dict[str, Any]:
    """Returns arguments that keep `from_pretrained` to one commit, and off a hub that is down."""
    if Path(source).expanduser().is_dir():
        return {}
    found = snapshot(source, revision)
    return {"revision": found.commit, "local_files_only": found.offline}


def read_json(source: str, name: str, revision: str | None = None) -> dict[str, Any]:
    """Returns one of a model's JSON files, or an empty dict if the model lacks it."""
    file = local_folder(source, [name], revision) / name
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} is not a JSON object ({error}); copy it again") from None


@contextmanager
def as_load_error(what: str) -> Iterator[None]:
    """Turns any exception from loading `what` into a one-line LoadError with its cure.

    Libraries raise all sorts of exceptions. --verbose still shows the traceback.
    """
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

    text = collapse_spaces(str(error))
    if caused_by(errors.GatedRepoError):
        return "it is gated; accept its terms on huggingface.co, then set HF_TOKEN"
    if caused_by(errors.RevisionNotFoundError):
        return "the hub has no such branch, tag or commit of it; check --revision"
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
        cure = "check the name, any --revision, HF_TOKEN and the network"
        return f"no such folder, and the hub did not supply it ({shorten(text, 200)}); {cure}"
    if isinstance(error, KeyError):  # whose text is the key alone
        return f"its files name or need {shorten(text)}, which is unknown; check config.json"
    return shorten(text, 400) or type(error).__name__
