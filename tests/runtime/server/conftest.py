import aiohttp
import grpc
import openai
import pytest

import thinking_model
import tiny_model
from serving import Server, until


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model.write(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, model):
    names = ["--served-model-name", "tiny", "--served-model-name", "org/alias"]
    flags = "--kv-cache-size", "32Mi", "--max-queue", 16, "--force-k"  # or a slow machine might not draft
    with Server(tmp_path_factory.mktemp("server"), model, *names, *flags) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def thinking_folder(tmp_path_factory):
    return thinking_model.write(tmp_path_factory.mktemp("taught"))


@pytest.fixture(scope="session")
def thinking_server(tmp_path_factory, thinking_folder):
    flags = "--served-model-name", "taught", "--kv-cache-size", "8Mi", "--force-k"
    with Server(tmp_path_factory.mktemp("server"), thinking_folder, *flags) as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    """Every test must leave it with no request, no page in use, and no fault."""
    yield shared_server
    shared_server.set_k(5)
    until(shared_server.idle)
    assert shared_server.stats().failed == 0
    assert "Traceback" not in shared_server.log


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
async def session(server):
    async with aiohttp.ClientSession(server.url) as session:
        yield session


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield channel
