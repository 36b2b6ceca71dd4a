import pytest

from cpu_bench.figures import beside, paired

BASE = [1.0, 2.0, 4.0, 1.5]


@pytest.mark.parametrize(
    ("slowdowns", "met"),
    [([1.10, 1.09, 1.11, 1.10], False), ([1.02, 1.01, 1.02, 1.03], True), ([1.3, 0.8, 1.2, 1.0], True)],
    ids=["slower", "within the allowance", "undecided"],
)
def test_a_cell_is_missed_only_if_its_whole_interval_lies_under_the_target(slowdowns, met):
    tried = [time * slowdown for time, slowdown in zip(BASE, slowdowns, strict=True)]
    assert paired("cell", tried, BASE, BASE).met == met


def test_a_missed_ratio_says_so_and_ends_with_its_figure():
    assert str(beside("One stream", 30, 20, 2.0)) == "MISSED One stream: 30.0 against 20.0 tokens/s. Target 2.0x: 1.50x"
