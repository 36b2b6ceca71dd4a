"""What every back end's small elementwise kernels must do. Subclass `NormChecks` beside a `kernels` fixture."""

import math

import pytest
import torch
from torch.nn.functional import gelu, rms_norm

from kernel_checks import empty_norm, normal, run_norm, same_norm
from specfleet_kernels.interface import GELU_TANH

EPS = 0.01


def run_add_normalized(kernels, x, residual, norm=None):
    x, out, weight = (each.clone().to(kernels.device) for each in (x, residual, normal(x.shape[1], seed=2)))
    kernels.add_normalized(x, weight, EPS, out, 0.75, norm)
    assert not x.any()
    return out.cpu()


def run_soft_cap(kernels, x):
    x = x.clone().to(kernels.device)
    kernels.soft_cap(x, 30.0)
    return x.cpu()


def run_activate(kernels, gates, ups):
    out = torch.empty_like(gates, dtype=torch.bfloat16, device=kernels.device)
    kernels.activate(gates.to(kernels.device), ups.to(kernels.device), 64, GELU_TANH, out)
    return out.cpu()


class NormChecks:
    def test_gates_join_their_columns_of_the_ups_with_the_same_bits_alone(self, kernels):
        gates = normal(5, 320) * torch.logspace(-2, 2, 5)[:, None]
        ups = normal(5, 448, seed=1)
        out = run_activate(kernels, gates, ups)
        torch.testing.assert_close(out, (gelu(gates, approximate="tanh") * ups[:, 64:384]).bfloat16())
        assert torch.equal(run_activate(kernels, gates[3:4], ups[3:4]), out[3:4])

    @pytest.mark.parametrize("width", [64, 2880])
    def test_a_blocks_result_is_normalised_added_and_scaled_with_the_same_bits_alone(self, kernels, width):
        x = normal(5, width) * torch.logspace(-2, 3, 5)[:, None]
        residual = normal(5, width, seed=1)
        norm = empty_norm(kernels, 5, width)
        out = run_add_normalized(kernels, x, residual, norm)

        torch.testing.assert_close(out, 0.75 * (residual + rms_norm(x, [width], normal(width, seed=2), EPS)))
        assert same_norm(norm, run_norm(kernels, out))
        assert torch.equal(run_add_normalized(kernels, x[3:4], residual[3:4]), out[3:4])

    def test_a_soft_cap_is_a_scaled_tanh_with_the_same_bits_alone(self, kernels):
        x = normal(5, 4160) * torch.logspace(-3, 4, 5)[:, None]
        x[0, :4] = torch.tensor([0, math.inf, -math.inf, math.nan])
        capped = run_soft_cap(kernels, x)
        torch.testing.assert_close(capped, 30 * torch.tanh(x / 30), rtol=1e-5, atol=2e-5, equal_nan=True)
        assert torch.equal(run_soft_cap(kernels, x[3:4]), capped[3:4])
