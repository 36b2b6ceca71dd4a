"""The operator's process against a real API server, with no more rights than the chart gives it."""

import asyncio
import json

import pytest

from control_plane import NAMESPACE, is_serving, process
from pod_model import Behaviour
from specfleet_api.pod import (
    DRAIN_ANNOTATION,
    FIRST_TOKEN_ANNOTATION,
    K_ANNOTATION,
    MIN_ACCEPTANCE_ANNOTATION,
    OWNER_ANNOTATION,
    REVISION_LABEL,
    TIME_PER_TOKEN_ANNOTATION,
)
from specfleet_api.resource import PLURAL
from specfleet_operator.kube.labels import REPEATED_ANNOTATION, SERVING_LABEL
from specfleet_operator.revisions import FINDINGS_ANNOTATION

SLO = {"timePerToken": {"percentile": 99, "limit": "50ms"}}
QUICK = {"steps": [50, 100], "stepDuration": "1s"}


def has_findings(records):
    return records and annotation(records[0], FINDINGS_ANNOTATION)


def annotation(pod, name):
    return pod["metadata"]["annotations"].get(name)


async def test_a_resource_becomes_restricted_gpu_pods_and_a_service_and_then_nothing_is_written(tenant):
    tenant.kubelet.has_traffic = False
    await tenant.apply(replicas=2)
    status = await tenant.wait_for_status(lambda status: status.ready_replicas == 2 and status.precision)
    assert status.condition("Ready").status == "True"
    pods = await tenant.kube.list_objects("pods")
    service = await tenant.kube.get("services/chat")
    assert [pod["spec"]["containers"][0]["resources"]["limits"] for pod in pods] == [{"nvidia.com/gpu": "1"}] * 2
    assert all(service["spec"]["selector"].items() <= pod["metadata"]["labels"].items() for pod in pods)
    assert {port["name"]: port["port"] for port in service["spec"]["ports"]} == {"http": 8000, "grpc": 9000}
    header, row = (line.split() for line in (await tenant.kubectl("get", "specdep")).splitlines())
    assert header == ["NAME", "READY", "K", "ACCEPTANCE", "SPEEDUP", "REVISION", "AGE"]
    assert row[:4] == ["chat", "True", "5", status.stable_revision]
    assert "finalizers" not in (await tenant.kube.get(f"{PLURAL}/chat"))["metadata"]

    await tenant.wait_for_list("controllerrevisions", has_findings)
    everything = ("get", "specdep,pods,services,pdb,controllerrevisions,events", "-oyaml")
    before = await tenant.kubectl(*everything)
    await asyncio.sleep(5)
    assert await tenant.kubectl(*everything) == before


async def test_k_follows_acceptance_onto_the_running_pod(tenant):
    await tenant.apply()
    await tenant.wait_for_status(lambda status: (status.acceptance_rate or 0) > 0.5)
    (first,) = await tenant.kube.list_objects("pods")
    tenant.kubelet.behaviours["org/good"] = Behaviour(acceptance=0.0)
    await tenant.wait_for_list("pods", lambda pods: annotation(pods[0], K_ANNOTATION) == "0")
    assert "draft acceptance is" in await tenant.wait_for_event("KChanged")
    await tenant.apply(speculation={"allowedK": [3], "minAcceptance": 0.4})
    (pod,) = await tenant.wait_for_list("pods", lambda pods: annotation(pods[0], K_ANNOTATION) == "3")
    assert annotation(pod, MIN_ACCEPTANCE_ANNOTATION) == "0.4"
    assert pod["metadata"]["uid"] == first["metadata"]["uid"]


async def test_a_change_of_k_is_followed_by_one_more_write_in_case_the_kubelet_missed_it(tenant):
    tenant.kubelet.has_traffic = False
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    await tenant.apply(speculation={"allowedK": [3]})
    (pod,) = await tenant.wait_for_list("pods", lambda pods: annotation(pods[0], REPEATED_ANNOTATION))
    assert annotation(pod, K_ANNOTATION) == "3"
    await asyncio.sleep(5)
    assert (await tenant.kube.list_objects("pods"))[0]["metadata"] == pod["metadata"]


