"""A GGUF model's tower, in the mmproj file that llama.cpp's own converter wrote."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from llmbus.backends.choose import load_model
from llmbus.protocol import LoadError
from tests.backends.prepare import convert
from tests.support import vision
from tests.support.models import load
from tests.support.vision import asks, picture

ASKED = [asks(picture(130, 47), "What is this?"), asks("A", picture(31, 90, 1), picture(64, 64))]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("idefics3"), tmp_path_factory.mktemp("gguf")
    processor = vision.save_idefics3(source)
    # A GGUF file's tokenizer must have a merge. This one takes the id of a byte that no text has.
    written = json.loads((file := source / "tokenizer.json").read_text())
    written["model"]["vocab"]["ĀĀ"] = written["model"]["vocab"].pop("ÿ")
    written["model"]["merges"] = [["Ā", "Ā"]]
    file.write_text(json.dumps(written))
    program = Path(__file__).with_name("any_tokenizer.py")
    convert("hf", source, "f32", folder / "seer.gguf", program=program)
    convert("hf", source, "f32", folder / "mmproj-seer.gguf", "--mmproj")
    return SimpleNamespace(folder=folder, processor=processor, model=vision.reference_model(source))


def test_the_tower_beside_a_file_gives_the_tokens_of_transformers(start, tiny):
    flags = tiny.folder / "seer.gguf", "--torch-dtype", "fp32"
    vision.assert_like_transformers(
        start(*flags, load=load_model), tiny.model, tiny.processor, ASKED
    )


def test_a_tower_elsewhere_is_named_by_the_flag(tiny, tmp_path):
    alone = shutil.copy(tiny.folder / "seer.gguf", tmp_path)
    assert load(alone).vision is None
    assert load(alone, mmproj=str(tiny.folder / "mmproj-seer.gguf")).vision
    for wrong, problem in (alone, "is not a tower"), (tmp_path / "none.gguf", "there is no file"):
        with pytest.raises(LoadError, match=problem):
            load(alone, mmproj=str(wrong))
