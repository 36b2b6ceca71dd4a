"""The requests that the server handles, in no API's terms.

A converter has already checked each value against its range. What depends on the model, such as the length of the
context, is checked by the server, which uses `FieldNames` to name the field at fault.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from specfleet_protocol.conversation import Conversation
from specfleet_protocol.resume.checkpoints import ResumeOptions

# Text, token ids, or a conversation for the chat template to render.
PromptInput = str | list[int] | Conversation
TruncationSide = Literal["left", "right"]  # The end of the prompt that is cut off.


@dataclass(frozen=True)
class FieldNames:
    """What the client's API calls each part of a request. A converter overrides the names that differ."""

    prompt: str = "prompt"
    messages: str = "messages"
    tools: str = "tools"
    chat_template_kwargs: str = "chat_template_kwargs"
    constraint: str = "response_format"
    n: str = "n"
    max_tokens: str = "max_tokens"
    min_tokens: str = "min_tokens"
    logprobs: str = "logprobs"
    logit_bias: str = "logit_bias"
    stop_token_ids: str = "stop_token_ids"
    ignore_eos: str = "ignore_eos"

    def of_prompt(self, prompt: PromptInput) -> str:
        return self.messages if isinstance(prompt, Conversation) else self.prompt


@dataclass(frozen=True)
class SamplingOptions:
    """How tokens are chosen, and when a completion ends. The options mean what they mean in vLLM."""

    n: int = 1  # Completions for each prompt.
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class OutputConstraint:
    """The form that a completion's text must have. Exactly one of the first four fields is set."""

    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None  # It is in GBNF or in Lark.
    strict: bool = True  # Whether a keyword that cannot be enforced is refused, instead of being passed over.
    keeps_leading_space: bool = False  # A chat message otherwise loses the space that its first token begins with.


@dataclass(frozen=True)
class OutputOptions:
    """What is reported of a completion."""

    # The text, and any log-probabilities, begin with the prompt's. In a chat, the text begins with the last message's,
    # if that is left open or is the assistant's.
    echo: bool = False
    num_top_logprobs: int | None = None  # With 0 only the chosen token's is reported, and with None nothing.
    logprob_token_ids: Sequence[int] = ()  # These are reported in place of the likeliest tokens.
    num_prompt_logprobs: int | None = None  # Like `num_top_logprobs`, for a report on the prompt apart from the text.
    repeats_logprobs: bool = False  # A stream's later events report log-probabilities again that earlier ones have.
    return_token_ids: bool = False  # Those of the prompt and of the completion.
    return_tokens_as_token_ids: bool = False  # Log-probabilities name a token by its id, and not by its text.
    return_prompt_text: bool = False  # What the chat template wrote.
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False


@dataclass(frozen=True)
class StreamingOptions:
    enabled: bool = False
    include_usage: bool = False
    continuous_usage: bool = False  # Every chunk has the usage so far, and not only the last.


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[PromptInput]  # A conversation is always the only one.
    model: str = ""  # If it is empty, the request is for the first served name.
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    constraint: OutputConstraint | None = None
    output: OutputOptions = OutputOptions()
    streaming: StreamingOptions = StreamingOptions()
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # It keeps this many tokens, or with -1 as many as fit.
    truncation_side: TruncationSide = "left"
    priority: int = 0  # Among the waiting requests of one API key, the lowest goes first.
    cache_salt: str = ""
    # The API's own limit for a request without `max_tokens`. With None, a completion may fill the context.
    default_max_tokens: int | None = None
    clamps_max_tokens: bool = False  # A `max_tokens` that the context has no room for is lowered, and not refused.
    # The fields of `SamplingOptions`, and "stream", that the client set. The model's generation config sets the rest.
    explicit_options: frozenset[str] = frozenset()
    field_names: FieldNames = FieldNames()
    resume: ResumeOptions = field(default_factory=ResumeOptions, compare=False)  # It comes from headers, in any API.

    @property
    def conversation(self) -> Conversation | None:
        prompt = self.prompts[0]
        return prompt if isinstance(prompt, Conversation) else None

    @property
    def echoes_prompt(self) -> bool:
        """Whether the whole prompt is echoed, and not only a chat's last message."""
        return self.output.echo and self.conversation is None

    @property
    def num_completions(self) -> int:
        return len(self.prompts) * self.sampling.n


@dataclass(frozen=True)
class TokenizationRequest:
    prompt: str | Conversation
    model: str = ""
    add_special_tokens: bool = True
    return_token_strs: bool = False
    field_names: FieldNames = FieldNames()


@dataclass(frozen=True)
class DetokenizationRequest:
    token_ids: list[int]
    model: str = ""
