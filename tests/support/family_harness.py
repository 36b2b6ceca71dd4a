"""Small random models that keep a family's real structure, stored as its published checkpoints are.

Each module of `family_cases` has a dict `CASES`. tests/runtime/models/test_families.py runs every check on all of them.
"""

import importlib
import json
import pkgutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import family_cases
import tiny_model

# No size here is one that the kernels take without padding.
UNALIGNED = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "head_dim": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@dataclass(frozen=True)
class FamilyCase:
    """Windows and chunks should be shorter than 100 tokens, so that the checks' contexts pass them."""

    model_type: str
    config: dict = field(default_factory=dict)  # over `tiny_model.CONFIG`, whose keys a value of `...` removes
    # For a multimodal model, the outer config with tiny towers. `config` is then its `text_config`.
    wrapper: dict | None = None
    edit: Callable | None = None  # may change the weights of the transformers model, whose vectors are perturbed first
    # These turn the tensors and the config.json that transformers saves into the published ones.
    publish: Callable[[dict], dict] | None = None
    publish_config: Callable[[dict], dict] | None = None
    # Changes to `config` that each turn one feature off and keep the tensors' shapes. The logits must move with each.
    features_off: tuple[dict, ...] = ()
    max_error: float = 0.05  # of a log-probability, in BF16
    max_fp8_divergence: float = 0.02
    is_variant: bool = False  # If so, another case covers the family, and this one's engine checks are slow tests.

    def build(self, dtype=torch.float32, **changes):
        """The transformers model, with weights that BF16 holds exactly."""
        merged = tiny_model.CONFIG | self.config | changes
        settings = deepcopy({key: value for key, value in merged.items() if value is not ...})
        auto_class = AutoModelForCausalLM
        if self.wrapper is not None:
            settings = deepcopy(self.wrapper) | {"text_config": settings}
            auto_class = AutoModelForImageTextToText

        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = auto_class.from_config(AutoConfig.for_model(self.model_type, **settings), dtype=dtype)
            tiny_model.perturb_vectors(model)
            if self.edit:
                self.edit(model)
            for tensor in model.state_dict().values():
                tensor.copy_(tensor.bfloat16())
        return model.eval()

    def write(self, folder, dtype=torch.float32, **changes):
        """Writes the checkpoint, and returns the transformers model that it holds."""
        model = self.build(dtype, **changes)
        tiny_model.write_tokenizer(folder)
        model.save_pretrained(folder)

        weights_file = folder / "model.safetensors"
        if self.publish or dtype != torch.bfloat16:
            tensors = {name: tensor.bfloat16() for name, tensor in load_file(weights_file).items()}
            published = self.publish(tensors) if self.publish else tensors
            copies = {name: tensor.contiguous().clone() for name, tensor in published.items()}
            save_file(copies, weights_file, {"format": "pt"})

        if self.publish_config:
            config_file = folder / "config.json"
            config_file.write_text(json.dumps(self.publish_config(json.loads(config_file.read_text()))))
        return model


def all_cases():
    cases = {}
    for module in pkgutil.iter_modules(family_cases.__path__):
        cases |= importlib.import_module(f"family_cases.{module.name}").CASES
    return cases


def reference_logprobs(model, tokens):
    """A transformers model's log-probabilities after each token."""
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
