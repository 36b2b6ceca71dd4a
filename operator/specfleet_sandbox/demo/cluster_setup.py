"""Prepares the cluster that the demo runs in, and restores it afterwards."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specfleet_sandbox import sandbox
from specfleet_sandbox.cluster import CRD, RELEASE, Cluster
from specfleet_sandbox.demo.workload import MODELS
from specfleet_sandbox.display import Display
from specfleet_sandbox.shell import SandboxError


@contextmanager
def in_sandbox(display: Display) -> Iterator[Cluster]:
    if len(os.sched_getaffinity(0)) < 2:
        raise SandboxError("The demo needs two cores: one for the stable pod, and one for the canary.")
    with sandbox.running(MODELS, display) as cluster:
        yield cluster


@contextmanager
def in_cluster(
    cluster: Cluster, registry: str | None, pull_secrets: Sequence[str], display: Display
) -> Iterator[Cluster]:
    """Uses the cluster's operator if it has one. Otherwise it installs the chart for the length of the block."""
    cluster.kubectl("get", "namespace", cluster.namespace, "--request-timeout=20s")
    for secret in pull_secrets:
        cluster.kubectl("get", "secret", secret, "--output=name")
    if cluster.operators():
        display.say(f"Specfleet is installed in {cluster.context}, so the demo keeps its registry and pull secrets.")
        yield cluster
        return
    if not registry:
        raise SandboxError(
            f"Specfleet is not installed in {cluster.context}. Publish its images with "
            "`make images push REGISTRY=...`, and give the same value as --registry."
        )
    had_crd = cluster.has_crd()
    try:
        with display.step(f"Installing the chart in {cluster.context}, namespace {cluster.namespace}"):
            cluster.install_chart({"registry": registry, "imagePullSecrets": list(pull_secrets)})
        yield cluster
    finally:
        cluster.helm("uninstall", RELEASE, "--ignore-not-found")
        # Helm keeps the CRD, marked as this release's, which would block a later install in another namespace.
        if not had_crd and cluster.has_crd() and not cluster.items(CRD, "--all-namespaces"):
            cluster.kubectl("delete", "crd", CRD)
