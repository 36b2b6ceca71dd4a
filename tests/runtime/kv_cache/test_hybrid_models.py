"""Real models with window pages or state pages: snapshots, several ranks, the self-check, and what is refused."""

import pytest

from engine_harness import Harness, Oracle, assert_same_bits, oracle_for
from family_harness import all_cases
from faulty_kernels import Card
from overlap_checks import prompt
from ranks import sharded
from specfleet_api.pod import StartError
from specfleet_api.settings import DrafterSettings, EngineSettings
from specfleet_api.stats import SelfCheck
from specfleet_kernels.cpu.backend import CpuKernels
from specfleet_runtime.engine.engine import Engine
from specfleet_runtime.runner.startup import build
from specfleet_runtime.sampling.params import SamplingParams
from specfleet_runtime.spec_decode import prober

SEEDED = SamplingParams(temperature=0.8, seed=5)
PROMPT = list(prompt(0, 150))
ROOMY = {"kv_cache_size": 16 << 20}
WINDOWS = "gemma4-moe"
STATES = "qwen3.5"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("hybrid") for name in (WINDOWS, STATES)}
    for name, folder in folders.items():
        all_cases()[name].write(folder)
    return folders


def assert_later_prompts_reuse_pages_and_keep_their_bits(harness, oracle):
    """Requests without a tenant get nothing from the prefix cache, and so give the bits to expect."""
    answer = harness.generate([PROMPT], 120, 0, SEEDED)
    oracle.texts = [PROMPT + answer[0].tokens]
    assert_same_bits(harness.generate([PROMPT], 120, 4, SEEDED, tenant="a"), answer)
    assert harness.accepted > 60

    next_turn = [*oracle.texts[0], 1, 2, 3]
    first_branch = [*PROMPT[:70], 4]
    second_branch = [*PROMPT[:70], 5]
    for tokens, num_cached in [(PROMPT, 128), (next_turn, 256), (first_branch, None), (second_branch, 64)]:
        outputs = harness.generate([tokens], 5, 0, SEEDED, tenant="a")
        assert_same_bits(outputs, harness.generate([tokens], 5, 0, SEEDED))
        assert num_cached in (None, outputs[0].cached)


@pytest.mark.parametrize("name", [WINDOWS, STATES])
def test_a_prompt_an_answer_and_a_shared_start_are_each_reused(folders, name):
    oracle = oracle_for([], [])
    harness = Harness(CpuKernels(1), folders[name], [oracle], **ROOMY)
    harness.engine.runner.graph_runner.cache.memory.fill_(0xFF)  # This is NaN in every type.
    assert_later_prompts_reuse_pages_and_keep_their_bits(harness, oracle)


@pytest.mark.parametrize(
    ("name", "tp_size", "pp_size"),
    [
        (STATES, 1, 2),
        pytest.param(STATES, 2, 1, marks=pytest.mark.slow),
        pytest.param(WINDOWS, 1, 2, marks=pytest.mark.slow),
        pytest.param(WINDOWS, 2, 1, marks=pytest.mark.slow),
    ],
)
def test_workers_follow_the_drivers_windows_and_snapshots(folders, name, tp_size, pp_size):
    oracle = oracle_for([], [])
    with sharded(folders[name], tp_size, pp_size, [oracle], **ROOMY) as harness:
        assert_later_prompts_reuse_pages_and_keep_their_bits(harness, oracle)


@pytest.mark.parametrize("name", [WINDOWS, STATES])
def test_a_sound_card_passes_the_self_check(folders, name, monkeypatch):
    card = Card()
    monkeypatch.setattr(build, "DeviceTokenBuffer", card.token_buffer)
    engine = Engine(EngineSettings(str(folders[name]), **ROOMY), card)
    assert engine.runner.graph_runner.cache.layout.is_hybrid
    assert engine.info.self_check == SelfCheck()


class SecondGuessOracle(Oracle):
    """Drafts one level, whose likelier token is wrong. Only a model that verifies trees gains from it."""

    def nodes_for(self, request):
        return super().nodes_for(request)[:2]


@pytest.mark.parametrize(("name", "gains"), [(WINDOWS, True), (STATES, False)])
def test_probes_promise_no_gain_from_branches_that_the_model_cannot_verify(folders, name, gains, monkeypatch):
    monkeypatch.setattr(prober, "PROBE_TIME_SHARE", 1e6)  # As many positions as possible are probed.
    oracle = SecondGuessOracle()
    [plain] = Harness(CpuKernels(1), folders[name], (), warm=False, **ROOMY).generate([PROMPT], 60, 0, SEEDED)
    oracle.texts = [PROMPT + plain.tokens]
    harness = Harness(CpuKernels(1), folders[name], [oracle], warm=False, **ROOMY)
    harness.generate([PROMPT], 60, 1, SEEDED)

    probes = harness.engine.stats().probes
    assert probes.count > 10
    assert (harness.accepted > 0) == gains
    assert (probes.cost[1] / probes.tokens[1] < 0.9) == gains


def test_a_recurrent_model_is_refused_as_a_draft_model_and_in_a_pool(folders, tiny):
    with pytest.raises(StartError, match="cannot be a draft model: it has recurrent layers"):
        Harness(CpuKernels(1), tiny, [DrafterSettings("model", str(folders[STATES]))])
    with pytest.raises(StartError, match="cannot be a draft model: it has recurrent layers"):
        Harness(CpuKernels(1), folders[STATES], (), serves_drafts=True)
