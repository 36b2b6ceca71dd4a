"""The starter set and this repository's workflow, on SmolLM2-135M as it is and with damaged weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import damage
from serving import SPECFLEET, Server
from specfleet_checks.golden import cases
from specfleet_checks.golden.judging import judge

pytestmark = pytest.mark.hub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKOUT = Path(__file__).parents[2]


def serving(folder, model, *flags):
    return Server(folder, model, "--max-context", 512, "--kv-cache-size", "64Mi", *flags)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), MODEL) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def recorded(unchanged, tmp_path_factory):
    """The committed baseline comes from one processor, and a close choice may fall the other way on this one."""
    unchanged.set_k(0)
    path = tmp_path_factory.mktemp("baseline") / "json"
    assert evaluate(unchanged.url, "--record", path).returncode == 0
    return path


def evaluate(*arguments):
    result = subprocess.run([SPECFLEET, "eval", *arguments], capture_output=True, text=True)
    print(result.stdout, result.stderr)
    return result


def workflow(url, runner, **changes):
    """Runs the action's own script, with the inputs that the workflow gives it."""
    steps = yaml.safe_load((CHECKOUT / ".github/workflows/golden.yml").read_text())["jobs"]["golden"]["steps"]
    [inputs] = [
        step["with"] | {"url": url} | changes for step in steps if step.get("uses") == "./.github/actions/golden"
    ]
    steps = yaml.safe_load((CHECKOUT / ".github/actions/golden/action.yml").read_text())["runs"]["steps"]
    [step] = [step for step in steps if "env" in step]
    env = {name: inputs.get(value.split()[1].removeprefix("inputs."), "") for name, value in step["env"].items()}
    (runner / "specfleet").symlink_to(Path(sys.executable).parents[1])
    env |= {"RUNNER_TEMP": str(runner), "GITHUB_STEP_SUMMARY": str(runner / "summary.md")}
    return subprocess.run(["bash", "-ec", step["run"]], cwd=CHECKOUT, env=os.environ | env).returncode


def test_an_unchanged_model_passes_word_for_word_at_another_k_and_concurrency(unchanged, recorded, tmp_path):
    unchanged.set_k(5)
    starter = (CHECKOUT / "runtime/specfleet_checks/golden/starter.jsonl").read_text().splitlines()
    (tmp_path / "set.json").write_text(json.dumps([json.loads(line) | {"similarity": 1} for line in starter]))
    files = "--set", tmp_path / "set.json", "--baseline", recorded
    assert evaluate(unchanged.url, *files, "--concurrency", "24").returncode == 0


def test_the_committed_baseline_answers_the_starter_set(recorded):
    ours, theirs = (json.loads(p.read_text())["answers"] for p in (recorded, CHECKOUT / ".github/golden-baseline.json"))
    assert [row["request"] for row in ours] == [row["request"] for row in theirs]
    results = [judge(case, row["answer"], None, 0) for case, row in zip(cases.read(cases.STARTER), theirs, strict=True)]
    assert sum(result.outcome == "passed" for result in results) >= 18


def test_the_workflow_passes_an_unchanged_model(unchanged, recorded, tmp_path):
    assert workflow(unchanged.url, tmp_path, baseline=str(recorded)) == 0
    assert "Golden check: Passed" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("bits", [pytest.param(5, marks=pytest.mark.slow), 4, pytest.param(3, marks=pytest.mark.slow)])
def test_the_workflow_stops_a_model_with_damaged_weights(tmp_path, bits):
    with serving(tmp_path, damage.rounded(MODEL, tmp_path / "model", bits)) as damaged:
        assert workflow(damaged.ready().url, tmp_path) == 1
    assert "Golden check: Drifted" in (tmp_path / "summary.md").read_text()
    assert "<failure" in (tmp_path / "golden/junit.xml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--weights", "fp8"), ("--kv-cache", "bf16")])
def test_the_committed_baseline_passes_each_precision(tmp_path, flags):
    with serving(tmp_path, MODEL, *flags) as server:
        assert workflow(server.ready().url, tmp_path) == 0
