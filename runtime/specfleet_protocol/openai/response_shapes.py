"""The shapes of the bodies that `responses` builds, for the OpenAPI document. A test checks that the two agree."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12.

from specfleet_protocol.outputs import FinishReason


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class RequestMetrics(TypedDict):
    queue_time_ms: float
    time_to_first_token_ms: float
    time_to_first_content_token_ms: float | None
    generation_time_ms: float
    mean_itl_ms: float | None
    tokens_per_second: float | None


class _ResponseBase(TypedDict):
    id: str
    created: int
    model: str
    usage: TokenUsage
    metrics: NotRequired[RequestMetrics]


class _ChoiceBase(TypedDict):
    index: int
    finish_reason: FinishReason
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


class _PromptFields(TypedDict):
    prompt_logprobs: list[dict[str, RankedLogprob] | None] | None
    prompt_token_ids: NotRequired[list[int]]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_ChoiceBase, _PromptFields):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_ResponseBase):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class AnswerFunction(TypedDict):
    name: str
    arguments: str


class AnswerCall(TypedDict):
    id: str
    type: Literal["function"]
    function: AnswerFunction


class AnswerMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[AnswerCall]]


class ChatChoice(_ChoiceBase):
    message: AnswerMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_ResponseBase, _PromptFields):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_text: NotRequired[str]


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    """It also has the other settings of the tokenizer, named as in tokenizer_config.json."""

    tokenizer_class: str
    chat_template: str | dict[str, str] | None


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Fault(TypedDict):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class Refusal(TypedDict):
    error: Fault
