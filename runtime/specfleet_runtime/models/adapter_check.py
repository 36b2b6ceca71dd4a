"""Refuses an adapter that does not suit a model, from the model's config alone."""

from specfleet_runtime.loading.adapter.lora import LoraAdapter
from specfleet_runtime.loading.quantization.declaration import DeclaredFormats
from specfleet_runtime.loading.tensor_names import EMBEDDINGS, LM_HEAD
from specfleet_runtime.loading.weight_spec import TensorSplit
from specfleet_runtime.models.architecture import Architecture, layer_prefix


def check_adapter(adapter: LoraAdapter, architecture: Architecture, declared: DeclaredFormats) -> None:
    unknown = architecture.unused_tensors(adapter.tensor_names)
    if unknown:
        raise adapter.load_error(f"it changes {min(unknown)}, which the model does not have")

    expert_layers = adapter.expert_layers
    with_experts = {index for index, layer in enumerate(architecture.layers) if layer.has_experts}
    if not expert_layers <= with_experts:
        raise adapter.load_error(f"it changes experts in layer {min(expert_layers - with_experts)}, which has none")

    _check_changes_nothing_quantized(adapter, architecture, declared)
    _check_shapes(adapter, architecture)


def _check_shapes(adapter: LoraAdapter, architecture: Architecture) -> None:
    """Experts are left until they are read, since their shapes depend on how the checkpoint stores them."""
    for table in (EMBEDDINGS, LM_HEAD):
        adapter.check_shape(f"{table}.weight", (architecture.vocab_size, architecture.hidden_size))

    for index, layer in enumerate(architecture.layers):
        dense_linears = [linear for linear in layer.linears(TensorSplit()) if linear.num_experts is None]
        for linear in dense_linears:
            for matrix in linear.matrices:
                adapter.check_shape(f"{layer_prefix(index)}.{matrix.name}.weight", matrix.stored_matrix_shape)


def _check_changes_nothing_quantized(
    adapter: LoraAdapter, architecture: Architecture, declared: DeclaredFormats
) -> None:
    """Rounding a quantised matrix again would lose much of a small update."""
    changed = adapter.tensor_names
    expert_layers = adapter.expert_layers
    linears = {layer: layer.linears(TensorSplit()) for layer in architecture.layer_counts}
    names = {linear: linear.matrix_names() for layer_linears in linears.values() for linear in layer_linears}
    for index, layer in enumerate(architecture.layers):
        prefix = layer_prefix(index)
        for linear in linears[layer]:
            has_experts = linear.num_experts is not None
            matrix = linear.expert_matrices(0)[0] if has_experts else linear.matrices[0]
            if not (linear.quantizable and declared.format_of(prefix, matrix).is_quantized):
                continue
            if has_experts and index in expert_layers:
                raise adapter.quantized_error(f"{prefix}.{matrix.name}")
            if targets := changed.intersection(f"{prefix}.{name}.weight" for name in names[linear]):
                raise adapter.quantized_error(min(targets))
