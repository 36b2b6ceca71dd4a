"""Writes the random checkpoints, with the tests' own writers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from family_harness import all_cases
from four_bit_checkpoints import write_four_bit_copy
from fp8_checkpoints import configure, write_fp8_copy
from model_bench.families import LLAMA_1B, FamilyRow

WEIGHT_STD = 0.02
NUM_RANDOM_NUMBERS = 1_000_003  # a prime, so that no two rows of a matrix are alike
NUM_FORMAT_LAYERS = 6  # In 4 bits, they are six times the processor's 32 MB cache.

# Each takes a folder with a BF16 checkpoint, and returns the folder of its quantised copy.
FORMAT_WRITERS: dict[str, Callable[[Path], Path]] = {
    "bf16": lambda folder: folder,
    "fp8-channel": partial(write_fp8_copy, variant_name="compressed-channel"),
    "fp8-blocks": partial(write_fp8_copy, variant_name="fp8-blocks"),
    "mxfp4": partial(write_four_bit_copy, variant_name="compressed-mxfp4"),
    "nvfp4": partial(write_four_bit_copy, variant_name="modelopt-nvfp4"),
    "int4": partial(write_four_bit_copy, variant_name="compressed-int4"),
    "awq": partial(write_four_bit_copy, variant_name="awq"),
    "gptq": partial(write_four_bit_copy, variant_name="gptq"),
    "gptq-act-order": partial(write_four_bit_copy, variant_name="gptq-act-order"),
}


def write_family(row: FamilyRow, parent: Path) -> Path:
    folder = parent / "model"
    case = all_cases()[row.case]

    def fill_and_edit(model: PreTrainedModel) -> None:
        _fill_weights(model)
        if case.edit:
            case.edit(model)

    with no_init_weights():
        replace(case, edit=fill_and_edit).write(folder, torch.bfloat16, **row.sizes)
    return folder


def _fill_weights(model: PreTrainedModel) -> None:
    """Repeats one run of random numbers, since drawing every weight would take most of the benchmark's time."""
    model.tie_weights()
    numbers = (WEIGHT_STD * torch.randn(NUM_RANDOM_NUMBERS)).bfloat16()
    for name, tensor in model.state_dict().items():
        for part in tensor.view(-1).split(len(numbers)):
            part.copy_(numbers[: len(part)])
        if tensor.dim() == 1 and not name.endswith("bias"):  # It is a norm's weight, or another factor.
            tensor.add_(1)


def write_format(name: str, parent: Path) -> Path:
    """Quantising is slow, so one layer of Llama is quantised and then stored several times."""
    one_layer = LLAMA_1B._replace(sizes=LLAMA_1B.sizes | {"num_hidden_layers": 1})
    folder = FORMAT_WRITERS[name](write_family(one_layer, parent))

    weights_file = folder / "model.safetensors"
    tensors = {
        name.replace(".layers.0.", f".layers.{index}."): tensor.clone()
        for name, tensor in load_file(weights_file).items()
        for index in range(NUM_FORMAT_LAYERS)
    }
    save_file(tensors, weights_file)
    configure(folder, num_hidden_layers=NUM_FORMAT_LAYERS)
    return folder
