from family_harness import all_cases
from model_bench import __main__ as model_bench
from model_bench.checkpoints import write_family
from model_bench.families import FAMILY_ROWS, row
from specfleet_kernels.cpu.backend import CpuKernels


def test_each_row_resizes_a_case_of_the_tests():
    assert {each.case for each in FAMILY_ROWS.values()} <= set(all_cases())


def test_a_row_is_measured_beside_llama(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILY_ROWS, "small", row("mixtral", 2, 128, 256, (2, 1, 64), num_local_experts=4))
    kernels = CpuKernels(1)
    llama = model_bench.Stream(kernels, write_family(row("llama", 1, 64, 64, (1, 1, 64)), tmp_path), "fp8")
    result = model_bench.measure("small", kernels, llama)

    # A step reads two of the four experts, and the LM head. Scales and the head's correction add to a byte for each.
    num_active = 2 * (384 * 128 + 2 * 3 * 256 * 128) + 6144 * 128
    assert num_active < result.bytes_per_step < 1.1 * num_active
    assert result.speed_ratio.estimate > 0
