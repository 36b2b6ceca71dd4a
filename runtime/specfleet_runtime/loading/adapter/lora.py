"""An adapter's tensors, sorted by the tensor of the model that each one changes."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING

from specfleet_api.pod import StartError
from specfleet_runtime.loading import hub, tensor_names
from specfleet_runtime.loading.adapter.config import LoraConfig
from specfleet_runtime.loading.folder import ADAPTER_CONFIG, one_line, read_optional_json
from specfleet_runtime.loading.safetensors_files import DTYPES, StoredTensor, list_tensors
from specfleet_runtime.loading.tensor_names import EMBEDDINGS, LAYER, LM_HEAD
from specfleet_runtime.loading.weight_spec import MatrixSpec

WEIGHTS_FILE = "adapter_model.safetensors"
# peft wraps a module once for each of its parameters that it adapts, and each wrapper calls the next `base_layer`.
PEFT_NAME = re.compile(
    r"base_model\.model\.(?P<module>.+?)(?P<wrappers>(\.base_layer)*)\."
    r"(?P<part>(lora_[AB]|lora_magnitude_vector)(\.weight)?|lora_embedding_[AB]|\w+)"
)
EXPERT_PARAMETERS = ("gate_up_proj", "down_proj")  # in the order that peft wraps them
# The parameter that each name of an expert's matrix belongs to in transformers, and which half of its rows it is.
EXPERT_MATRICES: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("gate_up_proj", "input_linear"), ("gate_up_proj", None)),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), ("down_proj", None)),
}
TYPES_WITH_RENAMED_MLP = ("mixtral", "minimax_m2")  # transformers calls their `block_sparse_moe` an `mlp`.
FIRST_PEFT_WITH_KNOWN_AXES = (0, 20)  # Earlier ones may have a stack's inputs and outputs the other way round.
ROWS_PER_MERGE = 1024  # bounds the float32 copies


@dataclass
class LowRankUpdate:
    """It adds `scale * B @ A` to a matrix."""

    rank: int
    scale: float
    parts: dict[str, StoredTensor] = field(default_factory=dict)  # by peft's name for each

    def factors(self) -> tuple[Tensor, Tensor]:
        """B and A, in float32."""
        if "lora_A" in self.parts:
            return self.parts["lora_B"].map().float(), self.parts["lora_A"].map().float()
        return self.parts["lora_embedding_A"].map().float().T, self.parts["lora_embedding_B"].map().float().T


class LoraAdapter:
    """Opening one downloads all of it, so that a wrong one is refused before the model's weights come."""

    def __init__(self, name: str, revision: str | None, model_config: dict[str, Any]) -> None:
        self.name = name
        snapshot = hub.fetch(name, revision, weights=False, noun="Adapter")
        self.folder = snapshot.folder
        self.commit = snapshot.commit
        self._config = self._read_config()
        self.model_is_tied = _is_tied(model_config)
        self._renames_mlp = model_config.get("model_type") in TYPES_WITH_RENAMED_MLP

        self._replacements: dict[str, StoredTensor] = {}  # whole tensors, such as those of `modules_to_save`
        self._updates: dict[str, LowRankUpdate] = {}
        self._expert_updates: dict[tuple[int, str], LowRankUpdate] = {}  # by layer and parameter
        tensors = self._list_tensors()
        try:
            for stored_name, tensor in tensors.items():
                self._add(stored_name, tensor)
        except (AttributeError, TypeError, ValueError, OverflowError, re.error) as error:
            raise self.load_error(f"{ADAPTER_CONFIG} is invalid ({one_line(error)})") from error
        self._check_is_complete()
        if self.model_is_tied and self._config.stored.get("ensure_weight_tying"):
            self._share_between_tables()

    @property
    def tensor_names(self) -> set[str]:
        """The plain names of the model's tensors that it changes, beside those of `expert_layers`."""
        return {*self._replacements, *self._updates}

    @property
    def expert_layers(self) -> set[int]:
        """The layers in which it changes all the experts at once."""
        return {layer for layer, _ in self._expert_updates}

    @property
    def changes_tables(self) -> bool:
        return bool(self.tensor_names & {f"{EMBEDDINGS}.weight", f"{LM_HEAD}.weight"})

    def load_error(self, cause: str) -> StartError:
        return StartError(f"Adapter {self.name!r} cannot be merged: {cause}.")

    def quantized_error(self, name: str) -> StartError:
        return self.load_error(
            f"it changes {name}, which the model stores quantised. Use the 16-bit model, with weights: fp8 if need be"
        )

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a change that was made for a tensor of another shape than the model's."""
        if name in self._replacements:
            self._check_same_shape(name, self._replacements[name].shape, shape)
        if name in self._updates:
            b, a = self._updates[name].factors()
            self._check_same_shape(name, (len(b), a.shape[1]), shape)

    def merge(self, name: str, tensor: Tensor) -> Tensor:
        """The model's tensor of this name, as the adapter leaves it."""
        if name not in self._replacements and name not in self._updates:
            return tensor
        self._check_is_unquantized(name, tensor)
        self.check_shape(name, tuple(tensor.shape))

        if name in self._replacements:
            tensor = self._replacements[name].map()
        update = self._updates.get(name)
        if update is None:
            return tensor

        b, a = update.factors()
        magnitudes = update.parts.get("lora_magnitude_vector")
        return _add_product(tensor, update.scale * b, a, None if magnitudes is None else magnitudes.map().float())

    def merge_into_expert(self, name: str, matrix: Tensor, spec: MatrixSpec) -> Tensor:
        """`matrix` is one expert's, with its outputs first."""
        expert, num_experts = spec.expert, spec.num_experts
        assert num_experts is not None
        layer = LAYER.match(name)
        parameter, half = EXPERT_MATRICES.get(name.rpartition(".")[2], ("", None))
        update = self._expert_updates.get((int(layer[1]), parameter)) if layer else None
        if update is None:
            return matrix

        b, a = update.factors()
        if len(a) != num_experts * update.rank:
            raise self.load_error(f"its update of {name} does not have rank {update.rank} for {num_experts} experts")
        a = a.unflatten(0, (num_experts, -1))[expert]
        b = b.unflatten(1, (-1, num_experts))[..., expert]

        if len(b) == a.shape[1] and not spec.transposed and self._config.peft_version < FIRST_PEFT_WITH_KNOWN_AXES:
            raise self.load_error(f"{name} is square, and its version of peft does not say which axis is the inputs")
        if a.shape[1] != matrix.shape[1]:
            b, a = a.T, b.T
        if half is not None:
            b = b.chunk(2)[half]
        self._check_is_unquantized(name, matrix)
        self._check_same_shape(name, (len(b), a.shape[1]), tuple(matrix.shape))
        return _add_product(matrix, update.scale * b, a, magnitudes=None)

    def _read_config(self) -> LoraConfig:
        if not (self.folder / ADAPTER_CONFIG).is_file():
            raise self.load_error(f"it has no {ADAPTER_CONFIG}")
        config = LoraConfig(read_optional_json(self.name, self.folder / ADAPTER_CONFIG))
        if features := config.unsupported_features():
            raise self.load_error(f"it uses {' and '.join(features)}, and only LoRA, rsLoRA and DoRA are supported")
        return config

    def _list_tensors(self) -> dict[str, StoredTensor]:
        hub.fetch(self.name, self.commit, weights=True, patterns=[WEIGHTS_FILE], noun="Adapter")
        if not (self.folder / WEIGHTS_FILE).is_file():
            raise self.load_error(f"it has no {WEIGHTS_FILE}")
        try:
            return list_tensors(self.folder / WEIGHTS_FILE)
        except Exception as error:  # The library raises nothing narrower.
            raise self.load_error(f"{WEIGHTS_FILE} is damaged or cut short ({one_line(error)})") from error

    def _add(self, stored_name: str, tensor: StoredTensor) -> None:
        match = PEFT_NAME.fullmatch(stored_name)
        if match is None or tensor.dtype not in DTYPES or DTYPES[tensor.dtype].itemsize == 1:
            raise self.load_error(f"{stored_name} is not a tensor of 16 or 32 bits under a name that peft gives")
        module = match["module"]
        if tensor_names.is_in_tower(f"{module}."):
            return

        part = match["part"].removesuffix(".weight")
        if not part.startswith("lora_"):
            self._replacements[self._plain_name(f"{module}.{part}")] = tensor
            return

        parameters = [name for name in EXPERT_PARAMETERS if self._config.targets_parameter(f"{module}.{name}")]
        layer = LAYER.match(self._plain_name(module))
        depth = match["wrappers"].count(".")
        if layer and depth < len(parameters):
            parameter = parameters[-1 - depth]
            update = self._new_update(f"{module}.{parameter}")
            update = self._expert_updates.setdefault((int(layer[1]), parameter), update)
        else:
            weight = f"{module}.weight"
            update = self._new_update(weight if self._config.targets_parameter(weight) else module)
            update = self._updates.setdefault(self._plain_name(weight), update)
        update.parts[part] = tensor

    def _new_update(self, target: str) -> LowRankUpdate:
        return LowRankUpdate(self._config.rank(target), self._config.scale(target))

    def _plain_name(self, name: str) -> str:
        name = tensor_names.plain_name(name)
        return name.replace(".mlp.", ".block_sparse_moe.") if self._renames_mlp else name

    def _check_is_complete(self) -> None:
        if not (self.tensor_names or self.expert_layers):
            raise self.load_error("it has no tensors for the text model")

        magnitudes = {"lora_magnitude_vector"} if self._config.stored.get("use_dora") else set()
        valid_parts = [{"lora_A", "lora_B", *magnitudes}, {"lora_embedding_A", "lora_embedding_B"}]
        experts = {f"{name} in layer {layer}": update for (layer, name), update in self._expert_updates.items()}
        for name, update in (self._updates | experts).items():
            if set(update.parts) not in valid_parts:
                raise self.load_error(f"it has {' and '.join(sorted(update.parts))} for {name}, which is not supported")
            b_shape, a_shape = (factor.shape for factor in self._checked_factors(name, update))
            has_other_magnitudes = any(update.parts[part].shape != b_shape[:1] for part in magnitudes & {*update.parts})
            if b_shape[1] != a_shape[0] or has_other_magnitudes:
                raise self.load_error(f"its tensors for {name} have shapes that do not agree")
            rank = a_shape[0]
            if name in self._updates and rank != update.rank:
                raise self.load_error(f"its update of {name} has rank {rank}, but {ADAPTER_CONFIG} gives {update.rank}")

    def _checked_factors(self, name: str, update: LowRankUpdate) -> tuple[Tensor, Tensor]:
        for part, tensor in update.parts.items():
            is_matrix = len(tensor.shape) == 2 or part == "lora_magnitude_vector"
            if not (is_matrix and all(tensor.shape) and tensor.map().isfinite().all()):
                raise self.load_error(f"its {part} for {name} is not a matrix of finite numbers")
        return update.factors()

    def _share_between_tables(self) -> None:
        """With `ensure_weight_tying`, what was trained for one of two tied tables holds for both."""
        names = (f"{EMBEDDINGS}.weight", f"{LM_HEAD}.weight")
        all_changes: list[dict[str, Any]] = [self._replacements, self._updates]
        for changes in all_changes:
            for name, other in (names, names[::-1]):
                if name in changes:
                    changes.setdefault(other, changes[name])

    def _check_is_unquantized(self, name: str, tensor: Tensor) -> None:
        if tensor.element_size() == 1 or not tensor.is_floating_point():
            raise self.quantized_error(name)

    def _check_same_shape(self, name: str, shape: tuple[int, ...], model_shape: tuple[int, ...]) -> None:
        if shape != model_shape:
            raise self.load_error(f"it gives {name} the shape {list(shape)}, but the model's has {list(model_shape)}")


def _is_tied(model_config: dict[str, Any]) -> bool:
    """A config.json may leave this to its family's default."""
    model_type = str(model_config.get("model_type"))
    default = model_type in CONFIG_MAPPING and getattr(CONFIG_MAPPING[model_type], "tie_word_embeddings", False)
    return bool(model_config.get("tie_word_embeddings", default))


def _add_product(matrix: Tensor, b: Tensor, a: Tensor, magnitudes: Tensor | None) -> Tensor:
    """Adds in float32 and rounds once. DoRA then gives each row its trained length."""
    merged = torch.empty(matrix.shape, dtype=torch.bfloat16)
    for start in range(0, len(matrix), ROWS_PER_MERGE):
        rows = slice(start, start + ROWS_PER_MERGE)
        values = torch.addmm(matrix[rows].float(), b[rows], a)
        if magnitudes is not None:
            values *= (magnitudes[rows] / values.norm(dim=1))[:, None]
        merged[rows] = values
    return merged
