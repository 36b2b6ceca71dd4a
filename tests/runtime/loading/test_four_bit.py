"""4-bit checkpoints: each format beside its own library, whole models, ranks, padding and sizes."""

import random
import shutil

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny_model
from engine_harness import Harness
from family_harness import all_cases
from four_bit_checkpoints import VARIANTS, write_four_bit_copy
from fp8_checkpoints import configure
from planned_bytes import assert_predicted_bytes_are_exact
from specfleet_api.pod import StartError
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_kernels.reference import ReferenceKernels
from specfleet_runtime.loading.checkpoint import Checkpoint
from specfleet_runtime.loading.config import LoadConfig
from specfleet_runtime.loading.loader import WeightLoader
from specfleet_runtime.loading.quantization.bf16 import BF16
from specfleet_runtime.loading.quantization.registry import read_rows
from specfleet_runtime.loading.weight_spec import INPUT_AXIS, OUTPUT_AXIS, FusedRows, MatrixSpec
from specfleet_runtime.sizing.planned_model import PlannedModel
from thread_ranks import read_sharded
from transformers_reference import divergence, expected_for, load, read_with

TOKENS = random.Random(0).choices(range(256), k=40)
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_attention_heads": 4}
EXPERTS = {"family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
DOWN = "model.layers.0.mlp.down_proj"
MAX_DIVERGENCE = 5e-5


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    tiny_model.write(root / "dense", **SIZES, num_key_value_heads=2, initializer_range=0.04)
    tiny_model.write(root / "experts", **SIZES, **EXPERTS, initializer_range=0.04)
    return root


@pytest.fixture
def exact(originals, tmp_path):
    return shutil.copytree(originals / "dense", tmp_path / "exact")


@pytest.fixture
def exact_experts(originals, tmp_path):
    return shutil.copytree(originals / "experts", tmp_path / "exact")


def loader_for(folder):
    return WeightLoader(Checkpoint(str(folder)), LoadConfig(ReferenceKernels(), BF16, max_num_tokens=1))


def tensors_of(folder, matrix):
    tensors = load_file(folder / "model.safetensors")
    return {name.removeprefix(f"{matrix}."): tensor for name, tensor in tensors.items() if name.startswith(matrix)}


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_runs_as_dequantized(stored, exact):
    assert divergence(read_with(load(stored), TOKENS), expected_for(exact, TOKENS)) < MAX_DIVERGENCE


@pytest.mark.parametrize("variant", [name for name in VARIANTS if "compressed" in name and "act-order" not in name])
def test_compressed_tensors_dequantizes_as_we_do(exact, variant):
    stored = write_four_bit_copy(exact, variant)
    config = VARIANTS[variant].quantization_config
    scheme = QuantizationScheme.model_validate(config["config_groups"]["group_0"])
    expected = BaseCompressor.get_value_from_registry(config["format"]).decompress(tensors_of(stored, DOWN), scheme)

    ours = loader_for(stored).read_dense("", MatrixSpec(DOWN, 256, 384))
    torch.testing.assert_close(ours, expected["weight"].float(), rtol=2**-7, atol=0)  # The library works in BF16.


def test_transformers_dequantizes_stacked_mxfp4_blocks_as_we_do(exact):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 128, 2, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(115, 130, (3, 128, 2), dtype=torch.uint8, generator=generator)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    save_file({f"{name}_blocks": blocks, f"{name}_scales": scales}, exact / "model.safetensors")
    configure(exact, quantization_config={"quant_method": "mxfp4"})

    up = MatrixSpec(name, 64, 64, rows=FusedRows((1, 1), 1), transposed=True).for_expert(2, num_experts=3)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[2, :, 1::2].T
    assert torch.equal(loader_for(exact).read_dense("", up), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_slice_of_a_matrix_has_exactly_its_values_and_zeros_for_padding(exact, variant):
    stored = write_four_bit_copy(exact, variant)
    whole = tensors_of(exact, DOWN)["weight"]
    loader = loader_for(stored)
    cuts = [
        (INPUT_AXIS, range(128, 384), None),
        (INPUT_AXIS, range(96, 192), None),  # through groups
        (INPUT_AXIS, range(75, 150), None),  # through bytes
        (INPUT_AXIS, range(96, 384), 96),  # in heads that need padding
        (OUTPUT_AXIS, range(50, 150), None),
    ]
    for axis, local_range, head_dim in cuts:
        spec = MatrixSpec(DOWN, 256, 384, axis, local_range, head_dim)
        [matrix] = loader.read_matrices("", [spec])
        stays_in_four_bits = VARIANTS[variant].name == "int4" or axis == OUTPUT_AXIS or local_range.start == 128
        assert matrix.current_format.is_quantized or not stays_in_four_bits
        rtol = 1e-6 if matrix.current_format.is_quantized else 2**-8
        torch.testing.assert_close(loader.read_dense("", spec), spec.slice_matrix(whole), rtol=rtol, atol=0)

    rows = torch.tensor([200, 3])
    torch.testing.assert_close(read_rows(loader.checkpoint, DOWN, (256, 384), rows), whole[rows], rtol=1e-6, atol=0)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "mxfp4-blocks"])
