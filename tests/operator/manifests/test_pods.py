"""The pods that a resource becomes, and what the operator reads back from them."""

import pytest
import typer.main

from specfleet_api.resource import Spec
from specfleet_cli.main import app
from specfleet_operator.config import OperatorConfig
from specfleet_operator.decide.health.pod_faults import find_fault
from specfleet_operator.manifests.pipeline_groups import replica_pods
from specfleet_operator.manifests.pods import exclude_node, pool_pod, runtime_pod
from specfleet_operator.manifests.revision import resolve_revision
from specfleet_operator.manifests.runtime_template import runtime_template
from specfleet_operator.observe.replicas import read_replica
from specfleet_operator.revisions import ResolvedRevision, RevisionFindings, RevisionRecord, revision_of
from specfleet_operator.series import StatsSeries

MODEL = {"model": {"name": "org/big"}}
DRAFTERS = {"speculation": {"drafters": [{"type": "model", "name": "org/small"}, {"type": "suffix"}]}}


def pod(spec, findings=None, name="chat", **settings):
    config = OperatorConfig(image="runtime:1", cpu_image="runtime:1-cpu", **settings)
    spec = Spec.model_validate(MODEL | spec)
    resolved = ResolvedRevision(model=spec.model.name, template=runtime_template(name, spec, config))
    resource = {"metadata": {"name": name, "uid": "1", "labels": {"app.kubernetes.io/instance": "argo"}}}
    return runtime_pod(resource, "0123456789", RevisionRecord(name="r", resolved=resolved, findings=findings), {}, 90)


def flags(built):
    """As the command itself parses them."""
    command, *arguments = built["spec"]["containers"][0]["args"]
    serve = typer.main.get_command(app).commands[command]
    here = [f"--annotations={__file__}"] if command == "serve" else []  # a file that exists
    serve.make_context(command, [*arguments, *here])
    return arguments


def test_origins_and_a_chat_template_become_flags_and_make_a_revision():
    model = {"model": {"name": "org/big", "chatTemplate": "{{ messages }}\n$(SPECFLEET_API_KEY)"}}
    origins = {"allowedOrigins": ["https://app.example", "*"]}
    added = set(flags(pod(model | origins))) - set(flags(pod({})))
    assert added == {
        "--allowed-origins=https://app.example",
        "--allowed-origins=*",
        "--chat-template={{ messages }}\n$$(SPECFLEET_API_KEY)",
    }
    assert len({revision_of(spec) for spec in (MODEL, model, MODEL | origins)}) == 3


