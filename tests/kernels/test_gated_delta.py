from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from gated_delta_checks import GatedDeltaChecks, Layer, Rows
from kernel_checks import BF16, REFERENCE
from specfleet_kernels.compared import ComparedKernels
from specfleet_kernels.cpu.backend import CpuKernels


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(threads=2)


class TestCpu(GatedDeltaChecks):
    pass


def test_the_reference_agrees_with_the_chunked_rule_of_transformers():
    num_tokens, head_dim = 70, 64
    layer = Layer(REFERENCE, num_key_heads=2, num_value_heads=4)
    weights = layer.weights
    qkvz, ba = map(torch.stack, zip(*(layer.inputs(2 * position) for position in range(num_tokens)), strict=True))
    b, a = ba[None, :, :, :4].unbind(2)

    channels = qkvz[:, :8].flatten(1).T[None]
    mixed = qwen.causal_conv1d_fn(channels, weights.conv.transpose(1, 2).flatten(0, 1), activation="silu")
    query, key, value = mixed.mT.unflatten(2, (-1, head_dim)).split([2, 2, 4], 2)
    log_decay = weights.decay[:, 0] * functional.softplus(a + weights.decay[:, 1])
    outputs, _ = qwen.torch_chunk_gated_delta_rule(
        query, key, value, log_decay, b.sigmoid(), use_qk_l2norm_in_kernel=True
    )
    normed = functional.rms_norm(outputs[0] * head_dim**0.5, (head_dim,), weights.norm, weights.norm_eps)
    expected = (normed * functional.silu(qkvz[:, 8:])).flatten(1)

    actual = torch.stack(list(layer.run(Rows(0, 0, num_tokens)).values()))
    torch.testing.assert_close(actual.float(), expected, **BF16)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_the_comparison_with_the_reference_notices_a_lost_state(kernels, is_faulty):
    class Forgetful(CpuKernels):
        def gated_delta(self, qkvz, ba, weights, metadata, state, out):
            super().gated_delta(qkvz, ba, weights, metadata, replace(state, pages=state.pages * 0), out)

    layer = Layer(kernels, num_key_heads=2, num_value_heads=4)
    layer.run(Rows(1, 0, 5), Rows(0, 0, 20))
    layer.kernels = ComparedKernels(Forgetful(1) if is_faulty else kernels)
    with layer.kernels.comparing() as errors:
        layer.run(Rows(0, 19, 22), Rows(1, 5, 6), pads=False)
    assert (errors["gated_delta"] > 1) == is_faulty