async def test_the_first_token_limit_reaches_the_pod_unless_overload_is_to_queue(tenant):
    slo = {"timeToFirstToken": {"limit": "2s"}}
    await tenant.apply(slo=slo)
    await tenant.wait_for_list("pods", lambda pods: pods and annotation(pods[0], FIRST_TOKEN_ANNOTATION) == "2")
    await tenant.apply(slo=slo | {"onOverload": "Queue"})
    await tenant.wait_for_list("pods", lambda pods: annotation(pods[0], FIRST_TOKEN_ANNOTATION) is None)


async def test_the_time_per_token_limit_reaches_the_running_pod_and_goes_with_the_slo(tenant):
    await tenant.apply()
    (first,) = await tenant.wait_for_list("pods", bool)
    await tenant.apply(slo={"timePerToken": {"limit": "2500ms"}})
    await tenant.wait_for_list("pods", lambda pods: annotation(pods[0], TIME_PER_TOKEN_ANNOTATION) == "2.5")
    await tenant.apply()
    (pod,) = await tenant.wait_for_list("pods", lambda pods: annotation(pods[0], TIME_PER_TOKEN_ANNOTATION) is None)
    assert pod["metadata"]["uid"] == first["metadata"]["uid"]


async def test_a_slower_revision_is_drained_and_rolled_back_and_a_retry_gives_one_more_try(tenant):
    tenant.kubelet.behaviours["org/slow"] = Behaviour(step_seconds=0.15)
    await tenant.apply(slo=SLO)
    stable = (await tenant.wait_for_status(lambda status: status.acceptance_rate)).stable_revision
    await tenant.apply(model="org/slow", slo=SLO)
    await tenant.wait_for_list(
        "pods", lambda pods: any(annotation(p, DRAIN_ANNOTATION) and not is_serving(p) for p in pods)
    )
    status = await tenant.wait_for_condition("Stalled")
    assert (status.stable_revision, status.condition("Available").status) == (stable, "True")
    assert "over the limit of 50ms" in await tenant.wait_for_event("SLOBreached")
    assert "as long as the stable revision's" in await tenant.wait_for_event("RolledBack")
    assert "model.name: org/good -> org/slow" in await tenant.wait_for_event("RolledBack")
    (pod,) = await tenant.wait_for_list("pods", lambda pods: len(pods) == 1)
    assert pod["metadata"]["labels"][REVISION_LABEL] == stable

    tenant.kubelet.behaviours["org/slow"] = Behaviour()
    await tenant.apply(model="org/slow", slo=SLO, rollout=QUICK)
    await tenant.kubectl("annotate", "specdep", "chat", "specfleet.dev/retry=1")
    assert (await tenant.wait_for_condition("Ready")).stable_revision == status.latest_revision
    assert tenant.kubelet.fewest_serving == 1


async def test_an_unknown_model_is_named_in_status_while_stable_serves_and_reverting_is_ready(tenant):
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    await tenant.apply(model="nobody/nothing")
    stalled = (await tenant.wait_for_condition("Stalled")).condition("Stalled")
    assert stalled.reason == "Misconfigured"
    assert "No model nobody/nothing. (exit code 78)" in stalled.message
    await tenant.apply()
    assert (await tenant.wait_for_status(lambda _: True)).condition("Ready").status == "True"
    assert tenant.kubelet.fewest_serving == 1


async def test_a_pod_that_the_api_server_refuses_is_explained_in_status(tenant):
    mount = {"name": "runtime", "volumeMounts": [{"name": "modles", "mountPath": "/models"}]}
    await tenant.apply(podTemplate={"spec": {"containers": [mount]}})
    stalled = (await tenant.wait_for_condition("Stalled")).condition("Stalled")
    assert stalled.reason == "PodRefused"
    assert "modles" in stalled.message


