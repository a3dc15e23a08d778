"""The fields of a request, with the range of each. `parsing.py` checks messages against them."""

import json
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from llmbus.protocol.attachments import MAX_IMAGES, Attachment
from llmbus.protocol.errors import RequestError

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
BACKGROUND = -1000  # Work at this priority or below keeps out of the way of all other work.
NO_LIMIT = -1  # As `max_new_tokens`, it leaves only the context and a limit that the operator set.
OPENED = "picture"  # The worker gives this type to a part whose text names an opened picture.
NO_SUCH_TOOL = "there is no such tool"

Name = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=10**9)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Temperature = Annotated[float, Meta(ge=0, le=1000)]
TopK = Annotated[int, Meta(ge=-1, le=10**9)]  # 0 turns it off, and so does -1, as in other servers.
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

# These are the fields of each retrieval op. In any other request they count as unknown.
RETRIEVAL_FIELDS = {
    "embed": ("input", "dimensions", "normalize", "prompt_name", "encoding_format"),
    "rerank": ("query", "documents", "top_n", "normalize"),
    "classify": ("input", "top_n", "normalize"),
}


class ImageUrl(Struct, omit_defaults=True):
    url: str
    detail: str | None = None  # This is a hint, which no model here acts on.


class File(Struct, omit_defaults=True):
    file_data: str = ""
    filename: str | None = None
    pages: Annotated[str, Meta(max_length=1024)] | int | None = None


class ContentPart(Struct, omit_defaults=True):
    """Text, an image or a document. The file's bytes decide which of the last two it is."""

    type: str = "text"
    text: str = ""
    image_url: ImageUrl | str | None = None
    file: File | None = None

    def attachment(self) -> Attachment:
        if self.type == "image_url" and (image := self.image_url):
            return Attachment(image if isinstance(image, str) else image.url)
        if self.type == "file" and (file := self.file) and file.file_data:
            return Attachment(file.file_data, None if file.pages is None else str(file.pages))
        kinds = '"text", "image_url" with a url, and "file" with file_data'
        raise RequestError("unsupported", f"only content parts of the types {kinds} can be read")


def unreadable_note(part_type: str) -> str:
    """Returns what a model is told in place of a part of a tool's result that it cannot read.

    An agent sends its results again on every turn, so a refusal would end its conversation.
    """
    kind = part_type[:32].removeprefix("input_").removesuffix("_url")
    return f"[The tool returned {kind} content here, which you cannot see.]"


class FunctionCall(Struct):
    name: str
    # In a reply this is a JSON string, as in OpenAI's.
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, kw_only=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Struct, omit_defaults=True):
    """One message of a conversation, in the form of OpenAI's chat API."""

    role: str
    content: str | list[ContentPart | str] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    # These are other names for `reasoning_content`. Some clients put objects there, which no
    # template reads.
    reasoning: Any = None
    thinking: Any = None


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    # Such a tool can be called but is not listed, since one of the messages describes it.
    defer_loading: bool = False


class Tool(Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class ToolOutcome(Struct, omit_defaults=True):
    """The outcome of a tool call: any JSON value, or an error."""

    value: Any = None
    error: str | None = None

    @property
    def text(self) -> str:
        if self.error is not None:
            return f"Error: {self.error}"
        value = self.value
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Request(Struct, kw_only=True, omit_defaults=True):
    """A request needs one of `text`, `messages` and `prompt`, or the fields of its `op`."""

    text: str | None = None
    images: Annotated[list[str], Meta(max_length=MAX_IMAGES)] | None = None
    history: str | None = None
    turns: Count = 0
    messages: Annotated[list[Message], Meta(min_length=1, max_length=10_000)] | None = None
    prompt: str | list[Count] | None = None  # A list holds token ids.
    system: str | None = None

    id: Name | int | None = None
    metadata: Any = None  # After `read_request`, this is the JSON as `msgspec.Raw`.
    reply_to: Annotated[str, Meta(max_length=1024)] | None = None
    stream: bool = False
    op: Literal["cancel", "tokenize", "info", "embed", "rerank", "classify"] | None = None
    priority: Annotated[int, Meta(ge=-(10**6), le=10**6)] = 0
    timeout: Seconds | None = None
    truncate: Truncate | bool | None = None  # True means "auto", and false "error".
    adapter: Name | None = None
    cache_salt: Name | None = None  # Only requests with the same salt share cached prefixes.
    traceparent: Name | None = None  # This is W3C's, and makes the worker's spans part of a trace.

    reasoning_effort: Effort | None = None
    reasoning_budget: Count | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    max_new_tokens: Annotated[int, Meta(ge=NO_LIMIT, le=10**9)] | None = None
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
    skip_special_tokens: bool | None = None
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
    echo: bool = False  # This asks for the prompt itself to be scored.

    tools: Annotated[list[Tool], Meta(max_length=512)] | None = None
    tool_choice: Name | Tool | None = None

    # Each item is a text or a pair of texts.
    input: str | Annotated[list[str | tuple[str, str]], Inputs] | None = None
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
        """Returns how the request wants overlong input to be cut, or None if it does not say."""
        if isinstance(self.truncate, bool):
            return "auto" if self.truncate else "error"
        return self.truncate

    @property
    def stop_words(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def constraint(self) -> ConstraintKind | None:
        kinds: tuple[ConstraintKind, ...] = get_args(ConstraintKind)
        return next((kind for kind in kinds if getattr(self, kind) is not None), None)

    @property
    def has_fixed_form(self) -> bool:
        """Returns whether the answer must fit a constraint, or be one of the request's choices."""
        return bool(self.constraint or self.choices)

    @property
    def is_scoring(self) -> bool:
        return self.score is not None or self.echo

    @property
    def is_text(self) -> bool:
        """Returns whether this is a plain `text` request, the only kind that the original knew."""
        return self.messages is None and self.prompt is None and self.op is None and not self.images

    @property
    def next_turn(self) -> str | list[ContentPart | str] | None:
        """Returns the user's turn that follows `history`, or None for any other kind of request."""
        if self.messages is None:
            return (self.text or "") if self.prompt is None else None
        first, *more = self.messages
        is_a_turn = self.history is not None and first.role == "user" and not more
        return first.content if is_a_turn else None

    @property
    def ends_with_results(self) -> bool:
        """Returns whether the model's last turn was answered by tools' results."""
        roles = (message.role for message in reversed(self.messages or ()))
        return next((role for role in roles if role in ("tool", "assistant")), None) == "tool"

    @property
    def keeps_history(self) -> bool:
        """Returns whether the reply carries `history` and `turns`."""
        return self.op is None and self.next_turn is not None


# The worker itself gives these to a chat template, or to the function that renders one.
_OWN_VARIABLES = (
    *("messages", "conversation", "tools", "chat_template", "prompt"),
    *("add_generation_prompt", "continue_final_message", "bos_token", "eos_token"),
)


def check_variables(name: str, variables: dict[str, Any]) -> None:
    """Raises ValueError if the template variables are too large, or replace one of the worker's."""
    if taken := [key for key in _OWN_VARIABLES if key in variables]:
        raise ValueError(f"{name} cannot replace {taken[0]}; leave it out")
    if len(json.dumps(variables)) > MAX_VARIABLES_BYTES:
        raise ValueError(f"{name} has more than {MAX_VARIABLES_BYTES:,} bytes; send less")
