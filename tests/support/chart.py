"""The chart, as the real helm renders it."""

import json
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/specfleet"


def helm_template(programs, values):
    command = [
        programs / "helm",
        "template",
        "fleet",
        CHART,
        "--namespace=fleet",
        "--kube-version=1.34.0",
        "--values=-",
    ]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def relabelling(endpoint):
    """A PodMonitor's, in Prometheus's own words."""
    snake = {"targetLabel": "target_label", "sourceLabels": "source_labels"}
    return [{snake.get(key, key): value for key, value in rule.items()} for rule in endpoint["relabelings"]]


def rendered(programs, kind=None, **values):
    result = helm_template(programs, values)
    assert not result.returncode, result.stderr
    return [each for each in yaml.load_all(result.stdout, yaml.CSafeLoader) if each and kind in (None, each["kind"])]
