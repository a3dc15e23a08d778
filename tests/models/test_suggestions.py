"""The sampling defaults and the response template that a model's files hold."""

import json

import gguf
import pytest

from llmbus.model_files import generation_config
from llmbus.protocol import StartupError


def test_a_checkpoint(tmp_path):
    assert generation_config.generation_config(str(tmp_path)) == {}
    assert generation_config.response_template(str(tmp_path)) is None
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6}', "utf-8-sig")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"response_template": {"a": 1}}))
    assert generation_config.generation_config(str(tmp_path)) == {"temperature": 0.6}
    assert generation_config.response_template(str(tmp_path)) == {"a": 1}


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.')
    with pytest.raises(StartupError, match=r"generation_config\.json"):
        generation_config.generation_config(str(tmp_path))


def test_a_gguf_file(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_sampling_temp(0.6)
    writer.add_sampling_top_k(20)
    writer.add_sampling_penalty_repeat(1.05)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    found = generation_config.generation_config(str(tmp_path / "model.gguf"))
    given = {name: value for name, value in found.items() if value is not None}
    assert given == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