def test_a_gpu_pod_has_what_a_gpu_node_and_triton_need():
    built = pod({}, runtime_class_name="nvidia", gpu_resource="example.com/gpu")
    spec = built["spec"]
    (container,) = built["spec"]["containers"]
    assert (container["image"], container["resources"]) == ("runtime:1", {"limits": {"example.com/gpu": 1}})
    assert (spec["runtimeClassName"], spec["tolerations"][0]["key"]) == ("nvidia", "example.com/gpu")
    assert (
        spec["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"].items()
        <= built["metadata"]["labels"].items()
    )
    assert "--device=cuda" in flags(built)
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    writable = {mount["mountPath"]: volumes[mount["name"]].get("emptyDir") for mount in container["volumeMounts"]}
    assert (writable["/dev/shm"], writable["/cache"], writable["/tmp"]) == ({"medium": "Memory"}, {}, {})
    assert {"name": "TRITON_CACHE_DIR", "value": "/cache/triton"} in container["env"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert spec["automountServiceAccountToken"] is False
    assert spec["terminationGracePeriodSeconds"] > 90
    assert "app.kubernetes.io/instance" not in built["metadata"]["labels"]


def test_a_cpu_pod_asks_for_nothing_of_a_gpu():
    built = pod({"gpus": 0, "resources": {"limits": {"cpu": 1}}}, runtime_class_name="nvidia")
    (container,) = built["spec"]["containers"]
    assert (container["image"], container["resources"]) == ("runtime:1-cpu", {"limits": {"cpu": 1}})
    assert "runtimeClassName" not in built["spec"]
    assert "nvidia.com/gpu" not in [toleration["key"] for toleration in built["spec"]["tolerations"]]
    assert "--device=cpu" in flags(built)


def test_each_field_of_the_model_reaches_the_runtime():
    model = {"name": "org/big", "revision": "v2", "servedNames": ["assistant"], "weights": "fp8", "maxContext": 4096}
    assert {
        "--revision=v2",
        "--served-model-name=chat",
        "--served-model-name=assistant",
        "--weights=fp8",
        "--kv-cache=bf16",
        "--kv-cache-size=2147483648",
        "--max-context=4096",
        "--drafter=model:org/small",
        "--drain-timeout=90",
    } <= set(flags(pod({"model": model | {"kvCache": {"dtype": "bf16", "size": "2Gi"}}} | DRAFTERS)))


@pytest.mark.parametrize(("weights", "kv_cache"), [("checkpoint", "fp8"), ("fp8", "fp8"), ("int8", "int8")])
def test_the_kv_cache_is_int8_by_default_only_beside_int8_weights(weights, kv_cache):
    assert f"--kv-cache={kv_cache}" in flags(pod({"gpus": 0, "model": {"name": "org/big", "weights": weights}}))


def test_the_runtime_and_the_pool_take_the_flags_of_their_stages():
    layout = {"gpus": 0, "tensorParallel": 2, "pipelineParallel": 3}
    pool = layout | {"model": {"name": "org/small", "revision": "v1", "kvCacheSize": "1Mi", "maxContext": 64}}
    spec = Spec.model_validate(MODEL | layout | {"speculation": {"pool": pool}})
    resolved = resolve_revision("chat", spec, OperatorConfig(image="a", cpu_image="b"), None)
    resource = {"metadata": {"name": "chat", "namespace": "team", "uid": "1"}}
    built = runtime_pod(resource, "0123456789", RevisionRecord(name="r", resolved=resolved), {}, 90)
    target, drafter = (set(flags(replica_pods(one, 3)[2])) for one in (built, pool_pod(resource, resolved.pool)))
    assert {"--tensor-parallel=2", "--pipeline-parallel=3", "--stage=2"} <= target & drafter
    assert {"org/small", "--revision=v1", "--kv-cache-size=1048576", "--max-context=64"} <= drafter - target


def test_secrets_and_the_cache_claim_reach_the_pod_by_reference_and_displace_the_charts():
    hub = {"name": "hub", "key": "token"}
    api = {"name": "keys", "key": "api"}
    spec = {"model": {"name": "org/big", "hubTokenSecretRef": hub, "cacheClaim": "models"}, "apiKeySecretRef": api}
    built = pod(spec, env=[{"name": "HF_TOKEN", "value": "shared"}], cache_volume={"hostPath": {"path": "/m"}})["spec"]
    assert [variable for variable in built["containers"][0]["env"] if variable["name"].endswith(("KEY", "TOKEN"))] == [
        {"name": "SPECFLEET_API_KEY", "valueFrom": {"secretKeyRef": api}},
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": hub}},
    ]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}} in built["volumes"]


def test_tls_swap_and_the_queue_reach_the_runtime_only_when_set():
    model = {"name": "org/big", "kvCache": {"swapSize": 0}}
    built = pod({"model": model, "maxQueue": 8, "tlsSecretRef": {"name": "cert"}})["spec"]
    plain = pod({})["spec"]
    (container,) = built["containers"]
    folder = "/etc/specfleet-tls"
    assert set(container["args"]) - set(plain["containers"][0]["args"]) == {
        *("--swap-size=0", "--max-queue=8", f"--tls-cert={folder}/tls.crt", f"--tls-key={folder}/tls.key")
    }
    (volume,) = (volume for volume in built["volumes"] if volume not in plain["volumes"])
    assert volume["secret"]["secretName"] == "cert"
    assert [item["path"] for item in volume["secret"]["items"]] == ["tls.crt", "tls.key"]
    assert {"name": volume["name"], "mountPath": folder, "readOnly": True} in container["volumeMounts"]
    assert {container[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "liveness", "readiness")} == {"admin"}


def test_the_batch_limits_reach_the_runtime_only_when_set():
    (limited,) = pod({"maxNumSeqs": 8, "maxNumBatchedTokens": 64})["spec"]["containers"]
    (plain,) = pod({})["spec"]["containers"]
    assert set(limited["args"]) ^ set(plain["args"]) == {"--max-num-seqs=8", "--max-num-batched-tokens=64"}