async def test_scaling_adds_pods_pinned_to_the_first_ones_commit_and_drift_is_repaired(tenant):
    await tenant.apply()
    await tenant.wait_for_list("controllerrevisions", has_findings)
    await tenant.kubectl("scale", "specdep/chat", "--replicas=2")
    status = await tenant.wait_for_status(lambda status: status.ready_replicas == 2)
    pods = await tenant.kube.list_objects("pods", status.selector)
    assert sorted("--revision=c0ffee" in pod["spec"]["containers"][0]["args"] for pod in pods) == [False, True]

    await tenant.kube.patch(
        "services/chat", {"spec": {"sessionAffinity": "ClientIP", "selector": {SERVING_LABEL: "no"}}}
    )
    (service,) = await tenant.wait_for_list(
        "services", lambda services: services[0]["spec"]["selector"][SERVING_LABEL] == "true"
    )
    assert service["spec"]["sessionAffinity"] == "ClientIP"
    await tenant.kubectl("delete", "pods", "--all")
    await tenant.wait_for_list("pods", lambda pods: sum(map(is_serving, pods)) == 2)


async def test_a_pod_that_is_ready_but_terminating_is_no_capacity_and_a_disowned_one_is_left_alone(tenant):
    await tenant.apply(replicas=2)
    await tenant.wait_for_status(lambda status: status.ready_replicas == 2)
    terminating, disowned = (f"pods/{name}" for name in tenant.kubelet.models)
    await tenant.kube.patch(terminating, {"metadata": {"finalizers": ["example.com/wait"]}})
    await tenant.kube.delete(terminating)
    before = await tenant.kube.patch(disowned, {"metadata": {"ownerReferences": None}})
    await tenant.wait_for_list("pods", lambda pods: sum(map(is_serving, pods)) == 4)
    await tenant.apply(replicas=2, speculation={"allowedK": [2]})
    await tenant.wait_for_list("pods", lambda pods: sum(annotation(pod, K_ANNOTATION) == "2" for pod in pods) == 2)
    assert (await tenant.wait_for_status(lambda status: status.k == 2)).ready_replicas == 2
    assert await tenant.kube.get(disowned) == before


async def test_a_pod_is_told_once_of_a_grace_period_that_is_shorter_than_its_drain(tenant):
    await tenant.apply(replicas=2)
    await tenant.wait_for_status(lambda status: status.ready_replicas == 2)
    hurried, unhurried = tenant.kubelet.models
    for name in (hurried, unhurried):  # Only a pod that has a node gets a grace period.
        await tenant.kube.create(f"pods/{name}/binding", {"metadata": {"name": name}, "target": {"name": "a"}})
    owner = annotation(await tenant.kube.get(f"pods/{hurried}"), OWNER_ANNOTATION)

    await tenant.kube.delete(f"pods/{unhurried}")
    await tenant.kube.delete(f"pods/{hurried}", gracePeriodSeconds=200)
    await tenant.wait_for_list("pods", lambda pods: sum(map(is_serving, pods)) == 4)
    [(name, seconds, authorization)] = tenant.kubelet.notices
    assert (name, 100 < seconds <= 200, authorization) == (hurried, True, f"Bearer {owner}")


async def test_a_service_that_is_someone_elses_is_left_alone(tenant):
    await tenant.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    before = await tenant.kube.get("services/chat")
    await tenant.apply()
    assert (await tenant.wait_for_condition("Stalled")).condition("Stalled").reason == "NameConflict"
    assert await tenant.kube.get("services/chat") == before


async def test_one_pod_whose_stats_hang_delays_no_decision_and_shows_in_the_coverage(tenant):
    await tenant.apply(replicas=2)
    await tenant.wait_for_status(lambda status: status.ready_replicas == 2)
    tenant.kubelet.hanging_pods.add(next(iter(tenant.kubelet.models)))
    tenant.kubelet.behaviours["org/good"] = Behaviour(acceptance=0.0)
    await tenant.wait_for_status(lambda status: (status.k, status.scraped_replicas, status.ready_replicas) == (0, 1, 2))


