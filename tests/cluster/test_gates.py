"""One deployment goes through every gate under traffic, with real Envoy, Presidio, Prometheus and golden Jobs.

The stages build on each other, so they are one test. No request may fail in any of them.
"""

import contextlib
import functools
import http.client
import itertools
import json
import time
import urllib.parse
from collections import Counter

import pytest
import yaml

import tiny_model
from chart import rendered, scrape_config
from collector import PROMPTLY, Collector
from control_plane import process
from host_folder import mounted
from sandbox_network import in_the_sandboxs_network
from specfleet_api.pod import ADMIN_PORT
from specfleet_operator.kube.labels import GATEWAY_LABEL
from specfleet_sandbox import programs
from specfleet_sandbox.demo import traffic, workload
from specfleet_sandbox.demo.watch import DeploymentWatch, is_condition_true
from specfleet_sandbox.node.network import node_ip
from specfleet_sandbox.shell import wait_for

TIMEOUT_SECONDS = 600
PROMETHEUS = "127.0.0.1:19090"  # This address is in the sandbox's own network.
CASES = [{"prompt": "hello"}, {"prompt": "one two three"}, {"prompt": "hi", "pattern": "(?s).*"}]
PRIVATE = "My name is Margaret Thompson, and my address is margaret@example.org."
REDACTED = "My name is <PERSON_1>, and my address is <EMAIL_1>."
GATEWAY = {
    "redaction": "PersonalData",
    "replicas": 1,
    "resources": {"requests": {"cpu": "50m"}},
    "fallbacks": [{"url": "http://west:8000", "model": "west", "apiKeySecretRef": {"name": "west", "key": "key"}}],
}


