"""The runbook has an entry for each alert, and for each reason in the operator's source."""

import ast
import re

import yaml

from chart import CHART, ROOT
from specfleet_api.resource import LatencyObjective, SloSpec
from specfleet_operator.decide.analysis import objectives

RUNBOOK = (ROOT / "docs/runbook.md").read_text()
ENTRIES = ["".join(names) for names in re.findall(r"^### (\w+)\n\S|^\| `([A-Z]\w+)` \| \S", RUNBOOK, re.MULTILINE)]


def parameters(node):
    if isinstance(node, ast.ClassDef):
        return [field.target.id for field in node.body if isinstance(field, ast.AnnAssign)]
    return [argument.arg for argument in node.args.args if argument.arg != "self"]


def reasons_in(sources):
    """Every word that is passed or assigned to something named `reason`."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    signatures = [
        (n.name, parameters(n)) for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    ]
    places = {name: taken.index("reason") for name, taken in signatures if "reason" in taken}
    assigned = [(ast.unparse(node.targets[0]), node.value) for node in nodes if isinstance(node, ast.Assign)]
    constants = {name: value for name, value in assigned if name.isupper()}

    def words(node):
        match node:
            case ast.Constant(str(word)):
                return {word}
            case ast.IfExp(_, one, other):
                return words(one) | words(other)
            case ast.Name(name) | ast.Attribute(_, name) if name in constants:
                return words(constants[name])
        return set()

    values = [value for name, value in assigned if name == "reason"]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        values += [keyword.value for keyword in call.keywords if keyword.arg == "reason"]
        callee = ast.unparse(call.func).rpartition(".")[2]
        if callee in places:
            place = places[callee]
            values += call.args[place : place + 1]
    return {word for value in values for word in words(value)}


def test_there_is_one_entry_for_each_reason_and_alert_and_no_other():
    reasons = reasons_in(path.read_text() for path in (ROOT / "operator/specfleet_operator").rglob("*.py"))
    latencies = [name for name, field in SloSpec.model_fields.items() if field.annotation == LatencyObjective | None]
    slo = SloSpec.model_validate({SloSpec.model_fields[name].alias: {"limit": "1s"} for name in latencies})
    reasons |= {objective.reason for objective in objectives.slo_objectives(slo)}  # these are named after their fields
    groups = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"]}
    assert sorted(ENTRIES) == sorted(reasons | alerts)


def test_each_alerts_entry_has_its_severity_and_delay():
    for group in yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            delay = f"after {rule['for'].removesuffix('m')} min" if "for" in rule else "at once"
            assert f"### {rule['alert']}\n*{rule['labels']['severity'].capitalize()}, {delay}.*" in RUNBOOK
