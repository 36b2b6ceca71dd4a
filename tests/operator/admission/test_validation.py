"""What a real API server accepts, and what kubectl says of the rest."""

import json
from pathlib import Path

import pytest
import yaml

from control_plane import KubectlError, manifest, resource
from specfleet_api.resource import KIND, Spec
from specfleet_operator.config import OperatorConfig
from specfleet_operator.manifests.pods import runtime_pod
from specfleet_operator.manifests.runtime_template import runtime_template
from specfleet_operator.revisions import ResolvedRevision, RevisionRecord, revision_of

MANIFESTS = sorted((Path(__file__).parents[3] / "examples").rglob("*.yaml"))
EXAMPLES = [path for path in MANIFESTS if f"\nkind: {KIND}\n" in path.read_text()]


def admit(plane, text):
    return json.loads(plane.kubectl("create", "--dry-run=server", "-f-", "-ojson", stdin=text))


def runtime(**fields):
    return {"spec": {"containers": [{"name": "runtime", **fields}]}}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"replcas": 2}, 'unknown field "spec.replcas"'),
        ({"resources": {"limts": {}}}, 'unknown field "spec.resources.limts"'),
        ({"podTemplate": {"spec": {"nodeSelectr": {}}}}, 'unknown field "spec.podTemplate.spec.nodeSelectr"'),
        ({"podTemplate": runtime(env=[{"name": "A", "vaule": "b"}])}, "containers[0].env[0].vaule"),
        ({"podTemplate": runtime(env=[{"value": "b"}])}, "env[0].name: Required"),
        ({"podTemplate": runtime(ports=[{"name": "debug"}])}, "ports[0].containerPort: Required"),
        ({"podTemplate": runtime(name="runtim")}, "container is named runtime"),
        ({"apiKeySecretRef": {"name": "keys"}}, "spec.apiKeySecretRef.key: Required"),
        ({"rollout": {"probes": {"prompts": []}}}, "spec.rollout.probes.prompts"),
        ({"model": {}}, "spec.model.name: Required"),
        ({"model": "--help"}, "spec.model.name"),
        ({"model": "$(HF_TOKEN)"}, "spec.model.name"),
        ({"model": "gs://bucket/model"}, "must be a Hugging Face hub name"),
        ({"model": {"name": "a", "kvCache": {"size": "2GB"}}}, "spec.model.kvCache.size"),
        ({"model": {"name": "a", "kvCache": {"size": -1}}}, "spec.model.kvCache.size"),
        ({"resources": {"limits": {"cpu": 0.5, "memory": "8GB"}}}, "spec.resources.limits.memory"),
        ({"model": {"name": "a", "kvCache": {"swapSize": -1}}}, "spec.model.kvCache.swapSize"),
        ({"gateway": {}}, "spec.gateway.redaction: Required"),
        ({"gateway": {"redaction": None}}, "spec.gateway.redaction: Required"),
        ({"gateway": {"redaction": "secrets"}}, 'supported values: "Secrets", "PersonalData", "None"'),
        ({"gateway": {"redaction": "None", "fallbacks": [{"url": "https://me:pw@west.example"}]}}, "fallbacks[0].url"),
        ({"gateway": {"redaction": "None", "fallbacks": [{"url": "http://west:65536"}]}}, "fallbacks[0].url"),
        ({"gateway": {"redaction": "None", "fallbacks": [{"url": "http://[fd00:1]"}]}}, "fallbacks[0].url"),
        ({"telemetry": {"otlpEndpoint": "collector:4318"}}, "spec.telemetry.otlpEndpoint"),
        ({"telemetry": {"otlpEndpoint": "http://collector/$(HF_TOKEN)"}}, "spec.telemetry.otlpEndpoint"),
        ({"golden": {"configMap": {"name": "cases", "key": ".."}}}, "spec.golden.configMap.key"),
        ({"golden": {"schedule": "nightly"}}, "spec.golden.schedule"),
        ({"maxQueue": 0}, "spec.maxQueue"),
        ({"maxNumSeqs": 1025}, "spec.maxNumSeqs"),
        ({"maxNumBatchedTokens": 16}, "spec.maxNumBatchedTokens"),
        ({"maxNumSeqs": 512, "maxNumBatchedTokens": 256}, "must be at least maxNumSeqs"),
        ({"speculation": {"pool": {"model": {"name": "a"}, "maxNumSeqs": 64, "maxNumBatchedTokens": 32}}}, "at least"),
        ({"tlsSecretRef": {}}, "spec.tlsSecretRef.name: Required"),
        ({"model": {"name": "a", "adapter": "--help"}}, "spec.model.adapter"),
        ({"model": {"name": "a", "adapterRevision": "v1"}}, "adapterRevision needs an adapter"),
        ({"model": {"name": "a", "weights": "int8"}}, "int8 weights run only on CPU"),
        ({"gpus": 0, "model": {"name": "a", "weights": "int8", "activations": "fp8"}}, "leave activations out"),
        ({"speculation": {"pool": {"model": {"name": "a", "weights": "int8"}}}}, "the pool's model.weights"),
        ({"model": {"name": "a", "kvCache": {"dtype": "int8"}}}, "an int8 KV cache runs only on CPU"),
        ({"tensorParallel": 2}, "each GPU is a rank"),
        ({"gpus": 4, "tensorParallel": 2}, "each GPU is a rank"),
        ({"pipelineParallel": 0}, "spec.pipelineParallel"),
        ({"pipelineParallel": 2, "speculation": {"drafters": [{"type": "medusa", "name": "a"}]}}, "do not work with"),
        ({"speculation": {"pool": {"replicas": 2}}}, "spec.speculation.pool.model: Required"),
        ({"speculation": {"pool": {"model": {"name": "--help"}}}}, "spec.speculation.pool.model.name"),
        ({"speculation": {"pool": {"model": {"name": "a"}, "gpus": 1, "tensorParallel": 2}}}, "each GPU is a rank"),
        ({"speculation": {"drafters": [{"type": "eagle", "name": "a"}]}}, 'supported values: "model", "medusa"'),
        ({"speculation": {"drafters": [{"type": "model"}]}}, "needs a name"),
        ({"speculation": {"drafters": [{"type": "eagle3"}]}}, "needs a name"),
        ({"speculation": {"drafters": [{"type": "suffix", "name": "a"}]}}, "takes no name"),
        ({"speculation": {"allowedK": [1, 3]}}, "must include 0"),
        ({"speculation": {"allowedK": [0, 3, 3]}}, "must not repeat"),
        ({"speculation": {"allowedK": [16]}}, "less than or equal to 15"),
        ({"slo": {"timePerToken": {"limit": "120"}}}, "spec.slo.timePerToken.limit"),
        ({"slo": {"timePerToken": {"limit": "0ms"}}}, "longer than zero"),
        ({"slo": {"timePerToken": {"limit": "1s", "percentile": 100}}}, "less than 100"),
        ({"rollout": {"steps": [50, 10]}}, "must not decrease"),
        ({"rollout": {"steps": [0, 10]}}, "a step of 0 in rollout.steps needs a gateway"),
        ({"rollout": {"maxSurge": 0}}, "cannot both be 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kubectl_names_the_mistake(plane, spec, message):
    with pytest.raises(KubectlError) as refusal:
        admit(plane, manifest(**spec))
    assert message in str(refusal.value)


def test_defaulting_marks_a_resource_unseen_and_leaves_its_revision_alone(plane):
    stored = admit(plane, manifest())
    assert stored["status"] == {"observedGeneration": -1}
    assert stored["spec"]["rollout"]["maxSurge"] == 1
    assert "steps" not in stored["spec"]["rollout"]  # Its default depends on the gateway.
    assert revision_of(stored["spec"]) == revision_of(resource()["spec"])


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_each_example_and_its_pod_are_admitted(plane, path):
    (written,) = (document for document in yaml.safe_load_all(path.read_text()) if document["kind"] == KIND)
    written["metadata"].pop("namespace", None)  # which this API server does not have
    stored = admit(plane, json.dumps(written))
    spec = Spec.model_validate(stored["spec"])
    config = OperatorConfig(image="cuda", cpu_image="cpu")
    resolved = ResolvedRevision(
        model=spec.model.name, template=runtime_template(stored["metadata"]["name"], spec, config)
    )
    pod = admit(plane, json.dumps(runtime_pod(stored, "abc", RevisionRecord(name="abc", resolved=resolved), {}, 300)))
    assert pod["spec"]["containers"][0]["args"][:2] == ["serve", spec.model.name]
