"""The gateway, telemetry and golden checks on a real API server. The tests play the controllers and the kubelet."""

import asyncio
import json
import secrets
import time
from dataclasses import asdict

import pytest

from control_plane import is_serving
from specfleet_api.golden import EXIT_CODES, GoldenSummary
from specfleet_api.pod import BEHIND_GATEWAY_ANNOTATION
from specfleet_api.routes import ROUTES_ANNOTATION, Routes
from specfleet_api.units import format_time
from specfleet_operator.kube.labels import GATEWAY_LABEL, PROBE_LABEL, REPEATED_ANNOTATION, SERVING_LABEL
from specfleet_operator.observe.gateway import read_gateway

KEYS = {"name": "keys", "key": "api"}
LONG_STEP = {"steps": [5], "stepDuration": "1h"}


@pytest.fixture(autouse=True)
def no_traffic(tenant):
    tenant.kubelet.has_traffic = False


def container(owner):
    return owner["spec"]["template"]["spec"]["containers"][0]


def secret_names(container):
    return {
        each["name"]: each["valueFrom"]["secretKeyRef"]["name"]
        for each in container["env"]
        if "secretKeyRef" in each.get("valueFrom", {})
    }


async def make_pod(tenant, owner, status):
    """Creates a pod as a Job's or a Deployment's controller would. The namespace admits only `restricted` pods."""
    metadata = owner["metadata"]
    template = owner["spec"]["template"]
    reference = {"apiVersion": "batch/v1", "kind": "Job", "name": metadata["name"], "uid": metadata["uid"]}
    if "strategy" in owner["spec"]:
        reference |= {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{metadata['name']}-1"}
    name = f"{metadata['name']}-{secrets.token_hex(2)}"
    own = template["metadata"] | {"name": name, "ownerReferences": [reference]}
    await tenant.kube.create("pods", {"metadata": own, "spec": template["spec"]})
    await tenant.kube.patch(f"pods/{name}/status", {"status": status})
    return name


def container_status(name, **fields):
    return [{"name": name, "image": "x", "imageID": "", "restartCount": 0, "ready": False, **fields}]


async def start_gateway(tenant, deployment, **status):
    name = await make_pod(tenant, deployment, status or {"conditions": [{"type": "Ready", "status": "True"}]})
    await touch(tenant, deployment)
    return name


async def touch(tenant, deployment):
    """Changes the Deployment's status, as its controller would, which causes a reconcile."""
    condition = {"type": "Progressing", "status": "True", "message": secrets.token_hex()}
    await tenant.kube.patch(
        f"deployments/{deployment['metadata']['name']}/status", {"status": {"conditions": [condition]}}
    )


async def wait_for_routes(tenant, name, predicate):
    async def read():
        pod = await tenant.kube.get(f"pods/{name}")
        text = pod["metadata"]["annotations"].get(ROUTES_ANNOTATION)
        return Routes.model_validate_json(text) if text else None

    return await tenant.eventually(read, lambda routes: routes and predicate(routes))


async def finish_job(tenant, job, verdict, message="", **counts):
    summary = json.dumps(asdict(GoldenSummary(verdict, message, **counts))) if verdict else message
    code = EXIT_CODES.get(verdict, 1)
    now = format_time(time.time())
    ended = {"terminated": {"exitCode": code, "message": summary}}
    await make_pod(tenant, job, {"containerStatuses": container_status("golden", state=ended)})
    kinds = ("FailureTarget", "Failed") if code else ("SuccessCriteriaMet", "Complete")
    status = {"startTime": now, "conditions": [{"type": k, "status": "True", "lastTransitionTime": now} for k in kinds]}
    await tenant.kube.patch(
        f"jobs/{job['metadata']['name']}/status", {"status": status | ({} if code else {"completionTime": now})}
    )


async def next_job(tenant):
    jobs = await tenant.wait_for_list("jobs", lambda jobs: any(not job["status"] for job in jobs))
    return next(job for job in jobs if not job["status"])


async def test_a_gateway_gets_live_routes_cannot_be_bypassed_and_returns_the_service_when_removed(tenant):
    fallback = {"url": "https://west.example/v1", "apiKeySecretRef": {"name": "west", "key": "key"}, "model": "other"}
    gateway = {"redaction": "PersonalData", "replicas": 1, "resources": {"requests": {"cpu": 0.5}}}
    spec = {"gateway": gateway | {"fallbacks": [fallback]}, "apiKeySecretRef": KEYS, "rollout": LONG_STEP}
    await tenant.apply(**spec)
    (deployment,) = await tenant.wait_for_list("deployments", bool)
    assert "--redact=personal-data" in container(deployment)["args"]
    (service,) = await tenant.wait_for_list("services", bool)
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
    (policy,) = await tenant.wait_for_list("networkpolicies", bool)
    (requests,) = (
        rule for rule in policy["spec"]["ingress"] if {"port": 8000, "protocol": "TCP"} in rule.get("ports", ())
    )
    assert [peer["podSelector"]["matchLabels"] for peer in requests["from"]] == [
        {GATEWAY_LABEL: "chat"},
        {PROBE_LABEL: "chat"},
    ]
    assert all(rule["from"] for rule in policy["spec"]["ingress"])

    pod = await start_gateway(tenant, deployment)
    stable = (await tenant.wait_for_condition("Ready")).stable_revision
    routes = await wait_for_routes(tenant, pod, lambda routes: routes.revisions)
    (runtime,) = await tenant.kube.list_objects("pods", SERVING_LABEL)
    assert runtime["metadata"]["annotations"][BEHIND_GATEWAY_ANNOTATION] == "true"
    assert [backend.url for backend in routes.revisions[0].backends] == [f"http://{runtime['status']['podIP']}:8000"]
    assert secret_names(container(deployment)) == {
        "SPECFLEET_API_KEY": "keys",
        routes.fallbacks[0].key_variable: "west",
    }
    assert (routes.fallbacks[0].url, routes.fallbacks[0].model) == ("https://west.example", "other")
    await tenant.wait_for_list("poddisruptionbudgets", lambda budgets: len(budgets) == 2)

    await tenant.apply(model="org/next", slo={"timeToFirstToken": {"limit": "3s"}}, **spec)
    routes = await wait_for_routes(tenant, pod, lambda routes: len(routes.revisions) == 2)
    status = await tenant.wait_for_status(lambda status: status.rollout.traffic_percent == 5)
    assert {each.name: each.weight for each in routes.revisions} == {stable: 95, status.canary_revision: 5}
    assert routes.latency_limit == 3
    assert "5% canary, 95% stable" in await tenant.plugin("status")
    await tenant.plugin("abort")
    await wait_for_routes(
        tenant, pod, lambda routes: [(each.name, each.weight) for each in routes.revisions] == [(stable, 100)]
    )
    (unchanged,) = await tenant.kube.list_objects("deployments")
    assert unchanged["metadata"]["generation"] == 1

    await tenant.apply(apiKeySecretRef=KEYS)
    await tenant.wait_for_list("services", lambda services: SERVING_LABEL in services[0]["spec"]["selector"])
    assert not await tenant.kube.list_objects("networkpolicies")
    assert GATEWAY_LABEL not in (await tenant.kube.get("services/chat"))["spec"]["selector"]
    runtime = await tenant.kube.get(f"pods/{runtime['metadata']['name']}")
    assert BEHIND_GATEWAY_ANNOTATION not in runtime["metadata"]["annotations"]


async def test_by_default_a_canary_is_only_the_gateways_mirror_and_never_joins_the_service(tenant):
    gateway = {"redaction": "None", "replicas": 1}
    await tenant.apply(gateway=gateway)
    (deployment,) = await tenant.wait_for_list("deployments", bool)
    pod = await start_gateway(tenant, deployment)
    stable = (await tenant.wait_for_condition("Ready")).stable_revision

    await tenant.apply(model="org/next", gateway=gateway)
    routes = await wait_for_routes(tenant, pod, lambda routes: routes.mirror)
    status = await tenant.wait_for_status(lambda status: status.rollout.phase == "Analysing")
    ((source,),) = [each.backends for each in routes.revisions]
    assert (routes.revisions[0].name, routes.mirror.revision) == (stable, status.canary_revision)
    assert routes.mirror.source == source.url != routes.mirror.backend.url
    assert len(await tenant.kube.list_objects("pods", SERVING_LABEL)) == 1
    assert "the step to 10%" in await tenant.plugin("status")

    await tenant.plugin("abort")
    await wait_for_routes(tenant, pod, lambda routes: routes.mirror is None)


@pytest.mark.parametrize(
    ("reason", "restarts", "stalls"),
    [("Error", 0, False), ("Error", 1, False), ("Error", 2, True), ("OOMKilled", 0, True)],
)
def test_a_gateway_that_was_killed_once_has_not_failed_to_start(reason, restarts, stalls):
    died = {"terminated": {"exitCode": 137, "reason": reason}}
    waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
    statuses = container_status("gateway", state=waiting, lastState=died, restartCount=restarts)
    pod = {"metadata": {"name": "gateway-1"}, "status": {"containerStatuses": statuses}}
    seen = read_gateway(service=None, policies=[], deployment={}, pods=[pod], desired_spec_hash=None, now=0)
    assert seen.num_ready == 0 and ("exit code 137" in (seen.start_error or "")) == stalls


async def test_the_service_moves_only_to_a_gateway_that_runs_and_edits_to_it_are_undone(tenant):
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    await tenant.apply(gateway={"redaction": "Secrets", "replicas": 1})
    (deployment,) = await tenant.wait_for_list("deployments", bool)
    crashed = {"terminated": {"exitCode": 78, "message": "There is no such model."}}
    broken = await start_gateway(tenant, deployment, containerStatuses=container_status("gateway", lastState=crashed))
    assert "There is no such model. (exit code 78)" in await tenant.wait_for_event("GatewayFailed")
    assert SERVING_LABEL in (await tenant.kube.get("services/chat"))["spec"]["selector"]
    assert not await tenant.kube.list_objects("networkpolicies")
    await tenant.kube.delete(f"pods/{broken}")
    await start_gateway(tenant, deployment)
    await tenant.wait_for_list("services", lambda services: services[0]["spec"]["selector"] == {GATEWAY_LABEL: "chat"})

    edited = [container(deployment) | {"args": ["gateway", "--redact=none"]}]
    await tenant.kube.patch(
        f"deployments/{deployment['metadata']['name']}", {"spec": {"template": {"spec": {"containers": edited}}}}
    )
    await tenant.wait_for_list(
        "deployments", lambda found: container(found[0])["args"] == container(deployment)["args"]
    )
    await tenant.kube.patch("services/chat", {"spec": {"selector": {GATEWAY_LABEL: None, SERVING_LABEL: "true"}}})
    await tenant.wait_for_list("services", lambda services: services[0]["spec"]["selector"] == {GATEWAY_LABEL: "chat"})


async def test_a_gateway_pod_with_an_earlier_redaction_gets_no_new_fallback(tenant):
    west = {"url": "https://west.example"}
    east = {"url": "https://east.example"}

    async def given(pod, limit, redaction, fallbacks):
        slo = {"timeToFirstToken": {"limit": f"{limit}s"}}  # it marks the routes that follow from this spec
        await tenant.apply(gateway={"redaction": redaction, "fallbacks": fallbacks}, slo=slo)
        routes = await wait_for_routes(tenant, pod, lambda routes: routes.latency_limit == limit)
        return [{"url": each.url} for each in routes.fallbacks]

    await tenant.apply(gateway={"redaction": "None"})
    pod = await start_gateway(tenant, *await tenant.wait_for_list("deployments", bool))
    assert await given(pod, 2, "None", [west]) == [west]
    assert await given(pod, 3, "Secrets", [east, west]) == [west]
    assert await given(pod, 4, "Secrets", [east]) == []


async def test_telemetry_and_tls_reach_both_kinds_of_pod_and_then_nothing_is_written(tenant):
    telemetry = {"otlpEndpoint": "http://collector:4318", "traceRatio": 0, "riskScore": False, "otlpProtocol": "grpc"}
    telemetry["headersSecretRef"] = {"name": "otlp", "key": "headers"}
    gateway = {"redaction": "PersonalData", "names": False, "replicas": 1, "resources": {"limits": {"cpu": 0.5}}}
    await tenant.apply(gateway=gateway, telemetry=telemetry, tlsSecretRef={"name": "certificate"}, golden={})
    (deployment,) = await tenant.wait_for_list("deployments", bool)
    (runtime,) = await tenant.wait_for_list("pods", bool)
    for each in (container(deployment), runtime["spec"]["containers"][0]):
        assert {"--otlp-endpoint=http://collector:4318", "--trace-ratio=0.0"} <= set(each["args"])
        assert "--tls-key=/etc/specfleet-tls/tls.key" in each["args"]
        assert secret_names(each) == {"OTEL_EXPORTER_OTLP_HEADERS": "otlp"}
        assert {"name": "OTEL_EXPORTER_OTLP_PROTOCOL", "value": "grpc"} in each["env"]
    assert "--no-names" in container(deployment)["args"]
    assert "--no-risk-score" in runtime["spec"]["containers"][0]["args"]
    routes = await wait_for_routes(tenant, await start_gateway(tenant, deployment), lambda routes: routes.revisions)
    assert routes.revisions[0].backends[0].url.startswith("https://")
    await tenant.wait_for_list(
        "pods", lambda pods: any(REPEATED_ANNOTATION in pod["metadata"]["annotations"] for pod in pods)
    )
    assert routes.revisions[0].certificate in [
        f"{m['mountPath']}/tls.crt" for m in container(deployment)["volumeMounts"]
    ]
    await finish_job(tenant, await next_job(tenant), "Passed", passed=3)
    await tenant.wait_for_list("cronjobs", bool)
    await tenant.wait_for_status(lambda status: status.precision and status.condition("Ready").status == "True")

    def requests():
        return tenant.plane.kubectl("get", "--raw=/metrics").splitlines()

    def writes(lines):
        wanted = ('resource="deployments"', 'resource="cronjobs"', 'resource="jobs"', 'resource="networkpolicies"')
        counted = [line for line in lines if line.startswith("apiserver_request_total") and 'verb="APPLY"' in line]
        return [line for line in counted if any(kind in line for kind in wanted)]

    before = writes(await asyncio.to_thread(requests))
    await tenant.apply(
        gateway=gateway, telemetry=telemetry, tlsSecretRef={"name": "certificate"}, golden={}, rollout=LONG_STEP
    )
    await tenant.wait_for_condition("Ready")
    assert before and writes(await asyncio.to_thread(requests)) == before


async def test_a_canary_is_held_by_a_crashed_check_and_rejected_by_drift(tenant):
    spec = {"golden": {"configMap": {"name": "cases", "key": "set.csv"}, "tolerance": "5%"}, "apiKeySecretRef": KEYS}
    await tenant.apply(**spec)
    await finish_job(tenant, await next_job(tenant), "Passed", "all 3 cases passed", passed=3)
    await tenant.wait_for_condition("GoldenPassed")
    await tenant.apply(model="org/next", **spec | {"apiKeySecretRef": KEYS | {"name": "newer"}})
    job = await next_job(tenant)
    pods = {
        is_serving(pod): pod["status"]["podIP"]
        for pod in await tenant.kube.list_objects("pods", "specfleet.dev/revision")
    }
    arguments = container(job)["args"]
    assert arguments[:3] == ["eval", f"http://{pods[False]}:8000", "--set=/etc/specfleet-golden/set.csv"]
    assert {f"--against=http://{pods[True]}:8000", "--tolerance=5.0000%"} <= set(arguments)
    assert secret_names(container(job)) == {"SPECFLEET_API_KEY": "newer", "SPECFLEET_AGAINST_API_KEY": "keys"}

    await finish_job(tenant, job, None, "Traceback\nMemoryError")  # with the exit code of drift
    assert "MemoryError (exit code 1)" in await tenant.wait_for_event("GoldenNotRun")
    await tenant.plugin("retry")
    await finish_job(tenant, await next_job(tenant), "Drifted", "2 of 3 cases failed: capital, sum", passed=1, failed=2)
    assert "2 of 3 cases failed: capital, sum" in await tenant.wait_for_event("RolledBack")
    assert "GoldenDrift" in await tenant.plugin("why")
    assert len(await tenant.kube.list_objects("pods", SERVING_LABEL)) == 1  # the canary's never had that label


async def test_the_nightly_result_is_a_condition_and_an_event(tenant):
    await tenant.apply(golden={"schedule": "30 1 * * *"})
    first = await next_job(tenant)
    assert "--tolerance=100.0000%" in container(first)["args"]
    await finish_job(tenant, first, "Passed", passed=2, failed=1)
    (nightly,) = await tenant.wait_for_list("cronjobs", bool)
    assert (nightly["spec"]["schedule"], nightly["spec"]["suspend"]) == ("30 1 * * *", False)
    assert "--tolerance=33.3334%" in container(nightly["spec"]["jobTemplate"])["args"]
    await asyncio.sleep(1)  # a Job's end is known to the second
    await tenant.kubectl("create", "job", "again", f"--from=cronjob/{nightly['metadata']['name']}")
    await finish_job(tenant, await next_job(tenant), "Drifted", "2 of 3 cases failed: sum, date", passed=1, failed=2)
    assert "sum, date" in await tenant.wait_for_event("GoldenDrift")
    status = await tenant.wait_for_condition("Ready")
    assert status.condition("GoldenPassed").status == "False"
    assert "sum, date" in await tenant.plugin("why")

    await tenant.apply(golden={"schedule": "30 1 * * *"}, replicas=0)
    await tenant.wait_for_list(
        "cronjobs", lambda found: found[0]["spec"]["suspend"]
    )  # the pod's address may go to another
    await tenant.apply()
    await tenant.wait_for_status(lambda status: status.golden is None)
    assert not await tenant.kube.list_objects("cronjobs") and not await tenant.kube.list_objects("jobs")


async def test_a_schedule_that_kubernetes_refuses_is_reported(tenant):
    await tenant.apply(golden={"schedule": "99 99 * * *"})
    await finish_job(tenant, await next_job(tenant), "Passed", passed=3)
    status = await tenant.wait_for_status(lambda status: "spec.schedule" in status.condition("GoldenPassed").message)
    assert status.condition("GoldenPassed").status == "Unknown"
