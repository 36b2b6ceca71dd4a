import json
from itertools import islice

import pytest

from learning_bench.__main__ import judge, parse_args, run
from learning_bench.tasks import KINDS, prompts


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_never_repeat_and_differ_in_more_than_their_numbers(kind):
    sample = list(islice(prompts(kind), 300))
    assert sample[:20] == list(islice(prompts(kind), 20))
    assert len(set(sample)) == len(sample)
    assert len({"".join(filter(str.isalpha, prompt)) for prompt in sample}) > 0.97 * len(sample)


@pytest.mark.slow
async def test_it_runs_through_a_turn_of_the_traffic_on_a_tiny_model(tiny, tmp_path):
    arguments = ["writing", "code", "--minutes=0.5", "--rounds=2", f"--model={tiny}", f"--results={tmp_path}"]
    phases = await run(parse_args(arguments))
    assert all(any(point.training_share for point in phase.points) for phase in phases)
    assert "P99 while learning" in judge(phases).figure
    assert [phase["kind"] for phase in json.loads((tmp_path / "learning.json").read_text())["phases"]] == arguments[:2]
    assert "Speed over K = 0" in (tmp_path / "learning.svg").read_text()
