"""A small random model with an untrained MTP layer, stored as its family publishes one.

transformers builds the model with one layer more, and that layer becomes the MTP layer.
"""

import json
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file

from family_harness import all_cases

NUM_LAYERS = 2  # of the target
HYBRID_LAYER_TYPES = ["full_attention", "linear_attention", "full_attention"]
PARTS = ("projection", "embedding_norm", "hidden_norm", "final_norm")
NUMBERED_ON = [f"model.layers.{NUM_LAYERS}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
NAMED_MTP = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]


class RandomMtp:
    def __init__(self, case_name, folder, **changes):
        case = all_cases()[case_name]
        self.folder = folder
        self._is_qwen = "layer_types" in case.config
        if self._is_qwen:
            changes["layer_types"] = HYBRID_LAYER_TYPES
        self.model = case.write(folder, num_hidden_layers=NUM_LAYERS + 1, **changes)
        self.decoder = self.model.get_decoder()

        size = self.decoder.config.hidden_size
        generator = torch.Generator().manual_seed(0)
        self.parts = {name: deepcopy(self.decoder.norm) for name in PARTS}
        self.parts["projection"] = torch.nn.Linear(2 * size, size, bias=False)
        for name, part in self.parts.items():
            noise = torch.randn(part.weight.shape, generator=generator)
            values = noise * 0.02 if name == "projection" else part.weight.data + noise * 0.4
            part.weight.data = values.bfloat16().float()

        self._rewrite_tensors()
        self._rewrite_config()

    def reload_weights(self):
        """Takes the values that the folder now holds, for a layer that is numbered on from the model's."""
        config = self.model.config
        self.model = type(self.model).from_pretrained(self.folder, config=config, dtype=torch.float32)
        self.decoder = self.model.get_decoder()
        self.parts["projection"].weight.data = load_file(self.folder / "model.safetensors")[f"{NUMBERED_ON[0]}.weight"]

    @torch.no_grad()
    def logits(self, text, path):
        """What the layer predicts after the text and then the draft tokens of `path`."""
        states = self.decoder.norm(self._run_last_layer(text[:-1])[0])
        for depth in range(len(path) + 1):
            tokens = text[1:] + path[:depth]
            embeddings = self.decoder.embed_tokens(torch.tensor(tokens))
            inputs = torch.cat([self.parts["embedding_norm"](embeddings), self.parts["hidden_norm"](states)], 1)
            _, outputs = self._run_last_layer(tokens, self.parts["projection"](inputs))
            states = torch.cat([states, self.parts["final_norm"](outputs[-1:])])
        return self.model.lm_head(states[-1])

    def _run_last_layer(self, tokens, replacement=None):
        """Runs the model, perhaps with other inputs for its last layer. Returns that layer's inputs and outputs."""
        seen = []

        def replace_inputs(layer, arguments):
            return arguments if replacement is None else (replacement[None], *arguments[1:])

        def record(layer, arguments, outputs):
            seen.extend([arguments[0][0], outputs[0]])

        layer = self.decoder.layers[-1]
        with layer.register_forward_pre_hook(replace_inputs), layer.register_forward_hook(record):
            self.decoder(input_ids=torch.tensor([tokens]), use_cache=False)
        return seen

    def _rewrite_tensors(self):
        tensors = {}
        for name, tensor in load_file(self.folder / "model.safetensors").items():
            _, is_in_last_layer, rest = name.partition(f".layers.{NUM_LAYERS}.")
            tensors[f"mtp.layers.0.{rest}" if is_in_last_layer and self._is_qwen else name] = tensor.clone()
        for part, name in zip(PARTS, NAMED_MTP if self._is_qwen else NUMBERED_ON, strict=True):
            tensors[f"{name}.weight"] = self.parts[part].weight.data.bfloat16()
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    def _rewrite_config(self):
        config = json.loads((self.folder / "config.json").read_text())
        text_config = config.get("text_config", config)
        text_config["num_hidden_layers"] = NUM_LAYERS
        for key in text_config.keys() & {"layer_types", "attn_type_list"}:
            text_config[key].pop()
        if config["model_type"] == "minimax_m2":
            text_config["num_mtp_modules"] = 1
        elif not self._is_qwen:
            text_config.pop("num_mtp_layers", None)
            text_config["num_nextn_predict_layers"] = 1
        (self.folder / "config.json").write_text(json.dumps(config))
