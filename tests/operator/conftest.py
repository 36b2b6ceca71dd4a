import secrets

import pytest


@pytest.fixture(scope="session")
def programs(can_run_sandbox):
    from specfleet_sandbox import programs

    programs.fetch()
    return programs.CONDA_ROOT / "bin"


@pytest.fixture(scope="session")
def checkers(can_run_sandbox):
    from specfleet_sandbox import programs

    return programs.fetch_checkers()


@pytest.fixture(scope="package")
def plane(programs, tmp_path_factory):
    from control_plane import control_plane

    with control_plane(programs, tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture
def namespace(plane):
    name = f"test-{secrets.token_hex(3)}"
    plane.kubectl("create", "namespace", name)
    plane.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    return name


@pytest.fixture
async def api(plane, monkeypatch):
    from specfleet_operator.kube import connect

    monkeypatch.setenv("KUBECONFIG", str(plane.folder / "admin"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    async with await connect() as api:
        yield api
