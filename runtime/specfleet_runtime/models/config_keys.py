"""Finds the keys of config.json that would change a model's arithmetic, and that no code of ours reads.

transformers keeps any key, and ignores those that the family's config class does not declare. Real checkpoints are full
of such keys, most of them notes from training tools, so they cannot all be refused. An undeclared key is refused if a
word of its name belongs to the arithmetic of a transformer, and its value turns something on.
"""

import re
from collections.abc import Iterable
from typing import Any

SILU_NAMES = ("silu", "swish")

# Many config classes declare these. A family that does not list one in `honored_keys` refuses it if it is on.
OPTIONAL_FEATURES = {
    "attention_bias": "biases on its outputs",
    "mlp_bias": "biases in its MLPs",
    "attn_logit_softcapping": "a soft cap on its attention scores",
    "final_logit_softcapping": "a soft cap on its logits",
}

# The rotary scalings that every family takes, and their parameters.
ROTARY_KEYS: dict[str, tuple[str, ...]] = {
    "default": (),
    "linear": ("factor",),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "attention_factor",
        "attn_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
        "finetuned",
    ),
}
COMMON_ROTARY_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings")

ARITHMETIC_WORD = re.compile(
    "attention|attn|qk|qkv|kv|causal|bidirectional|window|sliding|swa|chunk|sinks?|sparse"  # attention
    "|[mn]?rope|nope|rotary|alibi|ntk|logn|yarn|position|positional"  # positions
    "|bias|.*norm|act|activation|swiglu|mlp|ffn|residual|parallel"  # the other parts of a layer
    "|experts?|moe|router|routed|routing|topk|scoring"  # mixtures of experts
    "|logits?|softcap|softcapping|cap|clip|clamp|scale|scaling|scalar|multipliers?|mup"  # factors and limits
)
# A key with one of these words is about training, or about how some library runs the model.
HARMLESS_WORD = re.compile(
    "dropout|pdrop|drop|loss|aux|jitter|init|initializer|grad|gradient|lr|train|training|checkpointing|recompute"
    "|implementation|impl|backend|flash|fused?|liger|cache|keep|tokenizer|output|tensor|pipeline|sequence|context|data"
)
# These keys have the harmless word "output", and change the arithmetic all the same.
NEVER_HARMLESS_KEY = re.compile("output.*(gate|multiplier|scale|norm|bias)|(gate|scale|norm|bias).*output")
# For a key with one of these words, a value of 1 turns nothing on.
FACTOR_WORD = re.compile("scale|scaling|multiplier|factor|ratio|pct|percentage")

# No config class declares these, but transformers reads them or `ModelFamily` checks them.
KEYS_READ_ELSEWHERE = (
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "original_max_position_embeddings",
    "max_window_layers",
)
# Other families' keys, with the values that describe what all of ours do anyway.
IMPLIED_VALUES: dict[str, list[Any]] = {
    "is_causal": [True],
    "causal": [True],
    "use_rope": [True],
    "use_rms_norm": [True],
    "rms_norm": [True],
    "scale_attn_weights": [True],
    "rope_is_neox_style": [True],
    "position_embedding_type": ["rope", "rotary"],
    "activation_function": [*SILU_NAMES, "swiglu"],
    "scoring_func": ["softmax"],
}


def missing_keys(stored: dict[str, Any], config_class: Any, required: Iterable[str]) -> list[str]:
    """The required keys for which transformers would fill in a fixed default. A key may be given under an alias."""
    aliases = config_class.attribute_map
    given = {aliases.get(key, key) for key, value in stored.items() if value is not None}
    with_default = [key for key in required if getattr(config_class, key, None) is not None]
    return [key for key in with_default if aliases.get(key, key) not in given]


def unhonored_keys(
    stored: dict[str, Any], config_class: Any, implied: dict[str, list[Any]], max_model_len: int
) -> list[str]:
    """`implied` adds this model's own entries to `IMPLIED_VALUES`."""
    implied = IMPLIED_VALUES | implied
    aliases = {*config_class.attribute_map, *config_class.attribute_map.values()}
    found = []
    for key, value in stored.items():
        is_read = hasattr(config_class, key) or key in aliases or key in KEYS_READ_ELSEWHERE
        if is_read or value is None:
            continue

        if key in implied:
            is_honored = value in implied[key]
        elif key == "sliding_window":
            is_honored = not value or stored.get("use_sliding_window") is False or value >= max_model_len
        else:
            is_honored = _is_off(key, value) or not _is_arithmetic(key)
        if not is_honored:
            found.append(_describe_key(key, value))
    return found


def unhonored_rotary_keys(
    stored: dict[str, Any], rope_parameters: dict[str, Any], honored_keys: Iterable[str]
) -> list[str]:
    """`rope_parameters` is what transformers made of the keys in `stored`."""
    known_keys = (*COMMON_ROTARY_KEYS, *honored_keys)
    found = [
        f"the rotary parameter {_describe_key(key, value)}"
        for key, value in rope_parameters.items()
        if key not in known_keys and not _is_off(key, value)
    ]

    # In transformers, `rope_scaling` replaces all of `rope_parameters`, so `rope_theta` falls back to a default.
    stored_theta = (stored.get("rope_parameters") or {}).get("rope_theta")
    if stored_theta not in (None, rope_parameters["rope_theta"]):
        found.append("both rope_scaling and rope_parameters, which disagree on rope_theta")
    return found


def _is_arithmetic(key: str) -> bool:
    if NEVER_HARMLESS_KEY.search(key.lower()):
        return True
    return _has_word(key, ARITHMETIC_WORD) and not _has_word(key, HARMLESS_WORD)


def _is_off(key: str, value: Any) -> bool:
    if not value:
        return True
    return value == 1 and value is not True and _has_word(key, FACTOR_WORD)


def _has_word(key: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word) for word in key.lower().split("_"))


def _describe_key(key: str, value: Any) -> str:
    return key if isinstance(value, dict | list) else f"{key} = {value!r:.40}"
