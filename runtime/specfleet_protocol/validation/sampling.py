"""The ranges of the sampling options, for requests and for a model's generation config alike."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from specfleet_protocol.errors import quoted
from specfleet_protocol.limits import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORD_LENGTH,
    MAX_BAD_WORDS,
    MAX_LISTED_TOKENS,
    MAX_N,
    MAX_SALT_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
)
from specfleet_protocol.request import SamplingOptions
from specfleet_protocol.validation.body import MAX_NAME_LENGTH, Body, InvalidField

MAX_BIAS = 100.0
MAX_NAMED_KEYS = 5  # An error names this many of the bad keys of `logit_bias`.


def _clamp_bias(bias: float) -> float:
    """vLLM clamps a bias too, and does not refuse it."""
    return min(max(bias, -MAX_BIAS), MAX_BIAS)


TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
StopStringList = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)]
BadWord = Annotated[str, Field(min_length=1, max_length=MAX_BAD_WORD_LENGTH)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
LogitBias = Annotated[float, AfterValidator(_clamp_bias)]


class SamplingFields(Body):
    n: int = Field(1, ge=1, le=MAX_N)
    max_tokens: int | None = Field(None, ge=0)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, LogitBias] = Field(default_factory=dict)
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1, max_length=MAX_ALLOWED_TOKENS)] | None = None
    bad_words: list[BadWord] = Field(default_factory=list, max_length=MAX_BAD_WORDS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: StopStringList = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False

    # These are options of vLLM, llama.cpp, TGI and others, which a client may send under any API.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
        **dict.fromkeys(["grammar", "json_schema", "regex", "ebnf", "logits_processors", "lora_path"], ()),
        **dict.fromkeys(["max_new_tokens", "n_predict", "num_predict", "stop_sequences", "do_sample"], ()),
        **dict.fromkeys(["enable_thinking", "thinking", "thinking_token_budget", "extra_body", "options"], ()),
        **dict.fromkeys(["best_of", "num_beams", "length_penalty", "repeat_penalty", "typical_p", "tfs_z"], (1,)),
        **dict.fromkeys(["mirostat", "top_a", "dry_multiplier", "xtc_probability", "no_repeat_ngram_size"], (0,)),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
    }

    @field_validator("stop", mode="before", json_schema_input_type=StopString | StopStringList)
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        if isinstance(stop, str):
            return [stop] if stop else []
        return stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_bias_keys(cls, bias: Any) -> Any:
        if not isinstance(bias, dict):
            return bias
        if len(bias) > MAX_LISTED_TOKENS:
            raise ValueError(f"may have at most {MAX_LISTED_TOKENS} entries")
        words = [key for key in bias if isinstance(key, str) and any(map(str.isalpha, key[:MAX_NAME_LENGTH]))]
        if words:
            raise ValueError(f"takes token ids as its keys, and not {', '.join(map(quoted, words[:MAX_NAMED_KEYS]))}")
        return bias

    @model_validator(mode="after")
    def _check_has_output(self) -> Self:
        if self.token_limit == 0 and not self.echoes_prompt:
            raise InvalidField("max_tokens", "must be at least 1, unless a completion has 'echo'")
        return self

    @property
    def token_limit(self) -> int | None:
        """An API that has a second name for `max_tokens` overrides this."""
        return self.max_tokens

    @property
    def echoes_prompt(self) -> bool:
        return False

    @property
    def explicit_options(self) -> frozenset[str]:
        """See `GenerationRequest.explicit_options`."""
        return frozenset([*SamplingFields.model_fields, "stream"]) & self.model_fields_set

    def to_sampling_options(self) -> SamplingOptions:
        return SamplingOptions(
            n=self.n,
            max_tokens=self.token_limit,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )


# The fields that Responses and Messages have in common. Neither API has room for a second completion.
class SingleCompletionFields(SamplingFields):
    n: int = Field(1, ge=1, le=1)
    model: str = ""
    stream: bool = False
    priority: Priority = 0
    cache_salt: str = Field("", max_length=MAX_SALT_LENGTH)
