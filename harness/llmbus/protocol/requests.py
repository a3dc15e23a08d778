"""A request's fields, with the range of each."""

import json
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

MAX_MESSAGE_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_FIELDS = 1000
MAX_CONTAINERS = 100_000
MAX_STRINGS = 500_000
MAX_ID_LENGTH = 256
MAX_VARIABLES_BYTES = 256 << 10
MAX_INPUTS = 8192
MAX_OUTPUTS = 32
MAX_SECONDS = 10**7
BACKGROUND = -1000  # at this priority or below, work keeps out of the way of all other
NO_SUCH_TOOL = "there is no such tool"

Name = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Temperature = Annotated[float, Meta(ge=0, le=1000)]
TopK = Annotated[int, Meta(ge=-1, le=10**9)]  # 0 is off; so is -1, as other servers spell it
Probability = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
StopWord = Annotated[str, Meta(min_length=1, max_length=256)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Width = Annotated[int, Meta(ge=1, le=MAX_OUTPUTS)]
Texts = Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1, max_length=1024)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ConstraintKind = Literal["json_schema", "regex", "grammar"]
Inputs = Meta(min_length=1, max_length=MAX_INPUTS)
Truncate = Literal["auto", "oldest", "middle", "documents", "error"]
Retrieval = Literal["embed", "rerank", "classify"]
Task = Literal["generate", "score", "tokenize"] | Retrieval

# The fields of each op that reads texts and writes none. To any other request they are unknown.
RETRIEVAL_FIELDS = {
    "embed": ("input", "dimensions", "normalize", "prompt_name", "encoding_format"),
    "rerank": ("query", "documents", "top_n", "normalize"),
    "classify": ("input", "top_n", "normalize"),
}


class ContentPart(Struct):
    type: str = "text"
    text: str = ""


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None  # replies hold a JSON string, as OpenAI's do


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[ContentPart | str] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    # Its other names. Some clients put objects there, which no template reads.
    reasoning: Any = None
    thinking: Any = None


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,64}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class ToolOutcome(Struct, omit_defaults=True):
    """What came of a call: any JSON value, or an error."""

    value: Any = None
    error: str | None = None

    @property
    def text(self) -> str:
        if self.error is not None:
            return f"Error: {self.error}"
        value = self.value
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Request(Struct, kw_only=True, omit_defaults=True):
    """One of `text`, `messages` or `prompt`, or what its `op` needs; all else is optional."""

    text: str | None = None
    history: str | None = None
    turns: Count = 0
    messages: Annotated[list[Message], Meta(min_length=1, max_length=10_000)] | None = None
    prompt: str | list[Count] | None = None  # text, or token ids
    system: str | None = None

    id: Name | int | None = None
    metadata: Any = None  # once read, its JSON as `msgspec.Raw`
    reply_to: Annotated[str, Meta(max_length=1024)] | None = None
    stream: bool = False
    op: Literal["cancel", "tokenize", "info", "embed", "rerank", "classify"] | None = None
    priority: Annotated[int, Meta(ge=-(10**6), le=10**6)] = 0
    timeout: Seconds | None = None
    truncate: Truncate | bool | None = None  # true is "auto", and false is "error"
    adapter: Name | None = None
    cache_salt: Name | None = None  # only requests with the same one share cached prefixes

    reasoning_effort: Effort | None = None
    reasoning_budget: Count | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    max_new_tokens: Positive | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: Seed | None = None
    stop: StopWord | Annotated[list[StopWord], Meta(max_length=64)] | None = None
    ignore_eos: bool = False
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=4096)] | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    n: Width = 1
    num_beams: Width = 1
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 1.0

    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: Texts | None = None
    grammar: str | None = None
    score: Texts | None = None
    echo: bool = False  # score the prompt itself

    tools: Annotated[list[Tool], Meta(max_length=128)] | None = None
    tool_choice: Name | Tool | None = None

    input: str | Annotated[list[str | tuple[str, str]], Inputs] | None = None  # texts, or pairs
    query: str | None = None
    documents: Annotated[list[str], Inputs] | None = None
    top_n: Positive | None = None
    dimensions: Positive | None = None
    normalize: bool | None = None
    prompt_name: Name | None = None
    encoding_format: Literal["float", "base64"] | None = None

    @property
    def task(self) -> Task | Literal["cancel", "info"]:
        return self.op or ("score" if self.is_scoring else "generate")

    @property
    def truncation(self) -> Truncate | None:
        """How it asks for input that does not fit to be cut, if it says."""
        if isinstance(self.truncate, bool):
            return "auto" if self.truncate else "error"
        return self.truncate

    @property
    def constraint(self) -> ConstraintKind | None:
        kinds: tuple[ConstraintKind, ...] = get_args(ConstraintKind)
        return next((kind for kind in kinds if getattr(self, kind) is not None), None)

    @property
    def has_fixed_form(self) -> bool:
        """Whether its answer must fit a constraint, or be one of its choices."""
        return bool(self.constraint or self.choices)

    @property
    def is_scoring(self) -> bool:
        return self.score is not None or self.echo

    @property
    def is_text(self) -> bool:
        """Whether this is the original's kind of request."""
        return self.messages is None and self.prompt is None and self.op is None

    @property
    def next_turn(self) -> str | None:
        """The user's text that follows `history`, where a request goes on from one."""
        if self.messages is None:
            return (self.text or "") if self.prompt is None else None
        first, *more = self.messages
        is_a_turn = self.history is not None and first.role == "user" and not more
        return first.content if is_a_turn and isinstance(first.content, str) else None

    @property
    def keeps_history(self) -> bool:
        """Whether its reply carries `history` and `turns`."""
        return self.op is None and self.next_turn is not None


# What the worker itself gives a chat template, or the function that renders one.
_OWN_VARIABLES = (
    *("messages", "conversation", "tools", "chat_template", "prompt"),
    *("add_generation_prompt", "continue_final_message", "bos_token", "eos_token"),
)


def check_variables(name: str, variables: dict[str, Any]) -> None:
    """Raises ValueError."""
    if taken := [key for key in _OWN_VARIABLES if key in variables]:
        raise ValueError(f"{name} cannot replace {taken[0]}; leave it out")
    if len(json.dumps(variables)) > MAX_VARIABLES_BYTES:
        raise ValueError(f"{name} has more than {MAX_VARIABLES_BYTES:,} bytes; send less")
