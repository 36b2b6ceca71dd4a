"""The tiny model, and fixtures that need a cluster. They import late, so that this file loads on a bare GPU host."""

import os
import secrets
from dataclasses import replace

import pytest

# Triton reads this when it is first imported. `make test-gpu` sets it to 0.
os.environ.setdefault("TRITON_INTERPRET", "1")

FOLDERS_RUN_ALONE = ("tests/gateway/", "tests/operator/controller/", "tests/operator/observe/", "tests/sandbox/")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only under `make test-slow`")
    config.addinivalue_line("markers", "alone: depends on timing, so `make test` runs nothing beside it")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") and not os.environ.get("SPECFLEET_SLOW_TESTS"):
            item.add_marker(pytest.mark.skip(reason="it takes minutes: make test-slow"))
        if "can_run_sandbox" in item.fixturenames:
            item.add_marker("cluster")
            item.add_marker(pytest.mark.timeout(1800))  # the first one may download programs and build images
        if item.get_closest_marker("cluster") or item.nodeid.startswith(FOLDERS_RUN_ALONE):
            item.add_marker("alone")
    # The shared sandbox runs until the last test, so start it as late as possible.
    items.sort(key=lambda item: "sandbox" in item.fixturenames)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    import tiny_model

    return tiny_model.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def can_run_sandbox():
    from specfleet_sandbox import host

    if reason := host.unsupported_reason():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def sandbox(can_run_sandbox):
    """The sandbox's Cluster, with the chart and the demo's models. One that is up is updated, used and left up."""
    from specfleet_sandbox.demo.workload import MODELS
    from specfleet_sandbox.display import Display
    from specfleet_sandbox.sandbox import running

    with running(MODELS, Display()) as cluster:
        yield cluster


@pytest.fixture
def cluster(sandbox):
    """The sandbox, aimed at a new namespace that goes when the test ends."""
    cluster = replace(sandbox, namespace=f"test-{secrets.token_hex(3)}")
    with cluster.applied({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": cluster.namespace}}):
        cluster.kubectl("wait", "--for=create", "serviceaccount/default")
        yield cluster
        print(cluster.kubectl("get", "specdep,pods,events", "--output=wide"))  # pytest shows it if the test failed


@pytest.fixture
def add_node(sandbox):
    """`nodes.add`, for nodes that go when the test ends."""
    from specfleet_sandbox import nodes

    before = nodes.names()
    yield nodes.add
    for name in nodes.names():
        if name not in before:
            nodes.remove(name)
