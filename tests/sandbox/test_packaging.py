import os
import subprocess
import sys
import zipfile
from pathlib import Path

import yaml

from specfleet_sandbox import publish, source

CHECKOUT = Path(__file__).parents[2]


def build_wheel(project, destination):
    subprocess.run(
        [sys.executable, "-P", "-m", "hatchling", "build", "-t", "wheel", "-d", destination], cwd=project, check=True
    )
    (wheel,) = destination.glob("*.whl")
    return zipfile.ZipFile(wheel)


def contents(wheel):
    return {name: wheel.read(name) for name in wheel.namelist()}


def test_an_installed_wheel_can_rebuild_itself_for_the_images(tmp_path):
    wheel = build_wheel(CHECKOUT, tmp_path / "first")
    wheel.extractall(tmp_path / "site")
    script = (
        "from pathlib import Path; from specfleet_sandbox import source; source.stage(Path.cwd()); print(source.CHART)"
    )
    (tmp_path / "context").mkdir()
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    chart = Path(
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "context", env=env, text=True).strip()
    )

    assert chart.is_relative_to(tmp_path / "site")
    assert (chart / "templates/crd.yaml").read_text() == (source.CHART / "templates/crd.yaml").read_text()
    assert contents(build_wheel(tmp_path / "context", tmp_path / "second")) == contents(wheel)


def test_a_published_chart_pulls_from_its_own_registry(tmp_path):
    original = yaml.safe_load((source.CHART / "values.yaml").read_text())
    published = yaml.safe_load((publish.chart_for("example.com:5000/team", tmp_path) / "values.yaml").read_text())
    assert published == original | {"registry": "example.com:5000/team"}
