import re

import machine_code
from budgets import assert_within_budget
from compile_checks import CompileChecks
from gpu_cases import gated_delta


class TestGatedDelta(CompileChecks):
    cases = gated_delta.cases


def test_the_recurrence_keeps_its_tile_in_one_layout_and_stays_within_its_budget(compiler):
    case = next(gated_delta.cases(90))
    _, kernel, _ = compiler.submit(case.launch, 90).result()
    assert not re.search(r"convert_layout .*tensor<128x16x", kernel.ttgir)
    assert_within_budget("The number of instructions for a row", machine_code.longest_loop(kernel.sass), 565)
