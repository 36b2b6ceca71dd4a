import pytest
from safetensors.torch import save_file

from engine_harness import Harness
from learning_checks import check_a_captured_head_follows_its_module_after_each_swap, random_head
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.spec_decode.drafters.recurrent.config import RecurrentConfig


def test_a_captured_head_follows_its_module_after_each_swap(tmp_path):
    check_a_captured_head_follows_its_module_after_each_swap(CpuKernels(1), tmp_path)


def test_a_head_for_another_model_is_refused_by_its_shape(tiny, tmp_path):
    save_file(random_head(RecurrentConfig.for_target(258, 96), seed=0), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StartError, match=r"as recurrent: .* has the shape \[96\], but this model needs \[64\]"):
        Harness(CpuKernels(1), tiny, [DrafterSettings("recurrent", str(tmp_path))])