async def test_an_edit_made_while_the_api_server_refuses_the_operator_is_handled_afterwards(tenant):
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    binding = ("patch", "clusterrolebinding/specfleet-operator", "--type=json", "-p")
    rename = '[{"op": "replace", "path": "/subjects/0/name", "value": "%s"}]'

    async def refused():
        return "403: " in tenant.log()

    await tenant.kubectl(*binding, rename % "someone-else")
    try:
        await tenant.apply(replicas=2)
        await tenant.eventually(refused)
    finally:
        await tenant.kubectl(*binding, rename % "specfleet-operator")
    await tenant.wait_for_status(lambda status: status.ready_replicas == 2)
    tenant.expects_forbidden = True


async def test_the_plugin_steers_a_rollout_and_explains_it_and_the_spec_is_never_written(tenant):
    await tenant.apply()
    first = (await tenant.wait_for_condition("Ready")).stable_revision
    assert "no canary" in await tenant.plugin("pause", code=1)
    await tenant.apply(model="org/better")
    second = json.loads(await tenant.plugin("pause", "chat", "-ojson"))["revision"]
    await tenant.apply(model="org/better")  # a GitOps sync
    assert "is Suspended (Paused)" in await tenant.plugin("status")
    for verb in ("resume", "abort", "retry", "promote"):
        assert f"Done: {verb} of revision {second}" in await tenant.plugin(verb, "specdep/chat")
    await tenant.wait_for_status(lambda status: status.stable_revision == second)
    await tenant.plugin("pin-k", "2", "--for", "2h")
    await tenant.wait_for_list("pods", lambda pods: any(annotation(pod, K_ANNOTATION) == "2" for pod in pods))
    await tenant.plugin("rollback", "--to", first)
    await tenant.wait_for_status(lambda status: status.history[0].seconds_to_recover is not None)
    why = await tenant.plugin("why")
    assert f"a user requested a rollback to {first}" in why
    assert "Time to recover" in why
    ended = [(entry["revision"], entry["outcome"]) for entry in json.loads(await tenant.plugin("history", "-ojson"))]
    assert ended == [(second, "RolledBack"), (second, "Promoted"), (first, "Promoted")]
    assert (await tenant.kube.get(f"{PLURAL}/chat"))["metadata"]["generation"] == 2


@pytest.mark.parametrize("name", ["3.1-llama", "a.b-" * 63 + "c"], ids=["dotted", "longest"])
async def test_any_valid_name_works(tenant, name):
    tenant.name = name
    await tenant.apply(name)
    status = await tenant.wait_for_condition("Ready")
    (service,) = await tenant.wait_for_list("services", bool)
    (pod,) = await tenant.kube.list_objects("pods", status.selector)
    assert service["metadata"]["name"] == status.service_name
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert f"--served-model-name={name}" in pod["spec"]["containers"][0]["args"]
    await tenant.wait_for_event("Promoted")
    await tenant.wait_for_list("poddisruptionbudgets", bool)
    await tenant.kube.delete(f"pods/{pod['metadata']['name']}")
    await tenant.wait_for_list("pods", lambda pods: any(map(is_serving, pods)))


