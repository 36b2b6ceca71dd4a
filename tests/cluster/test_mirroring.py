"""Real pods go through a step of 0 behind a real gateway, under traffic."""

import itertools
import time

import pytest

import tiny_model
from host_folder import mounted
from specfleet_sandbox.demo import traffic, workload
from specfleet_sandbox.demo.watch import DeploymentWatch, is_condition_true

pytestmark = pytest.mark.slow

NAME = "mirrored"
TIMEOUT_SECONDS = 600
PROMPTS = ("Short", "Long " * 40)  # Each byte is a token.


def requests():
    for prompt in itertools.cycle(PROMPTS):
        time.sleep(0.2)
        yield {"prompt": prompt, "max_tokens": 16, "temperature": 1, "seed": 1}


def test_a_refusing_revision_meets_no_client_and_a_good_one_is_promoted_with_the_same_answers(cluster, tmp_path):
    for name, seed in (("good", 0), ("other", 1)):
        tiny_model.write(tmp_path / name, seed)
    watch = DeploymentWatch(cluster, NAME)

    def apply(model, max_context):
        manifest = workload.deployment(
            NAME,
            podTemplate={"spec": mounted(tmp_path, "/models")},
            resources={"limits": {"cpu": 1}, "requests": {"cpu": "50m"}},
            gateway={"redaction": "Secrets", "replicas": 1, "resources": {"requests": {"cpu": "50m"}}},
            slo={"timeToFirstToken": {"limit": "5m"}},  # No machine is too slow for this.
            rollout={"stepDuration": "15s", "keepWarm": "0s"},
        )
        manifest["spec"]["model"] = {"name": f"/models/{model}", "maxContext": max_context, "kvCache": {"size": "16Mi"}}
        cluster.apply(manifest)

    apply("good", max_context=256)
    watch.until("it served", lambda status: is_condition_true(status, "Ready"), TIMEOUT_SECONDS)
    with traffic.to_service(cluster, NAME) as user, user.sending(requests()):
        apply("other", max_context=64)
        status = watch.until("a rollback", lambda status: status.rejection(status.latest_revision), TIMEOUT_SECONDS)
        assert status.history[0].reason == "RequestsRefused"
        assert "mirrored answers (100.0%) differed" in status.history[0].message

        apply("good", max_context=240)
        status = watch.until(
            "a promotion", lambda status: status.stable_revision == status.latest_revision, TIMEOUT_SECONDS
        )
        assert "mirrored answers (0.0%) differed" in status.history[0].message

    assert user.failures == []
    assert len({completion.text for completion in user.completions}) == len(PROMPTS)
    assert "MirrorSkipped" not in [event.reason for event in watch.events()]
