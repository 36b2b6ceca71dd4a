from contextlib import ExitStack

import pytest

from gateways import SteeredGateway, Stub


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    """Each test gives it routes of its own."""
    with SteeredGateway(tmp_path_factory.mktemp("gateway"), environment={"FALLBACK_KEY": "sk-fallback\n"}) as gateway:
        yield gateway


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
