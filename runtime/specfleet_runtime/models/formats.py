"""The format that each of a model's products will run in, worked out from its config alone."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from specfleet_runtime.loading.quantization.bf16 import BF16, common_format
from specfleet_runtime.loading.quantization.declaration import DeclaredFormats
from specfleet_runtime.loading.quantization.weight_format import WeightFormat
from specfleet_runtime.loading.tensor_names import LM_HEAD
from specfleet_runtime.loading.weight_spec import LinearSpec, MatrixSpec, TensorSplit
from specfleet_runtime.models.architecture import Architecture, layer_prefix


class ModelFormats:
    """A quantised matrix keeps its format. The others take the requested one."""

    def __init__(self, architecture: Architecture, declared: DeclaredFormats, requested: WeightFormat) -> None:
        self._architecture = architecture
        self.declared = declared
        self.requested = requested

        linears = {layer: layer.linears(TensorSplit()) for layer in architecture.layer_counts}
        self._layer_linears = [linears[layer] for layer in architecture.layers]
        # For each layer, the format of each of its `linears`.
        self.layers = [
            tuple(self.format_of(layer_prefix(index), linear) for linear in layer_linears)
            for index, layer_linears in enumerate(self._layer_linears)
        ]

        head = declared.format_of("", MatrixSpec(LM_HEAD, architecture.vocab_size, architecture.hidden_size))
        self.is_lm_head_stored_quantized = head.is_quantized and not architecture.tie_word_embeddings
        self.lm_head = head if self.is_lm_head_stored_quantized else requested

    def format_of(self, prefix: str, linear: LinearSpec) -> WeightFormat:
        if not linear.quantizable:  # Quantisers skip routers and the like without saying so.
            return BF16
        matrices = linear.matrices if linear.num_experts is None else linear.expert_matrices(0)
        stored = [self.declared.format_of(prefix, matrix) for matrix in matrices]
        return common_format([each if each.is_quantized else self.requested for each in stored])

    @property
    def name(self) -> str:
        """Of the layers' quantised formats, the commonest first, as in `nvfp4+fp8`. With none, it is `bf16`."""
        return _join_names(weight_format for weight_format, _ in self._num_weights.most_common())

    @property
    def is_quantized(self) -> bool:
        return any(weight_format.is_quantized for weight_format in self._num_weights)

    @property
    def bytes_per_weight(self) -> float:
        """The mean over the layers' quantisable weights."""
        num_bytes = sum(count * weight_format.bytes_per_weight for weight_format, count in self._num_weights.items())
        return num_bytes / self._num_weights.total()

    @cached_property
    def _num_weights(self) -> Counter[WeightFormat]:
        counts = Counter[WeightFormat]()
        for linears, formats in zip(self._layer_linears, self.layers, strict=True):
            for linear, weight_format in zip(linears, formats, strict=True):
                if linear.quantizable:
                    num_outputs, num_inputs = linear.local_shape
                    counts[weight_format] += (linear.num_experts or 1) * num_outputs * num_inputs
        return counts


def _join_names(formats: Iterable[WeightFormat]) -> str:
    names = dict.fromkeys(weight_format.name for weight_format in formats if weight_format.is_quantized)
    return "+".join(names) or BF16.name
