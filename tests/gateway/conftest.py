from contextlib import ExitStack

import pytest

from gateways import SteeredGateway, Stub


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with SteeredGateway(tmp_path_factory.mktemp("gateway"), environment={"FALLBACK_KEY": "sk-fallback\n"}) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway, start):
    """Each test gives it routes. They go before the test's servers do, whose ports others may then take."""
    yield shared_gateway
    shared_gateway.route()


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def pod(start):
    return start(Stub())


@pytest.fixture
def spare(start):
    return start(Stub())