def test_a_model_runs_as_its_dequantized_copy_and_is_no_larger_than_its_files(exact, variant):
    stored = write_four_bit_copy(exact, variant)
    assert_runs_as_dequantized(stored, exact)
    assert_predicted_bytes_are_exact(stored, fp8=False, tp_size=1, pp_size=1)

    planned = PlannedModel(str(stored))
    assert planned.formats.name == VARIANTS[variant].name
    padding_bytes = 2 * (320 - 258) * 256 * 2  # of the two tables, which is negligible with a real vocabulary
    assert planned.partition().weight_bytes - padding_bytes < 1.1 * (stored / "model.safetensors").stat().st_size


@pytest.mark.parametrize("variant", ["mxfp4-blocks", "modelopt-nvfp4", "awq", "gptq-act-order"])
def test_experts_run_whole_and_over_tensor_ranks(exact_experts, variant):
    stored = write_four_bit_copy(exact_experts, variant, skip=["self_attn"] if variant == "mxfp4-blocks" else [])
    expected = expected_for(exact_experts, TOKENS)
    assert divergence(read_with(load(stored), TOKENS), expected) < MAX_DIVERGENCE
    assert divergence(read_sharded(stored, 4, tokens=TOKENS), expected) < MAX_DIVERGENCE
    assert_predicted_bytes_are_exact(stored, fp8=False, tp_size=4, pp_size=1)


@pytest.mark.parametrize("variant", ["modelopt-nvfp4", "gptq-act-order"])
def test_logits_have_the_same_bits_at_every_k_and_stats_name_the_format(exact, variant):
    harness = Harness(CpuKernels(1), write_four_bit_copy(exact, variant))
    assert (harness.engine.info.weights, harness.engine.info.activations) == (VARIANTS[variant].name, "bf16")

    prompts = [TOKENS[:9], TOKENS[9:]]
    [alone] = harness.generate(prompts[:1], 48, k=0)
    for k in (1, 3, 5):
        batched, _ = harness.generate(prompts, 48, k=k)
        assert torch.equal(torch.stack(batched.logits), torch.stack(alone.logits))
    assert harness.accepted > 0


@pytest.mark.parametrize(
    ("variant", "declaration"),
    [
        ("modelopt-nvfp4", {"ignore": ["lm_head", "model.language_model.layers.0*", "*.self_attn.*"]}),
        ("compressed-int4", {"ignore": ["lm_head", "re:.*self_attn", r"re:model\.layers\.0\."]}),
        ("awq", {"modules_to_not_convert": ["self_attn", "model.layers.0"]}),
        ("gptq", {"dynamic": {"-:.*attn.*": {}, r"-:model\.layers\.0\.": {}}}),
    ],
)
def test_matrices_that_a_config_excludes_stay_in_16_bits_and_are_planned_so(exact, variant, declaration):
    stored = write_four_bit_copy(exact, variant, skip=["self_attn", "layers.0."])
    configure(stored, quantization_config=VARIANTS[variant].quantization_config | declaration)
    assert_runs_as_dequantized(stored, exact)
    assert_predicted_bytes_are_exact(stored, fp8=False, tp_size=1, pp_size=1)
    assert_predicted_bytes_are_exact(stored, fp8=True, tp_size=2, pp_size=2)