def test_excluding_a_node_keeps_each_term_of_the_pods_own_affinity():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]} for pool in "ab"]
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}
    built = exclude_node(pod({"podTemplate": {"spec": {"affinity": affinity}}}), "sick")
    away = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["sick"]}]}
    assert built["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [term | away for term in terms]


def test_a_revisions_pods_spread_over_nodes_by_themselves():
    (constraint,) = pod({})["spec"]["topologySpreadConstraints"]
    selector = {"specfleet.dev/deployment": "chat", "specfleet.dev/revision": "0123456789"}
    assert constraint["labelSelector"] == {"matchLabels": selector}


def test_names_in_stores_are_pinned_and_their_secrets_reach_the_pod():
    model, adapter, drafter = "s3://models/chat/", "oci://registry.example:5000/lora:v1", "oci://registry.example/small"
    digest = f"sha256:{'a' * 64}"
    secrets = {"s3SecretRef": {"name": "aws"}, "registrySecretRef": {"name": "pull"}}
    spec = {
        "model": {"name": model, "adapter": adapter, **secrets},
        "speculation": {"drafters": [{"type": "model", "name": f"{drafter}@{digest}"}]},
    }
    built = pod(spec, RevisionFindings(commits={model: "bbb", adapter: digest, drafter: digest}, kv_tokens=1))
    pins = {"--revision=bbb", f"--adapter-revision={digest}", f"--drafter=model:{drafter}@{digest}"}
    assert pins <= set(flags(built))

    container = built["spec"]["containers"][0]
    env = {variable["name"]: variable for variable in container["env"]}
    entry = {"name": "aws", "key": "AWS_SECRET_ACCESS_KEY", "optional": False}
    assert env["AWS_SECRET_ACCESS_KEY"]["valueFrom"] == {"secretKeyRef": entry}
    assert env["AWS_ENDPOINT_URL"]["valueFrom"]["secretKeyRef"]["optional"]
    mount = next(mount for mount in container["volumeMounts"] if mount["mountPath"] == env["DOCKER_CONFIG"]["value"])
    volume = next(volume for volume in built["spec"]["volumes"] if volume["name"] == mount["name"])
    assert volume["secret"]["secretName"] == "pull"


def test_later_pods_are_pinned_to_the_commits_that_ran_even_where_the_spec_names_a_branch():
    drafters = [{"type": "model", "name": "org/small", "revision": "main"}]
    spec = {"model": {"name": "org/big", "revision": "main"}, "speculation": {"drafters": drafters}}
    arguments = flags(pod(spec, RevisionFindings(commits={"org/big": "aaa", "org/small": "bbb"}, kv_tokens=1)))
    assert {"--revision=aaa", "--drafter=model:org/small@bbb"} <= set(arguments)
    assert not any("main" in argument for argument in arguments)


def test_an_adapter_is_pinned_too_and_a_draft_pool_does_not_get_it():
    model = {"name": "org/big", "adapter": "org/lora", "adapterRevision": "main"}
    spec = {"model": model, "speculation": {"pool": {"model": {"name": "org/small"}}}}
    resolved = resolve_revision("chat", Spec.model_validate(spec), OperatorConfig(image="a", cpu_image="b"), None)
    assert {"--adapter=org/lora", "--adapter-revision=main"} <= set(flags(resolved.template))
    assert not any("adapter" in flag for flag in flags(resolved.pool.template))

    pinned = flags(pod({"model": model}, RevisionFindings(commits={"org/big": "aaa", "org/lora": "bbb"}, kv_tokens=1)))
    assert {flag for flag in pinned if "revision=" in flag} == {"--revision=aaa", "--adapter-revision=bbb"}


def test_the_pod_template_merges_by_key_and_cannot_take_our_labels():
    token = {"name": "HF_HOME", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}
    runtime = {"name": "runtime", "env": [token], "readinessProbe": {"tcpSocket": {"port": 8000}}}
    cache = {"name": "cache", "persistentVolumeClaim": {"claimName": "models"}}
    patch = {
        "metadata": {"labels": {"team": "a", "specfleet.dev/revision": "mine", "specfleet.dev/serving": "true"}},
        "spec": {"containers": [{"name": "proxy", "image": "p"}, runtime], "volumes": [cache], "tolerations": [{}]},
    }
    built = pod({"podTemplate": patch})
    (container, sidecar) = built["spec"]["containers"]
    labels = built["metadata"]["labels"]
    assert (sidecar["name"], len(built["spec"]["tolerations"])) == ("proxy", 2)
    assert token in container["env"]
    assert {"name": "HOME", "value": "/tmp"} in container["env"]
    assert set(container["readinessProbe"]) == {"tcpSocket", "periodSeconds", "failureThreshold", "timeoutSeconds"}
    assert cache in built["spec"]["volumes"]
    assert (labels["team"], labels["specfleet.dev/revision"]) == ("a", "0123456789")
    assert "specfleet.dev/serving" not in labels


@pytest.mark.parametrize(
    ("edit", "is_new"),
    [
        ({"replicas": 9}, False),
        ({"speculation": {"allowedK": [2], "minAcceptance": 0.5}}, False),
        ({"slo": {"errorRate": "1%"}, "rollout": {"drainTimeout": "1m"}}, False),
        ({"podTemplate": {}, "resources": {}}, False),
        ({"gpus": 0}, True),
        ({"pipelineParallel": 2}, True),
        ({"tensorParallel": 1}, True),
        ({"speculation": {"pool": {"model": {"name": "org/small"}}}}, True),
        ({"networkPolicy": {"enabled": False}}, False),
        ({"image": "other"}, True),
        ({"model": {"name": "org/big", "weights": "fp8"}}, True),
        (DRAFTERS, True),
        ({"disruptionBudget": {"maxUnavailable": 2}}, False),
        ({"apiKeySecretRef": {"name": "keys", "key": "api"}}, True),
        ({"tlsSecretRef": {"name": "cert"}}, True),
        ({"maxQueue": 8}, True),
        ({"maxNumSeqs": 8}, True),
        ({"maxNumBatchedTokens": 64}, True),
        ({"resources": {"limits": {"cpu": 1}}}, True),
        ({"podTemplate": {"metadata": {"annotations": {"restarted": "now"}}}}, True),
    ],
)
def test_only_fields_that_shape_a_pod_make_a_revision(edit, is_new):
    assert (revision_of(MODEL | edit) != revision_of(MODEL)) == is_new


def test_a_revisions_name_never_changes_between_releases():
    assert revision_of(MODEL | DRAFTERS) == "7c82f4ec43"


def container(**fields):
    return {"containerStatuses": [{"name": "runtime", "image": "runtime:9", **fields}]}


def ended(code, message="", reason="Error"):
    last = {"terminated": {"exitCode": code, "reason": reason, "message": message}}
    return {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": last}


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ({}, None),
        (container(state={"waiting": {"reason": "ContainerCreating"}}), None),
        (container(**ended(1), restartCount=1), None),
        (container(**ended(1, "Traceback\n  here\nKeyError: 1\n"), restartCount=2), ("CrashLoop", ": KeyError: 1 (")),
        (container(**ended(78, "No such model.\n")), ("Misconfigured", "No such model. (exit code 78)")),
        (container(**ended(69, "No hub."), restartCount=9), ("DownloadFailed", "No hub.")),
        (container(**ended(137, reason="OOMKilled")), ("OOMKilled", "memory")),
        (container(state={"waiting": {"reason": "ErrImagePull"}}), ("ImagePullFailed", "runtime:9")),
        (
            container(state={"waiting": {"reason": "CreateContainerConfigError", "message": "no secret hub"}}),
            ("CreateContainerConfigError", "no secret hub"),
        ),
        (
            {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "gpu"}]},
            ("Unschedulable", "gpu"),
        ),
    ],
)
def test_a_pods_fault_is_named(status, expected):
    metadata = {"name": "p", "labels": {}, "creationTimestamp": "2027-01-01T00:00:00Z"}
    found = find_fault(read_replica([{"metadata": metadata, "status": status}], StatsSeries(), None), 0)
    assert (found and found.cause.reason) == (expected and expected[0])
    assert not found or expected[1] in found.cause.message


@pytest.mark.parametrize(("of_target", "of_pool"), [("fp8", None), (None, "bf16")])
def test_the_target_and_the_pool_each_get_only_their_own_activations(of_target, of_pool):
    pool = {"model": {"name": "org/small", "activations": of_pool}}
    spec = Spec.model_validate({"model": {"name": "org/big", "activations": of_target}, "speculation": {"pool": pool}})
    resolved = resolve_revision("chat", spec, OperatorConfig(image="a", cpu_image="b"), None)
    for template, setting in ((resolved.template, of_target), (resolved.pool.template, of_pool)):
        given = [flag for flag in flags(template) if flag.startswith("--activations")]
        assert given == ([f"--activations={setting}"] if setting else [])
