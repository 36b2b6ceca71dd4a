"""OpenAI's requests, which gRPC's are converted to as well.

To honour a new option, move it from `unsupported` to a field, and give `inference.proto` a field of the same name.
"""

import difflib
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from specfleet_protocol.errors import RequestError, quoted

MAX_BODY_BYTES = 4 * 2**20
MAX_MESSAGES = 2048
MAX_STOPS = 16
MAX_STOP_LENGTH = 256

TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class Body(BaseModel):
    """A JSON object in which null means absent, and nothing is dropped silently."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    # Options that exist elsewhere and cannot be honoured, each with the values at which it asks for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(body)
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise RequestError("The body must be a JSON object.")
        return cls.from_fields(fields)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be an object")
        for name, value in fields.items():
            if name in cls.model_fields:
                continue
            if name not in cls.unsupported:
                guesses = difflib.get_close_matches(name[:100], [*cls.model_fields, *cls.unsupported], n=1)
                raise _BadField(name, "is not a known field" + "".join(f"; did you mean {g!r}?" for g in guesses))
            if value is not None and value not in (neutral := cls.unsupported[name]):
                hint = f"; leave it out or send {pydantic_core.to_json(neutral[0]).decode()}" if neutral else ""
                raise _BadField(name, "is not supported" + hint)
        return {name: value for name, value in fields.items() if value is not None and name in cls.model_fields}


class _BadField(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def _explain(error: ValidationError) -> RequestError:
    first = error.errors(include_url=False, include_input=False)[0]
    cause = first.get("ctx", {}).get("error")
    path = [*first["loc"], cause.name] if isinstance(cause, _BadField) else first["loc"]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    if first["type"] == "missing":
        problem = "is required"
    else:
        problem = str(cause) if cause else f"is invalid: {first['msg'][0].lower()}{first['msg'][1:]}"
    return RequestError(f"{quoted(param)} {problem}{'' if problem.endswith('?') else '.'}", param=param[:100])


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    unsupported: ClassVar = {"include_obfuscation": (False,)}


class Request(Body):
    """What completions and chat have in common."""

    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Stop] = Field([], max_length=MAX_STOPS)
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # names the caller's own user; it has no bearing on the answer

    unsupported: ClassVar = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "top_k": (0, -1),
        "min_p": (0,),
        "min_tokens": (0,),
        "prompt_logprobs": (),
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
        "use_beam_search": (False,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "truncate_prompt_tokens": (),
        "cache_salt": (),
        "priority": (0,),
    }

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens


class CompletionRequest(Request):
    prompt: str | list[int]

    unsupported: ClassVar = Request.unsupported | {"logprobs": (), "suffix": ("",)}

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("holds several prompts, which is not supported; send one in each request")
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
            return prompt
        raise ValueError("must be a string or a list of token ids")


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    # Clients send an answer back as they received it, with these fields empty.
    unsupported: ClassVar = {
        "tool_calls": ([],),
        "tool_call_id": (),
        "function_call": (),
        "refusal": (),
        "audio": (),
        "annotations": ([],),
    }

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"has a part of type {quoted(kind)}, and only text is supported")
    raise ValueError('must have parts of the form {"type": "text", "text": "..."}')


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)

    unsupported: ClassVar = Request.unsupported | {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "prediction": (),
        "reasoning_effort": ("none",),
        "store": (False,),
        "metadata": ({},),
        "service_tier": ("auto", "default"),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "chat_template_kwargs": ({},),
    }

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