async def test_a_restore_with_new_uids_and_no_status_recovers_the_stable_and_rejected_revisions(tenant):
    await tenant.apply()
    stable = (await tenant.wait_for_condition("Ready")).stable_revision
    await tenant.apply(model="nobody/nothing")
    rejected = (await tenant.wait_for_condition("Stalled")).latest_revision
    await tenant.wait_for_list("controllerrevisions", lambda records: "Misconfigured" in json.dumps(records))
    await tenant.wait_for_list("pods", lambda pods: len(pods) == 1)
    kinds = "pods,services,pdb,controllerrevisions,specdep"
    backup = json.loads(await tenant.kubectl("get", kinds, "-ojson"))
    for item in backup["items"]:
        item.pop("status", None)
        item["metadata"] = {key: item["metadata"].get(key) for key in ("name", "labels", "annotations")}
    await tenant.kube.delete(PLURAL)
    await tenant.kubectl("delete", kinds, "--all")
    await tenant.kubectl("create", "-f-", stdin=json.dumps(backup))
    status = await tenant.wait_for_status(lambda status: status.ready_replicas == 1)
    assert (status.stable_revision, status.rejection(rejected).reason) == (stable, "Misconfigured")
    uid = (await tenant.kube.get(f"{PLURAL}/chat"))["metadata"]["uid"]
    for plural in ("pods", "services", "poddisruptionbudgets", "controllerrevisions"):
        await tenant.wait_for_list(
            plural, lambda items: all(uid in str(i["metadata"].get("ownerReferences")) for i in items)
        )
    (pod,) = await tenant.kube.list_objects("pods")
    assert pod["metadata"]["name"] == backup["items"][0]["metadata"]["name"]


async def test_drift_that_an_apply_alone_cannot_undo_is_repaired_and_others_fields_stay(tenant):
    await tenant.apply()
    await tenant.wait_for_list("poddisruptionbudgets", bool)
    ports = [{"name": "http", "port": 80}, {"name": "theirs", "port": 81}]
    await tenant.kube.patch("services/chat", {"metadata": {"labels": {"team": "a"}}, "spec": {"ports": ports}})
    (service,) = await tenant.wait_for_list("services", lambda services: len(services[0]["spec"]["ports"]) == 3)
    assert {p["name"]: p["port"] for p in service["spec"]["ports"]} == {"http": 8000, "grpc": 9000, "theirs": 81}
    assert service["metadata"]["labels"]["team"] == "a"
    await tenant.kube.patch("poddisruptionbudgets/chat", {"spec": {"maxUnavailable": None, "minAvailable": 3}})
    await tenant.wait_for_list("poddisruptionbudgets", lambda budgets: budgets[0]["spec"].get("maxUnavailable") == 1)
    await tenant.apply(disruptionBudget={"enabled": False})
    await tenant.wait_for_list("poddisruptionbudgets", lambda budgets: not budgets)


async def test_kubernetes_own_autoscaler_and_disruption_controller_work_through_scale(tenant):
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    await tenant.kubectl("autoscale", "specdep/chat", "--min=3", "--max=5")
    flags = [f"--kubeconfig={tenant.plane.folder}/admin", "--leader-elect=false", "--secure-port=0"]
    command = [tenant.plane.programs / "kube-controller-manager", "--controllers=horizontalpodautoscaling,disruption"]
    with process([*command, *flags], tenant.plane.folder / "controllers.log"):
        (budget,) = await tenant.wait_for_list(
            "poddisruptionbudgets", lambda b: b and b[0]["status"]["currentHealthy"] == 3
        )
    assert (budget["status"]["expectedPods"], budget["status"]["disruptionsAllowed"]) == (3, 1)


async def test_a_canary_with_no_traffic_gets_a_restricted_job_that_mounts_the_key_and_goes_with_the_rollout(tenant):
    tenant.kubelet.has_traffic = False
    key = {"name": "keys", "key": "api"}
    await tenant.apply(apiKeySecretRef=key)
    await tenant.wait_for_condition("Ready")
    probes = {"after": "0s", "prompts": ["--help $(SPECFLEET_API_KEY)"]}
    await tenant.apply(model="org/better", apiKeySecretRef=key, rollout={"probes": probes})
    (job,) = await tenant.wait_for_list("jobs", bool)
    template = job["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert {"name": "SPECFLEET_API_KEY", "valueFrom": {"secretKeyRef": key}} in container["env"]
    assert "--prompt=--help $$(SPECFLEET_API_KEY)" in container["args"]
    pods = await tenant.kube.list_objects("pods")
    assert {f"http://{pod['status']['podIP']}:8000" for pod in pods} <= set(container["args"])
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "probe"}, "spec": template["spec"]}
    await tenant.kubectl("create", "--dry-run=server", "-f-", stdin=json.dumps(pod))
    await tenant.plugin("abort")
    await tenant.wait_for_list("jobs", lambda jobs: not jobs)