def test_mixed_precision_gives_each_matrix_and_the_lm_head_its_own_format(exact):
    def quantize_attention_to_fp8(tensors):
        for name in [name for name in tensors if "self_attn" in name]:
            tensors[name] = (tensors[name] * 1024).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.tensor(1 / 1024)
            dequantized[name] = tensors[name].float() / 1024

    dequantized = {}
    stored = write_four_bit_copy(exact, "modelopt-nvfp4", skip=["self_attn"], only=("_proj.weight", "lm_head.weight"))
    rewrite(stored, quantize_attention_to_fp8)
    rewrite(exact, lambda tensors: tensors.update(dequantized))
    layers = {name.removesuffix(".weight"): {"quant_algo": "FP8"} for name in dequantized}
    for name in ("lm_head", "model.layers.0.mlp", "model.layers.1.mlp"):
        layers[name] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    configure(stored, quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})

    assert_runs_as_dequantized(stored, exact)
    assert_predicted_bytes_are_exact(stored, fp8=True, tp_size=2, pp_size=1)
    assert PlannedModel(str(stored)).formats.name == "nvfp4+fp8"


def test_kimis_first_nvfp4_release_loads_under_its_shorter_names(tmp_path):
    def shorten_names(tensors):
        for name in list(tensors):
            tensors[name.replace("language_model.model.layers.", "language_model.layers.")] = tensors.pop(name)

    exact = tmp_path / "exact"
    all_cases()["kimi-k2.5"].write(exact, hidden_size=128, intermediate_size=128, moe_intermediate_size=128)
    stored = write_four_bit_copy(exact, "modelopt-nvfp4", skip=["self_attn", "vision_tower", "mm_projector"])
    expected = read_with(load(stored), TOKENS)

    rewrite(stored, shorten_names)
    assert any(name.startswith("language_model.layers.") for name in load_file(stored / "model.safetensors"))
    configure(stored, quantization_config={"quant_algo": "NVFP4", "ignore": ["language_model.layers.*.self_attn*"]})
    assert torch.equal(read_with(load(stored), TOKENS), expected)
    assert_predicted_bytes_are_exact(stored, fp8=False, tp_size=2, pp_size=1)


def test_a_gptq_zero_point_of_zero_survives_the_first_version_of_the_format(exact):
    rewrite(exact, lambda tensors: tensors[f"{DOWN}.weight"][::3].abs_())
    stored = write_four_bit_copy(exact, "gptq-act-order")
    assert torch.equal(loader_for(stored).read_dense("", MatrixSpec(DOWN, 256, 384)), tensors_of(exact, DOWN)["weight"])


def test_autogptqs_biases_of_zeros_are_ignored_and_any_other_is_refused(exact):
    stored = write_four_bit_copy(exact, "gptq")
    rewrite(stored, lambda tensors: tensors.update({f"{DOWN}.bias": torch.zeros(256)}))
    load(stored)
    rewrite(stored, lambda tensors: tensors[f"{DOWN}.bias"].add_(1))
    with pytest.raises(StartError, match=f"{DOWN}.bias"):
        load(stored)


@pytest.mark.parametrize(
    ("variant", "suffix", "change", "cause"),
    [
        ("awq", "scales", lambda scales: scales[:2].clone(), r"has the shape \[2, 256\]"),
        ("gptq", "g_idx", lambda groups: groups + 1, "does not put the inputs into groups of 128"),
        ("modelopt-nvfp4", "weight_scale", lambda scales: scales.float(), "is stored as torch.float32"),
        ("modelopt-nvfp4", "weight_scale_2", lambda scale: scale.repeat(2), "must be one number"),
    ],
)
def test_a_tensor_that_does_not_suit_its_format_is_named(exact, variant, suffix, change, cause):
    stored = write_four_bit_copy(exact, variant)
    name = f"{DOWN}.{suffix}"
    rewrite(stored, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(StartError, match=f"{name} .*{cause}"):
        load(stored)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "AWQ in the layout 'gemv'"),
        ({"quant_method": "awq", "zero_point": False}, "AWQ without zero points"),
        ({"quant_method": "gptq", "bits": 8}, "GPTQ in 8 bits"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*down_proj": {"bits": 8}}}, "GPTQ in 8 bits"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "is invalid"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "'MXFP8'"),
    ],
)
def test_other_variants_are_refused_by_name_from_the_config(exact, config, cause):
    configure(exact, quantization_config=config)
    with pytest.raises(StartError, match=cause):
        PlannedModel(str(exact))


def test_fp8_activations_are_refused_for_4_bit_weights(exact):
    with pytest.raises(StartError, match="have 4 bits"):
        load(write_four_bit_copy(exact, "awq"), activations="fp8")
