"""A checkpoint's generation config, which gives defaults for sampling and the tokens that end a completion."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specfleet_api.pod import StartError
from specfleet_protocol.errors import RequestError
from specfleet_protocol.request import GenerationRequest
from specfleet_protocol.validation.sampling import SamplingFields
from specfleet_runtime.loading.folder import read_optional_json, text_config

# Each of these keys of the config is the default for a field of the request.
REQUEST_FIELD_BY_KEY = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "stop_strings": "stop",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
# These keys would make transformers choose other tokens, and are not supported. A config may still have one that is
# turned off, by being empty or by having one of the values listed here.
UNSUPPORTED_KEYS: dict[str, tuple[int, ...]] = {
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "guidance_scale": (1,),
    "constraints": (),
    "force_words_ids": (),
    "typical_p": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "begin_suppress_tokens": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "forced_decoder_ids": (),
    "min_length": (0, 1),
    "max_time": (),
    "token_healing": (False,),
    "watermarking_config": (),
}
# The bias of a banned token is finite, so that a grammar which allows nothing else still has a token to choose.
BANNED_TOKEN_BIAS = -1e9


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any]  # The keys are fields of `SamplingOptions`.
    max_tokens: int | None
    min_tokens: int
    logit_bias: dict[int, float]
    eos_token_ids: frozenset[int]

    @classmethod
    def load(cls, model_name: str, folder: Path) -> "GenerationConfig":
        """As in transformers, config.json stands in for a generation config that is missing."""
        model_config = read_optional_json(model_name, folder / "config.json")
        path = folder / "generation_config.json"
        config = read_optional_json(model_name, path) if path.is_file() else model_config
        try:
            _check_supported(config)
            sampling = _validate_sampling(config)
            # The two limits depend on the prompt's length, so they are applied separately.
            default_fields = set(REQUEST_FIELD_BY_KEY.values()) - {"max_tokens", "min_tokens"}
            return cls(
                defaults={field: getattr(sampling, field) for field in default_fields & sampling.model_fields_set},
                max_tokens=sampling.max_tokens,
                min_tokens=sampling.min_tokens,
                logit_bias=_logit_bias(config),
                eos_token_ids=_eos_token_ids(config, text_config(model_config)),
            )
        except ValueError as error:
            raise StartError(f"The generation config of {model_name} cannot be used: {error}") from None

    def apply_defaults(self, request: GenerationRequest, vocab_size: int) -> GenerationRequest:
        """A request's own bias for a token replaces the model's."""
        updates = {field: value for field, value in self.defaults.items() if field not in request.explicit_options}
        if self.logit_bias:
            model_bias = {token_id: bias for token_id, bias in self.logit_bias.items() if 0 <= token_id < vocab_size}
            updates["logit_bias"] = {**model_bias, **request.sampling.logit_bias}
        if not updates:
            return request
        return replace(request, sampling=replace(request.sampling, **updates))

    def apply_min_tokens(self, request: GenerationRequest, max_tokens: int) -> GenerationRequest:
        if not self.min_tokens or "min_tokens" in request.explicit_options:
            return request
        return replace(request, sampling=replace(request.sampling, min_tokens=min(self.min_tokens, max_tokens)))


def _check_supported(config: dict[str, Any]) -> None:
    keys_in_use = [key for key, off in UNSUPPORTED_KEYS.items() if config.get(key) not in (None, [], {}, *off)]
    if keys_in_use:
        raise ValueError(f"it sets {' and '.join(keys_in_use)}, for which there is no support.")


def _validate_sampling(config: dict[str, Any]) -> SamplingFields:
    """The values are checked as a request's would be."""
    fields = {field: config[key] for key, field in REQUEST_FIELD_BY_KEY.items() if config.get(key) is not None}
    if config.get("do_sample") is False:
        fields["temperature"] = 0
    try:
        return SamplingFields.from_fields(fields)
    except RequestError as error:
        raise ValueError(error.message) from None


def _logit_bias(config: dict[str, Any]) -> dict[int, float]:
    logit_bias = {}
    for entry in _list_under(config, "sequence_bias"):
        match entry:
            case [[int(token_id)], int(bias) | float(bias)] if bias <= -BANNED_TOKEN_BIAS:
                logit_bias[token_id] = float(max(bias, BANNED_TOKEN_BIAS))
            case _:
                raise ValueError("sequence_bias is supported only for single tokens, as in [[[17], -2.5]].")

    for entry in _list_under(config, "bad_words_ids"):
        match entry:
            case [int(token_id)]:
                # transformers never bans an end token.
                if token_id not in _eos_token_ids(config, model_config={}):
                    logit_bias[token_id] = BANNED_TOKEN_BIAS
            case _:
                raise ValueError("bad_words_ids is supported only for single tokens, as in [[17], [52]].")

    for token_id in _list_under(config, "suppress_tokens"):
        if type(token_id) is not int:
            raise ValueError("suppress_tokens must be a list of token ids.")
        logit_bias[token_id] = BANNED_TOKEN_BIAS
    return logit_bias


def _list_under(config: dict[str, Any], key: str) -> list[Any]:
    entries = config.get(key) or []
    if not isinstance(entries, list):
        raise ValueError(f"{key} must be a list.")
    return entries


def _eos_token_ids(config: dict[str, Any], model_config: dict[str, Any]) -> frozenset[int]:
    """Chat models often end a turn with a token that only the generation config lists."""
    declared = config.get("eos_token_id")
    if declared is None:
        declared = model_config.get("eos_token_id")
    if not isinstance(declared, list):
        declared = [declared]

    token_ids = [token_id for token_id in declared if token_id is not None]
    if not all(type(token_id) is int for token_id in token_ids):
        raise ValueError("eos_token_id must be a token id, or a list of them.")
    return frozenset(token_ids)
