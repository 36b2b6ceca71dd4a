import pytest
import torch

from gated_delta_checks import GatedDeltaChecks, Layer, Rows
from specfleet_kernels.gpu import gated_delta
from specfleet_kernels.interface import ScratchMemoryError


class TestTriton(GatedDeltaChecks):
    pass


def test_a_sequence_may_have_more_spans_than_one_search_covers(kernels, monkeypatch):
    if kernels.device.type == "cpu":  # Each span is slow in the interpreter.
        monkeypatch.setattr(gated_delta, "SPANS_PER_SEARCH", gated_delta.tl.constexpr(2))
    length = 2 * gated_delta.SPANS_PER_SEARCH.value + 2
    expected = Layer(kernels).run(Rows(0, 0, length + 1))
    actual = Layer(kernels).run_all([Rows(0, 0, length, span_len=1)], [Rows(0, length, length + 1)])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_pass_too_large_for_scratch_memory_is_refused(kernels, monkeypatch):
    monkeypatch.setattr(kernels.launcher, "scratch", kernels.launcher.scratch[:500])
    with pytest.raises(ScratchMemoryError, match="3 rows of a gated delta layer"):
        Layer(kernels).run(Rows(0, 0, 2))