async def test_the_service_has_the_stable_revisions_protocol_and_probes_use_each_pods(tenant):
    def protocols(services):
        return services and [port["appProtocol"] for port in services[0]["spec"]["ports"]]

    tenant.kubelet.has_traffic = False
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    await tenant.apply(tlsSecretRef={"name": "cert"}, rollout={"probes": {"after": "0s"}})
    (job,) = await tenant.wait_for_list("jobs", bool)
    spec = job["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    (volume,) = spec["volumes"]
    (mount,) = container["volumeMounts"]
    (canary, stable) = container["args"][1:3]
    assert (volume["name"], volume["secret"]["items"]) == (mount["name"], [{"key": "tls.crt", "path": "tls.crt"}])
    assert canary.startswith("https://") and canary.endswith(f":8000={mount['mountPath']}/tls.crt")
    assert stable.startswith("http://")
    assert protocols(await tenant.kube.list_objects("services")) == ["http", "kubernetes.io/h2c"]
    await tenant.plugin("promote")
    await tenant.wait_for_list("services", lambda services: protocols(services) == ["https", "https"])


async def test_a_quota_that_refuses_a_surge_is_reported_at_once_and_max_unavailable_gets_round_it(tenant):
    tenant.expects_forbidden = True

    async def use(pods):  # as the quota controller would count them
        hard = {"pods": "1", "count/poddisruptionbudgets.policy": "0"}
        await tenant.kube.patch("resourcequotas/q", {"spec": {"hard": hard}})
        await tenant.kube.patch("resourcequotas/q/status", {"status": {"hard": hard, "used": hard | {"pods": pods}}})

    await tenant.kubectl("create", "quota", "q")
    await use("0")
    await tenant.apply()
    await tenant.wait_for_condition("Ready")
    unprotected = (await tenant.wait_for_condition("Unprotected")).condition("Unprotected")
    assert "exceeded quota" in unprotected.message
    assert await tenant.wait_for_event("BudgetRefused") == unprotected.message
    await tenant.apply(model="org/better")
    assert "exceeded quota" in (await tenant.wait_for_condition("Stalled")).condition("Stalled").message
    await tenant.apply(model="org/better", rollout={"maxUnavailable": 1})
    await tenant.wait_for_list("pods", lambda pods: not pods)
    await use("0")
    await tenant.wait_for_list(
        "pods", lambda pods: pods and pods[0]["spec"]["containers"][0]["args"][1] == "org/better"
    )


async def test_a_standby_of_another_release_finishes_a_killed_leaders_rollout_with_the_recorded_image(tenant, operator):
    running, start = operator
    await tenant.apply()
    first = (await tenant.wait_for_condition("Ready")).stable_revision
    start("second")
    await tenant.apply(model="org/better", rollout={"steps": [50, 100], "stepDuration": "3s", "keepWarm": "0s"})
    await tenant.wait_for_status(lambda status: status.rollout and status.rollout.phase == "Analysing")
    running[0].kill()
    status = await tenant.wait_for_condition("Ready")
    assert status.previous_revision == first
    assert "runtime:second" in status.condition("Outdated").message
    await tenant.wait_for_list("pods", lambda pods: len(pods) == 1)
    assert tenant.kubelet.fewest_serving == 1
    await tenant.kubectl("scale", "specdep/chat", "--replicas=2")
    pods = await tenant.wait_for_list("pods", lambda pods: len(pods) == 2)
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {"runtime:first"}
    holder = ("get", "lease/specfleet-operator", "-n", NAMESPACE, "-ojsonpath={.spec.holderIdentity}")
    assert tenant.plane.kubectl(*holder) == "second"

    running[1].terminate()
    assert await asyncio.to_thread(running[1].wait, 30) == 0
    assert tenant.plane.kubectl(*holder) == ""
    start("third")
