"""The plugin as a process, against a stand-in API server: a real one does not proxy to pods on loopback."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from fleet_simulator import Fleet
from pod_model import Behaviour
from specfleet_api.pod import REVISION_LABEL
from specfleet_api.sections.learning import LearningStatus
from specfleet_cli.main import app
from specfleet_operator.kube.labels import SERVING_LABEL
from specfleet_operator.observe.scraper import POD_STATS

SLO = {"timePerToken": {"limit": "50ms"}}
PLUGIN = [sys.executable, "-c", "from specfleet_cli.plugin.commands import main; main()"]


class Cluster:
    """A rollout under way, whose canary is slow."""

    def __init__(self):
        self.fleet = Fleet(tick_seconds=1)
        self.forbidden = False
        self.patches = []
        self.fleet.start_steady(slo=SLO)
        self.fleet.apply("slow", slo=SLO)
        self.fleet.run_until(lambda: "slow" in self.fleet.serving())

    async def resource(self, request):
        if request.method == "PATCH":
            self.patches.append(await request.json())
        metadata = {"name": "chat", "namespace": "team", "generation": self.fleet.generation}
        status = self.fleet.status.model_dump(mode="json", by_alias=True, exclude_none=True)
        return web.json_response({"metadata": metadata, "spec": self.fleet.raw_spec, "status": status})

    async def pods(self, _):
        items = [
            {
                "metadata": {"name": name, "labels": {REVISION_LABEL: pod.replica.revision, SERVING_LABEL: "true"}},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            }
            for name, pod in self.fleet.pods.items()
        ]
        return web.json_response({"items": items})

    async def stats(self, request):
        if self.forbidden:
            raise web.HTTPForbidden
        pod = self.fleet.pods[request.match_info["pod"]]
        pod.counters.run(1, Behaviour(step_seconds=0.15, acceptance=0) if pod.model == "slow" else Behaviour(), True)
        pod.counters.stats.engine.k = 3
        return web.Response(body=POD_STATS.dump_json(pod.counters.stats), content_type="application/json")


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    cluster = Cluster()
    api = web.Application()
    api.router.add_route(
        "*", "/apis/specfleet.dev/v1alpha1/namespaces/team/speculativedeployments/chat", cluster.resource
    )
    api.router.add_get("/api/v1/namespaces/team/pods", cluster.pods)
    api.router.add_get("/api/v1/namespaces/team/pods/{pod}:8001/proxy/stats", cluster.stats)
    async with TestServer(api) as cluster.server:
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": str(cluster.server.make_url(""))}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "namespace": "team"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setenv("no_proxy", "*")
        yield cluster


async def run(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False)


async def test_status_sets_each_revisions_figures_against_the_slo(cluster):
    rows = {" ".join(line.split()) for line in (await run("status", "chat")).output.splitlines()}
    assert {"stable canary", "K in force 3 3", "timePerToken P99 20.5ms of 50ms 150ms OVER 50ms"} <= rows


async def test_status_gives_the_speedup_and_what_is_being_learned(cluster):
    status = cluster.fleet.status
    status.speedup = 1.62
    status.device_hours_saved = 12.5
    status.learning = LearningStatus(
        phase="Learning", message="Why.", since=0, lineage="a", learner="chat-1", drafter="ab" * 32, replicas=2
    )
    said = (await run("status", "chat")).output
    assert re.search(r"Speed-up +1.62x over K = 0 .*; 12.50 device-hours saved", said)
    assert re.search(r"Learning +On pod chat-1. Why. Replicas with drafter abababababab: 2.", said)


async def test_status_says_what_happens_next(cluster):
    cluster.fleet.send_command("pause")
    assert re.search(r"Next +the step to 50% in \d+s; the clock is stopped", (await run("status", "chat")).output)
    cluster.fleet.send_command("promote")
    said = (await run("why", "chat")).output
    previous = cluster.fleet.status.previous_revision
    assert f"for 60m more of traffic, in which a breach goes back to {previous}" in said
    assert f"the pods of {previous} stay" in said


async def test_a_watch_in_json_gives_a_line_for_each_reading_and_follows_a_rollback(cluster):
    watch = await asyncio.create_subprocess_exec(*PLUGIN, "status", "chat", "-w", "-ojson", stdout=subprocess.PIPE)
    try:
        frame = json.loads(await watch.stdout.readline())
        canary = frame["revisions"][1]
        assert (frame["state"], canary["k"], canary["acceptance"]) == ("Progressing", [3], 0)
        slow = pytest.approx(0.15, rel=0.05)
        assert canary["measures"][0] == {"name": "timePerToken", "percentile": 99, "value": slow, "limit": 0.05}
        cluster.fleet.send_command("abort")
        async for line in watch.stdout:
            frame = json.loads(line)
            if frame["state"] != "Progressing":
                break
        assert frame["state"] == "Degraded"
    finally:
        with contextlib.suppress(ProcessLookupError):
            watch.kill()
        await watch.communicate()


async def test_status_works_without_the_right_to_reach_pods_and_says_what_is_missing(cluster):
    cluster.forbidden = True
    result = await run("status", "chat")
    assert (result.exit_code, "pods/proxy: 403" in result.output) == (0, True)


async def test_why_and_history_give_the_evidence_and_escape_a_pods_message(cluster):
    cluster.fleet.behaviours["slow"] = Behaviour(step_seconds=0.15)
    cluster.fleet.run_until(lambda: cluster.fleet.event_messages("RolledBack"))
    cluster.fleet.status.history[0].message += " [red]\x1b[2J"
    for command in ("why", "history"):
        said = (await run(command, "chat")).output
        assert "over the limit of 50ms" in said
        assert "[red] [2J" in said
        assert "model.name: good -> slow" in said
    assert json.loads((await run("why", "chat", "-ojson")).output)["lastRollout"]["secondsToDecide"] > 0


async def test_a_command_that_no_operator_handles_says_that_it_stands(cluster):
    result = await run("pin-k", "chat", "0", "--for=2h", "--timeout=100ms")
    assert (result.exit_code, "specfleet.dev/pin-k-" in result.output) == (1, True)
    (patch,) = cluster.patches
    command = json.loads(patch["metadata"]["annotations"]["specfleet.dev/pin-k"])
    assert command.items() >= {"revision": cluster.fleet.status.stable_revision, "k": 0, "for": "2h"}.items()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("why other", "no SpeculativeDeployment named other in the namespace team"),
        ("why ../chat", "not a valid name"),
        ("why", "Is Specfleet installed?"),
        ("why chat --context=nowhere", "kubeconfig cannot be used"),
        ("pin-k chat 16 --for=1h", "0 to 15"),
        ("pin-k chat 1 --for=soon", "1h30m"),
        ("rollback chat --to=latest", "not a revision"),
    ],
)
async def test_a_mistake_is_named_and_changes_nothing(cluster, arguments, said):
    result = await run(*arguments.split())
    assert said in result.output
    assert (bool(result.exit_code), cluster.patches) == (True, [])


async def test_a_cluster_that_is_down_is_one_sentence(cluster):
    await cluster.server.close()
    assert (await run("why", "chat")).output.startswith("The API server cannot be reached")
