import re

import pytest

from specfleet_sandbox.demo import scenario
from specfleet_sandbox.demo.watch import is_condition_true
from specfleet_sandbox.display import Display


@pytest.fixture(scope="module")
def outcome(sandbox):
    """The demo itself. It raises if a request fails, the stable pod restarts, or a step does not happen."""
    return scenario.run(sandbox, Display())


def test_real_prompts_are_answered_through_the_service(outcome):
    assert "Paris" in outcome.replies[0]
    assert "def " in outcome.replies[1]


def test_a_stream_goes_on_after_its_pod_is_killed(outcome):
    stream = outcome.killed_stream
    assert stream.text.startswith(stream.text_before_kill)
    assert 0 < len(stream.text_before_kill) < len(stream.text)


def test_k_falls_and_recovers_within_one_revision(outcome):
    high, low, recovered = outcome.k
    assert low <= 1 < min(high, recovered)
    assert outcome.before_rollout.latest_revision == outcome.before_rollout.stable_revision
    assert [event.reason for event in outcome.events].count("KChanged") >= 2


def test_the_slower_revision_is_rolled_back_and_stays_visibly_failed(outcome):
    status = outcome.after_rollback
    assert status.stable_revision == outcome.before_rollout.stable_revision != status.latest_revision
    assert status.canary_revision is None
    assert status.ready_replicas == 1
    assert [kind for kind in ("Ready", "Reconciling", "Stalled", "Available") if is_condition_true(status, kind)] == [
        "Stalled",
        "Available",
    ]


def test_events_give_the_reason_with_its_figures(outcome):
    canary = outcome.after_rollback.latest_revision
    by_reason = {event.reason: event for event in outcome.events if event.message.startswith(f"Revision {canary}")}
    assert by_reason["RolloutStarted"].time <= by_reason["SLOBreached"].time <= by_reason["RolledBack"].time
    assert re.search(r"timePerToken P90 is [0-9.]+m?s, over the limit of [0-9]+ms", by_reason["RolledBack"].message)
    changes = [event.message for event in outcome.events if event.reason == "KChanged"]
    assert all(re.search(r"acceptance is [0-9]+% in [0-9]+ sampled drafts", message) for message in changes[:2])
