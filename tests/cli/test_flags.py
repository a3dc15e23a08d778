import pytest

from llmbus.cli.worker_flags import parse_settings

CHANNELS = ["--redis_in", "a", "--redis_out", "b"]


def test_the_originals_defaults():
    settings = parse_settings(["model", *CHANNELS], {}, as_original=True)
    expected = {
        **{"max_new_tokens": 2048, "temperature": 0.1, "top_k": 40, "top_p": 0.75, "seed": 0},
        **{"repetition_penalty": 1.0, "bot_name": "BOT", "prompt_template": "raw", "queue": None},
        **{"redis_host": "localhost", "redis_port": 6379, "redis_db": 0, "redis_timeout": 0.01},
    }
    assert {name: getattr(settings, name) for name in expected} == expected
    own = parse_settings([], {})
    assert (settings.as_original, own.as_original) == (True, False)
    assert (own.prompt_template, own.queue) == ("auto", "default")
    assert (own.redis_in, own.redis_out) == ("llmbus:in", "llmbus:out")


@pytest.mark.parametrize(
    ("arguments", "channels"),
    [
        (["--queue", "emb"], ("llmbus:emb:in", "llmbus:emb:out")),
        (["--queue", "emb", "--redis_in", "llmbus:in"], ("llmbus:in", "llmbus:emb:out")),
        (["--queue", "default"], ("llmbus:in", "llmbus:out")),
        (["--queue", ""], ("llmbus:in", "llmbus:out")),
    ],
)
def test_each_queue_has_its_own_default_channels(arguments, channels):
    settings = parse_settings(arguments, {})
    assert (settings.redis_in, settings.redis_out) == channels


@pytest.mark.parametrize("joiner", "-_")
def test_every_flag_of_the_original_with_either_joiner(joiner):
    line = """--adapter lora model --torch-dtype bf16 --prompt-template moss_sft --bits 4
        --system-template moss_sft --bot-name my_bot --with-plugins calculate solve
        --stop-words a_b c-d --offload-folder off --max-new-tokens 9 --temperature .5 --top-k 3
        --top-p 1 --repetition-penalty 1.2 --seed -1 --no-history --verbose --redis-host h
        --redis-port=1 --redis-password-env SECRET --redis-db 2 --redis-in i* --redis-out o_x
        --redis-timeout 1e-2"""
    arguments = [f"--{a[2:].replace('-', joiner)}" if a[:2] == "--" else a for a in line.split()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECRET", "007")
        settings = parse_settings(arguments, as_original=True)
    assert (settings.model, settings.adapter, settings.bits) == ("model", ("lora",), 4)
    assert (settings.stop_words, settings.bot_name) == (("a_b", "c-d"), "my_bot")
    assert (settings.temperature, settings.seed, settings.no_history) == (0.5, -1, True)
    assert (settings.redis_address, settings.redis_password) == ("redis://h:1/2", "007")
    assert "007" not in repr(settings)


def test_variables_set_flags_and_the_command_line_wins():
    variables = {
        "LLMBUS_MODEL": "m",
        "LLMBUS_TOP_K": "1",
        "LLMBUS_SEED": "2",
        "LLMBUS_NO_HISTORY": "yes",
        "LLMBUS_VERBOSE": "0",
        "LLMBUS_STOP_WORDS": "'a b' c",
        "LLMBUS_CACHE_MEMORY": "1.5GB",
        "LLMBUS_BITS": "",
        "LLMBUS_SYSTEM": "null",
    }
    settings = parse_settings(["--seed", "3"], variables)
    assert (settings.model, settings.top_k, settings.seed, settings.bits) == ("m", 1, 3, None)
    assert (settings.no_history, settings.verbose, settings.system) == (True, False, "null")
    assert (settings.stop_words, settings.cache_memory) == (("a b", "c"), 1_500_000_000)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["model"], "required: --redis_in, --redis_out"),
        (["model", "--queue", "emb"], "required: --redis_in, --redis_out"),
        (CHANNELS, "required: MODEL"),
        (["m", *CHANNELS, "--bits", "3"], "--bits must be one of 4, 8"),
        (["m", *CHANNELS, "--top-p", "2"], "--top-p must be a number from 0 up to 1"),
        (["m", *CHANNELS, "--cache-memory", "lots"], "not a size"),
        (["m", *CHANNELS, "--system", "a", "--system-template", "sql"], "not both"),
        (["m", *CHANNELS, "--redis_password_env", "NOT_SET_ANYWHERE"], "which is not set"),
        (["m", "--redis_in", "a", "--redis_out", "a"], "must differ"),
    ],
)
def test_a_bad_command_line_says_what_is_wrong(arguments, problem, capsys):
    with pytest.raises(SystemExit) as stopped:
        parse_settings(arguments, {}, as_original=True)
    assert stopped.value.code == 2
    assert problem in capsys.readouterr().err
