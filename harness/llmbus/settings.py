"""Every setting of a worker. The command line and its reference are made from these classes."""

import os
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NewType

from msgspec import Meta

from llmbus.protocol.requests import (
    Count,
    Name,
    Positive,
    Probability,
    RepetitionPenalty,
    Seconds,
    Seed,
    StopWord,
    Temperature,
    TopK,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_QUEUE = "default"

Bytes = NewType("Bytes", int)  # The command line takes sizes such as 512MB and 4GiB.
Port = Annotated[int, Meta(ge=1, le=65535)]
KernelName = Literal[
    "auto",
    "avx512bf16",
    "avx512vnni",
    "avx512",
    "avxvnni",
    "avx2",
    "dotprod",
    "portable",
    "triton",
    "torch",
]

MODEL, PROMPTS, SAMPLING, TOOLS = "model", "prompts", "sampling defaults", "tools"
ENGINE, REDIS, OPERATION = "engine", "Redis", "operation"
GROUPS = MODEL, PROMPTS, SAMPLING, TOOLS, ENGINE, REDIS, OPERATION


def from_environment(name: str) -> str | None:
    """Returns the variable LLMBUS_`name`. Docker Compose passes an unset one on as empty."""
    return os.environ.get(f"LLMBUS_{name}") or None


def parse_size(text: str) -> int:
    """Returns the bytes in a size: "512MB" is in powers of 1000, and "4GiB" and "4G" of 1024."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?b?)", text.strip().lower())
    if not found or not float(found[1]):
        raise ValueError(f"{text} is not a size such as 512MB or 4GiB")
    base: int = 1000 if found[3] == "b" else 1024
    return int(float(found[1]) * base ** " kmgt".index(found[2] or " "))


def _flag(group: str, default: Any, text: str, metavar: str | None = None) -> Any:
    """Declares a setting that has a flag, with its group and its text for `--help`."""
    return field(default=default, metadata={"group": group, "help": text, "metavar": metavar})


@dataclass(frozen=True, kw_only=True)
class CapacitySettings:
    """These say how much runs at once, which a back end and the transports must agree on."""

    max_batch: Annotated[int, Meta(ge=1, le=1024)] = _flag(
        ENGINE, 64, "sequences computed together", "N"
    )
    time_slice: Seconds | None = _flag(
        ENGINE, None, "long requests take turns of this length while others wait", "SECONDS"
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings(CapacitySettings):
    """These tell a back end how to load and run the model."""

    model: str = DEFAULT_MODEL
    revision: str | None = _flag(
        MODEL, None, "the hub's branch, tag or commit of the model; unset is main", "NAME"
    )
    backend: Literal["auto", "native", "transformers", "llamacpp", "vllm"] = _flag(
        MODEL, "auto", "auto is native where it can be, else llamacpp for GGUF, else transformers"
    )
    task: Literal["auto", "generate", "embed"] = _flag(
        MODEL, "auto", "auto reads from the checkpoint whether it generates, embeds or classifies"
    )
    torch_dtype: Literal["fp16", "bf16", "fp32", "auto"] | None = _flag(
        MODEL,
        None,
        "auto is the checkpoint's; unset is fp16 or bf16 on CUDA, the best fit on a CPU",
    )
    bits: Literal[4, 8] | None = _flag(MODEL, None, "quantize on loading")
    quantizer: Literal["auto", "native", "bitsandbytes"] = _flag(
        MODEL, "auto", "for --bits; auto is native where the fused decoder runs on a CPU"
    )
    device: str = _flag(
        MODEL, "auto", "cpu, cuda, cuda:N, or auto: the freest GPU, or all if the model needs them"
    )
    max_memory: tuple[str, ...] = _flag(
        MODEL, (), "memory for weights: one size for each GPU, or 0=20GiB cpu=64GiB", "SIZE"
    )
    offload_folder: str | None = _flag(MODEL, None, "where weights that fit nowhere go", "DIR")
    weight_cache: str | None = _flag(
        MODEL, None, "keeps packed weights; unset is ~/.cache/llmbus/weights", "DIR"
    )
    weight_cache_size: Bytes = _flag(MODEL, 32 << 30, "the most that it holds", "SIZE")
    no_weight_cache: bool = _flag(MODEL, False, "pack the weights in memory, at every start")
    trust_remote_code: bool = _flag(MODEL, False, "let the model's own Python code run")
    mmproj: str | None = _flag(
        MODEL, None, "a GGUF model's vision tower, where it is not found beside the model", "FILE"
    )
    max_image_tokens: Positive | None = _flag(
        MODEL, None, "an image is scaled or split to fit; unset is the model's own limit", "N"
    )
    adapter: tuple[str, ...] = _flag(
        MODEL, (), "PEFT or GGUF LoRA: PATH is the default, NAME=PATH is chosen by request", "PATH"
    )
    adapter_dir: str | None = _flag(
        MODEL, None, "a folder of adapters, each loaded when a request names it", "DIR"
    )

    max_context: Annotated[int, Meta(ge=8, le=2**24)] | None = _flag(
        ENGINE, None, "tokens of prompt and reply; unset is the model's", "N"
    )
    cache_memory: Bytes | None = _flag(
        ENGINE, None, "the most memory for keys, values and states; unset fits the machine", "SIZE"
    )
    no_speculation: bool = _flag(ENGINE, False, "never verify guessed or forced tokens")
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = _flag(
        ENGINE, None, "unset is the cores that the container may use", "N"
    )
    kernels: KernelName = _flag(
        ENGINE, "auto", "for the fused decoder: an instruction set of the CPU, triton or torch"
    )
    gpu_layers: Annotated[int, Meta(ge=0, le=10_000)] | None = _flag(
        ENGINE, None, "layers that llama.cpp keeps on the GPU; unset is all", "N"
    )
    engine_args: str | None = _flag(
        ENGINE, None, "vLLM's own flags, as in --engine-args='--tensor-parallel-size 2'", "FLAGS"
    )
    logits_processors: tuple[str, ...] = _flag(
        SAMPLING, (), "functions that edit the logits of every step", "MODULE:FUNCTION"
    )

    @property
    def insists_on_fused(self) -> bool:
        """Returns whether a flag asks for the fused decoder, which rules out any fallback."""
        named_kernels = self.kernels not in ("auto", "torch")
        return named_kernels or "native" in (self.backend, self.quantizer)


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """These say how prompts are written, and how replies are sampled and parsed."""

    # These are the names of the settings that a flag or an environment variable gave.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    as_original: bool = False  # This is true if the worker was started as predict_redis.py.
    prompt_template: str = _flag(
        PROMPTS, "auto", "a named format, raw, or auto for the model's own", "NAME"
    )
    system: str | None = _flag(PROMPTS, None, "the system text", "TEXT")
    system_template: str | None = _flag(PROMPTS, None, "a named system text", "NAME")
    bot_name: str = _flag(PROMPTS, "BOT", "the name that templates give the model", "NAME")
    templates_from: str | None = _flag(
        PROMPTS, None, "more templates: a TOML file, or XTuner's templates.py", "FILE"
    )
    stop_words: tuple[StopWord, ...] = _flag(PROMPTS, (), "text that ends every reply", "WORD")
    keep_stop_words: bool = _flag(PROMPTS, False, "leave the stop word or end marker in text")
    reasoning: Literal["separate", "inline"] = _flag(
        PROMPTS, "separate", "inline leaves a model's thinking in text"
    )
    chat_template_kwargs: str | None = _flag(
        PROMPTS, None, "variables for the model's template, as an object", "JSON"
    )
    truncate: Literal["auto", "oldest", "middle", "error"] | None = _flag(
        PROMPTS, None, "how to cut input that does not fit; unset cuts only a history's old turns"
    )
    no_history: bool = _flag(PROMPTS, False, "leave history and turns out of replies")

    generation_config: Literal["auto", "model", "flags"] = _flag(
        SAMPLING, "auto", "whose defaults apply; auto is the model's if it thinks"
    )
    max_new_tokens: Positive = _flag(SAMPLING, 2048, "the longest reply", "N")
    temperature: Temperature = _flag(SAMPLING, 0.1, "0 is greedy", "T")
    top_k: TopK = _flag(
        SAMPLING, 40, "0 is all tokens. Unset, it goes with the default temperature only", "K"
    )
    top_p: Probability = _flag(SAMPLING, 0.75, "1 is all tokens. Likewise", "P")
    repetition_penalty: RepetitionPenalty = _flag(SAMPLING, 1.0, "1 is none", "X")
    seed: Seed = _flag(SAMPLING, 0, "the source of seeds for requests that bring none", "N")

    tool_dialect: Literal["auto", "json", "llama3", "mistral", "moss"] = _flag(
        TOOLS, "auto", "how the model writes calls; auto reads it from the template"
    )
    max_tool_rounds: Positive = _flag(TOOLS, 5, "rounds of calls in one reply", "N")


@dataclass(frozen=True, kw_only=True)
class ToolSettings:
    """These say which plugins run, and within what limits."""

    with_plugins: tuple[str, ...] = _flag(
        TOOLS, (), "calculate, solve, search, an installed plugin or module:function", "NAME"
    )
    tool_timeout: Seconds = _flag(TOOLS, 10.0, "for one call", "SECONDS")
    tool_memory: Bytes = _flag(TOOLS, 1 << 30, "for one tool process", "SIZE")


@dataclass(frozen=True, kw_only=True)
class RedisSettings(CapacitySettings):
    """These tell the transports how to reach Redis and how to use it."""

    # These seven are the flags of rdh (redis-docker-harness), whose own parser declares them.
    redis_host: str = "localhost"
    redis_port: Port = 6379
    redis_db: Count = 0
    redis_password: str | None = field(default=None, repr=False)
    redis_in: str = "llmbus:in"
    redis_out: str = "llmbus:out"
    redis_timeout: float = 0.01
    redis_url: str | None = _flag(
        REDIS, None, "in place of host, port and db: TLS, a socket, Sentinel or Cluster", "URL"
    )
    queue: str | None = _flag(REDIS, DEFAULT_QUEUE, 'the durable queue; "" is none', "NAME")
    message_format: Literal["json", "plain"] = _flag(
        REDIS, "json", 'plain answers a published {"prompt"} or {"text"} with bare text or a label'
    )
    image_prompt: str | None = _flag(
        REDIS, None, "with plain messages: what to ask of one that is an image's bytes", "TEXT"
    )
    lease: Annotated[float, Meta(ge=0.5, le=3600)] = _flag(
        REDIS, 10.0, "how long a silent worker keeps its requests", "SECONDS"
    )
    reply_ttl: Positive = _flag(REDIS, 86_400, "how long the queue keeps a reply", "SECONDS")
    max_deliveries: Annotated[int, Meta(ge=3, le=100)] = _flag(
        REDIS, 5, "workers that may die on a request before it is failed", "N"
    )

    allow_eviction: bool = _flag(REDIS, False, "serve a queue on a Redis that may evict its keys")
    max_waiting: Positive = _flag(OPERATION, 100_000, "requests that may wait", "N")
    max_waiting_bytes: Bytes = _flag(OPERATION, 256 << 20, "their total size", "SIZE")

    @property
    def redis_address(self) -> str:
        host = f"[{self.redis_host}]" if ":" in self.redis_host else self.redis_host
        return self.redis_url or f"redis://{host}:{self.redis_port}/{self.redis_db}"


@dataclass(frozen=True, kw_only=True)
class Settings(RedisSettings, ToolSettings, TextSettings, ModelSettings):
    """All the settings of a worker.

    Each part of a worker takes only the base class that it needs.
    """

    served_model_name: Name | None = _flag(
        MODEL, None, "the name that the queue, replies and the gateway use", "NAME"
    )
    drain_timeout: Annotated[float, Meta(ge=0, le=86_400)] = _flag(
        OPERATION, 25.0, "on SIGTERM, for requests that no other worker can finish", "SECONDS"
    )
    step_timeout: Seconds = _flag(OPERATION, 300.0, "a longer step is a hung model", "SECONDS")
    metrics_port: Port | None = _flag(OPERATION, None, "serves /metrics, /live and /ready", "PORT")
    metrics_host: str = _flag(OPERATION, "127.0.0.1", "the address for --metrics-port", "HOST")
    log_format: Literal["text", "json"] = _flag(OPERATION, "text", "one line an event either way")
    verbose: bool = _flag(OPERATION, False, "also log prompts and replies")

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model
