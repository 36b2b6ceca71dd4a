import shutil

import pytest


@pytest.fixture
def chat(cluster, tiny, tmp_path):
    from tiny_deployment import TinyDeployment

    return TinyDeployment(cluster, shutil.copytree(tiny, tmp_path / "model"))