def call(address, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        text = response.read()
        assert response.status == 200, text
        return json.loads(text), response.headers


def status_for(address, key):
    """Returns None while the Service has no endpoint."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as link, contextlib.suppress(OSError):
        link.request("GET", "/v1/models", headers={"Authorization": f"Bearer {key}"})
        return link.getresponse().status


def samples(query):
    with contextlib.suppress(OSError, AssertionError):  # Prometheus may still be starting.
        return call(PROMETHEUS, f"/api/v1/query?{urllib.parse.urlencode({'query': query})}")[0]["data"]["result"]


class GatesScenario:
    def __init__(self, cluster, folder, collector):
        self.cluster = cluster
        self.folder = folder
        self.collector = collector
        self.watch = DeploymentWatch(cluster, "chat")
        self.chart = rendered(
            programs.CONDA_ROOT / "bin", monitoring={"podMonitors": True, "alerts": True, "interval": "1s"}
        )
        for name, seed in (("good", 0), ("other", 1)):
            tiny_model.write(folder / "models" / name, seed)

    def manifest(self, name, model="good", edition="1", **spec):
        env = [{"name": key, "value": value} for key, value in PROMPTLY.items() if "BSP" in key]
        pod = mounted(self.folder / "models", "/models", env=env)
        template = {"metadata": {"labels": {"edition": edition}}, "spec": pod}
        made = workload.deployment(
            name, podTemplate=template, resources={"limits": {"cpu": 1}, "requests": {"cpu": "50m"}}, **spec
        )
        made["spec"]["model"] = {"name": f"/models/{model}", "kvCache": {"size": "16Mi"}}
        return made

    def apply(self, **spec):
        common = {
            "golden": {"configMap": {"name": "cases", "key": "set.jsonl"}, "maxTokens": 24, "minSimilarity": 0.9},
            "telemetry": {"otlpEndpoint": self.collector.url},
            "slo": {"timeToFirstToken": {"limit": "5m"}, "onBreach": "Observe"},  # No machine is too slow for this.
            "rollout": {"steps": [10], "stepDuration": "1h"},
        }
        self.cluster.apply(self.manifest("chat", **common | spec))

    def set_cases(self, cases):
        data = {"set.jsonl": "\n".join(map(json.dumps, cases))}
        self.cluster.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cases"}, "data": data})

    def until(self, what, reached):
        """It waits through `Stalled`, since a check that could not run is tried again."""

        def check():
            status = self.watch.status()
            return status if reached(status) else None

        return wait_for(what, check, TIMEOUT_SECONDS, interval=2)

    def complete(self, prompt):
        """Returns how many tokens the pod was given, each of which is a byte, and the route that was taken."""
        answer, headers = call(self.address, "/v1/completions", {"prompt": prompt, "max_tokens": 2})
        return answer["usage"]["prompt_tokens"], headers.get("x-specfleet-route")

    @contextlib.contextmanager
    def prometheus(self):
        monitors = {each["metadata"]["name"]: each for each in self.chart if each["kind"] == "PodMonitor"}
        (gateway,) = self.cluster.items("pods", f"--selector={GATEWAY_LABEL}")
        (runtime,) = self.watch.pods()
        jobs = [
            scrape_config(monitors[name], pod, self.cluster.namespace, f"{pod['status']['podIP']}:{ADMIN_PORT}")
            for name, pod in (("fleet-gateway", gateway), ("fleet-runtime", runtime))
        ]
        config = {"scrape_configs": jobs}
        (self.folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = [f"--config.file={self.folder}/prometheus.yaml", f"--storage.tsdb.path={self.folder}/data"]
        command = [programs.fetch_test_tools() / "prometheus", *flags, f"--web.listen-address={PROMETHEUS}"]
        with process(command, self.folder / "prometheus.log", self.cluster.env):
            yield

    def start(self):
        self.set_cases(CASES)
        self.cluster.kubectl("create", "secret", "generic", "west", "--from-literal=key=sesame")
        self.cluster.apply(self.manifest("west", apiKeySecretRef={"name": "west", "key": "key"}))
        self.apply()
        self.stable = self.until(
            "stable passed its check", lambda status: is_condition_true(status, "GoldenPassed")
        ).stable_revision
        self.address = f"{self.cluster.get('service', 'chat')['spec']['clusterIP']}:8000"
        assert self.complete(PRIVATE) == (len(PRIVATE), None)

    def the_gateway_is_switched_on_and_redacts(self):
        self.apply(gateway=GATEWAY)
        self.until("the gateway served", lambda status: is_condition_true(status, "GatewayReady"))
        assert self.complete(PRIVATE)[0] == len(REDACTED)
        # If the pod stalls for a second, the gateway rightly uses the fallback. So this waits, as do later stages.
        wait_for("its own answer", lambda: self.complete(PRIVATE) == (len(REDACTED), self.stable), TIMEOUT_SECONDS)
        logs = self.cluster.kubectl("logs", f"--selector={GATEWAY_LABEL}", "--tail=-1")
        assert logs and "Margaret" not in logs

    def the_fallbacks_key_is_replaced(self):
        """While the next stages run, the kubelet copies the new key to the fallback's pod and to the gateway."""
        DeploymentWatch(self.cluster, "west").until(
            "west was ready", lambda status: is_condition_true(status, "Ready"), TIMEOUT_SECONDS
        )
        self.west_pods = self.west_containers()
        self.wait_until_west_accepts("sesame")
        self.cluster.kubectl("patch", "secret", "west", "--patch", json.dumps({"stringData": {"key": "barley"}}))

    def west_containers(self):
        pods = DeploymentWatch(self.cluster, "west").pods()
        return [status["containerID"] for pod in pods for status in pod["status"]["containerStatuses"]]

    def wait_until_west_accepts(self, *keys):
        address = f"{self.cluster.get('service', 'west')['spec']['clusterIP']}:8000"
        wanted = {key: 200 if key in keys else 401 for key in ("sesame", "barley")}
        wait_for(
            f"west took {keys}", lambda: {key: status_for(address, key) for key in wanted} == wanted, TIMEOUT_SECONDS
        )
        assert self.west_containers() == self.west_pods

    def other_weights_are_rejected_before_any_traffic(self):
        self.apply(gateway=GATEWAY, model="other")
        status = self.until("it was rejected", lambda status: status.rejection(status.latest_revision))
        assert status.history[0].reason == "GoldenDrift" and "of 3 cases failed" in status.history[0].message

    def the_same_weights_pass_and_get_a_tenth_with_half_of_the_pods(self):
        self.apply(gateway=GATEWAY, edition="2")
        status = self.until("it had its share", lambda status: status.rollout and status.rollout.traffic_percent == 10)
        numbers = itertools.count()
        wait_for(
            "the canary's answer",
            lambda: self.complete(f"{next(numbers)}?")[1] == status.canary_revision,
            TIMEOUT_SECONDS,
            0,
        )

        def canary_gets_its_share():
            routes = Counter(self.complete(f"{next(numbers)}?")[1] for _ in range(100))
            print(routes)
            return routes[self.stable] >= 75 and 0 < routes[status.canary_revision] < 25

        wait_for("a tenth of 100 answers from the canary", canary_gets_its_share, TIMEOUT_SECONDS)
        self.apply(gateway=GATEWAY)
        self.until(
            "the canary had gone", lambda status: is_condition_true(status, "Ready") and len(self.watch.pods()) == 1
        )

    def prometheus_and_the_collector_saw_it(self):
        queries = (
            'specfleet_gateway_redactions_total{deployment="chat", kind="PERSON"} > 0',
            f'specfleet_hallucination_risk_count{{deployment="chat", revision="{self.stable}"}} > 0',
        )
        with self.prometheus():
            for query in queries:
                wait_for(query, functools.partial(samples, query), TIMEOUT_SECONDS)

        def one_trace():
            spans = list(self.collector.spans)
            parents = {span.span_id for span in spans if span.service == "specfleet-gateway"}
            return any(span.service == "specfleet-runtime" and span.parent_id in parents for span in spans)

        wait_for("a trace from the gateway into the runtime", one_trace, TIMEOUT_SECONDS)
        assert b"Margaret" not in self.collector.raw

    def the_fallback_answers_while_no_pod_serves(self):
        self.wait_until_west_accepts("barley")
        self.apply(gateway=GATEWAY, replicas=0)
        wait_for(
            "the fallback's answer", lambda: self.complete(PRIVATE) == (len(REDACTED), "fallback-1"), TIMEOUT_SECONDS
        )
        self.apply(gateway=GATEWAY)
        wait_for("its own answer", lambda: self.complete("Back?")[1] == self.stable, TIMEOUT_SECONDS)
        self.cluster.kubectl("delete", "secret", "west")

    def the_nightly_check_notices_a_wrong_answer(self):
        def cronjob_for_the_current_pod():
            (nightly,) = self.cluster.items("cronjobs")
            addresses = [pod["status"].get("podIP") for pod in self.watch.pods()]
            is_current = len(addresses) == 1 and f"//{addresses[0]}:" in json.dumps(nightly["spec"])
            return is_current and nightly["metadata"]["name"]

        self.set_cases([{"id": "capital", "prompt": "What is the capital of France?", "exact": "Paris"}])
        cronjob = wait_for("the CronJob", cronjob_for_the_current_pod, TIMEOUT_SECONDS)
        self.cluster.kubectl("create", "job", "tonight", f"--from=cronjob/{cronjob}")
        self.until("it drifted", lambda status: status.golden and status.golden.verdict == "Drifted")
        wait_for(
            "its event",
            lambda: [e for e in self.watch.events() if e.reason == "GoldenDrift" and "capital" in e.message],
            TIMEOUT_SECONDS,
        )

    def the_gateway_is_switched_off(self):
        self.apply()
        self.until("the gateway had gone", lambda status: is_condition_true(status, "Ready") and status.gateway is None)
        assert self.complete(PRIVATE) == (len(PRIVATE), None)
        assert not self.cluster.items("deployments,networkpolicies")

    def the_deleted_secret_has_revoked_its_key(self):
        self.wait_until_west_accepts()


def requests():
    for number in itertools.count():
        time.sleep(0.2)
        yield {"prompt": f"Question {number}", "max_tokens": 4}


@pytest.mark.slow
def test_every_gate_under_traffic(cluster, tmp_path):
    programs.fetch_test_tools()
    with in_the_sandboxs_network(), Collector(node_ip()) as collector:
        scenario = GatesScenario(cluster, tmp_path, collector)
        scenario.start()
        with traffic.to_service(cluster, "chat") as user, user.sending(requests()):
            for stage in (
                scenario.the_gateway_is_switched_on_and_redacts,
                scenario.the_fallbacks_key_is_replaced,
                scenario.other_weights_are_rejected_before_any_traffic,
                scenario.the_same_weights_pass_and_get_a_tenth_with_half_of_the_pods,
                scenario.prometheus_and_the_collector_saw_it,
                scenario.the_fallback_answers_while_no_pod_serves,
                scenario.the_nightly_check_notices_a_wrong_answer,
                scenario.the_gateway_is_switched_off,
                scenario.the_deleted_secret_has_revoked_its_key,
            ):
                started_at = time.monotonic()
                num_earlier = len(user.completions)
                stage()
                num_responses = len(user.completions) - num_earlier
                print(f"{stage.__name__}: {time.monotonic() - started_at:.0f} s, {num_responses} responses")
                assert user.failures == [], stage.__name__
        assert user.completions and user.failures == []
