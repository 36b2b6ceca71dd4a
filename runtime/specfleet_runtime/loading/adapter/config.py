"""Reads adapter_config.json, and refuses whatever a merge would not honour."""

import math
import re
from dataclasses import dataclass
from typing import Any

# These need no code of their own. They are notes, settings of training, or say which tensors the adapter has.
HARMLESS_KEYS = {
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
}
READ_KEYS = {
    "alpha_pattern",
    "ensure_weight_tying",
    "init_lora_weights",
    "lora_alpha",
    "peft_type",
    "peft_version",
    "r",
    "rank_pattern",
    "target_parameters",
    "task_type",
    "use_dora",
    "use_rslora",
}
# The other ways to start training, such as PiSSA, change the base model too.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class LoraConfig:
    stored: dict[str, Any]

    def unsupported_features(self) -> list[str]:
        stored = self.stored
        if stored.get("peft_type") != "LORA":
            return [f"peft_type = {stored.get('peft_type')!r:.40}"]

        features = [key for key, value in stored.items() if value and key not in HARMLESS_KEYS | READ_KEYS]
        if stored.get("task_type") not in (None, "CAUSAL_LM"):
            features.append(f"task_type = {stored['task_type']!r:.40}")
        if stored.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS:
            features.append(f"init_lora_weights = {stored['init_lora_weights']!r:.40}")
        return features

    def rank(self, target: str) -> int:
        """`target` is a module's name in transformers, or a parameter's."""
        rank = self._for_target(target, "r", "rank_pattern")
        if type(rank) is not int or rank < 1:
            raise ValueError(f"the rank of {target} is {rank!r:.20}")
        return rank

    def scale(self, target: str) -> float:
        alpha = float(self._for_target(target, "lora_alpha", "alpha_pattern"))
        if not math.isfinite(alpha):
            raise ValueError(f"the alpha of {target} is {alpha}")
        rank = self.rank(target)
        return alpha / (math.sqrt(rank) if self.stored.get("use_rslora") else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.stored.get("target_parameters") or ())

    @property
    def peft_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", str(self.stored.get("peft_version")))[:2]))

    def _for_target(self, target: str, key: str, pattern_key: str) -> Any:
        for pattern, value in (self.stored.get(pattern_key) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", target):
                return value
        return self.stored.get(key, 8)  # peft's default for both keys
