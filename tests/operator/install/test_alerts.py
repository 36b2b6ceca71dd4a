"""The chart's alert rules, under promtool. Each fires on its fault, and not on harmless series that resemble it."""

import subprocess

import pytest
import yaml

from chart import rendered

OPERATOR = 'job="specfleet-operator", namespace="fleet"'
CHAT = {"namespace": "models", "deployment": "chat"}


def operator(metric, labels=""):
    return f"specfleet_operator_{metric}{{{OPERATOR}, {labels}}}"


def chat(metric, labels="", pod="a"):
    job = next((f"specfleet-{kind}" for kind in ("operator", "gateway") if f"_{kind}_" in metric), "specfleet-runtime")
    return f'{metric}{{job="{job}", namespace="models", deployment="chat", pod="{pod}", {labels}}}'


def condition(kind, reason="Any", pod="a"):
    return chat("specfleet_operator_condition", f'type="{kind}", reason="{reason}"', pod)


def replicas(state):
    return chat("specfleet_operator_replicas", f'state="{state}"')


def lag(quick, slow):
    counts = {"0.5": quick, "1.0": quick + slow, "+Inf": quick + slow}
    return {operator("loop_lag_seconds_bucket", f'pod="a", le="{le}"'): f"0+{n}x30" for le, n in counts.items()}


def reconciles(outcome):
    return {operator("reconciles_total", f'outcome="{each}"'): "0+60x30" for each in ("ok", outcome)}


def speedup(values, decode_seconds="0+30x30"):
    return {chat("specfleet_operator_speedup"): values, chat("specfleet_decode_seconds_total"): decode_seconds}


def requests(failed):
    answered = chat("vllm:request_success_total", 'finished_reason="stop"')
    return {answered: f"0+{100 - failed}x30", chat("specfleet_requests_failed_total"): f"0+{failed}x30"}


def refusals(cause, percent):
    answered = chat("vllm:request_success_total", 'finished_reason="stop"')
    refused = chat("specfleet_requests_refused_total", f'cause="{cause}"')
    return {answered: f"0+{100 - percent}x30", refused: f"0+{percent}x30"}


def responses(route, code, percent):
    rates = {'route="a", code="200"': 100 - percent, f'route="{route}", code="{code}"': percent}
    return {chat("specfleet_gateway_requests_total", labels): f"0+{rate}x30" for labels, rate in rates.items()}


def streams(outcome, reason):
    return chat(f"specfleet_gateway_streams_{outcome}_total", f'route="a", reason="{reason}"')


# For each alert: the labels and summary that it has at minute 30 of the first series, then series that leave it quiet.
# A series has a sample a minute: "a+bxn" starts at a and grows by b, n times.
CASES = {
    "SpecfleetNoLeader": (
        {"severity": "critical"},
        "No operator holds the Lease. Pods serve on, but none is replaced and no canary is judged.",
        {operator("leader"): "0x30", operator("leader").replace('"fleet"', '"another-release"'): "1x30"},
        {operator("leader", 'pod="a"'): "1x28 stale", operator("leader", 'pod="b"'): "0x29 1"},  # a failover
    ),
    "SpecfleetReconcilesFailing": (
        {"severity": "warning", "namespace": "fleet"},
        "50% of the operator's rounds fail.",
        reconciles("api_error"),
        reconciles("conflict"),
    ),
    "SpecfleetOperatorLagging": (
        {"severity": "warning", "namespace": "fleet", "pod": "a"},
        "a is short of CPU, so its decisions are late.",
        lag(10, 50),
        lag(240, 2),
    ),
    "SpecfleetUnavailable": (
        {"severity": "critical", **CHAT},
        "models/chat has no pod that serves.",
        {condition("Available"): "1x5 0x25", replicas("ready"): "2x5 0x25", replicas("desired"): "2x30"},
        {condition("Available"): "0x30", replicas("ready"): "0x30", replicas("desired"): "2x30"},  # a first download
        {condition("Available"): "1x5 0x25", replicas("ready"): "2x5 0x25", replicas("desired"): "2x5 0x25"},
    ),
    "SpecfleetSLOBreached": (
        {"severity": "critical", **CHAT},
        "models/chat is in a breach that no rollback has ended.",
        {condition("SLOMet"): "0x27 stale", condition("SLOMet", pod="b"): "_x28 0x2"},  # through a change of leader
        {condition("SLOMet"): "1x28 0x1"},
        {condition("SLOMet"): "0x30", condition("Stalled", "PausedOnBreach"): "1x30"},
    ),
    "SpecfleetStalled": (
        {"severity": "warning", **CHAT},
        "models/chat was rolled back, or cannot run its spec.",
        {condition("Stalled", "RolledBack"): "1x30"},
        {condition("Stalled", "Unschedulable"): "_x29 1 1", condition("Reconciling"): "1x28 stale"},
    ),
    "SpecfleetRolloutHeld": (
        {"severity": "warning", "reason": "Overloaded", **CHAT},
        "The rollout of models/chat is held: Overloaded.",
        {condition("Reconciling", "Overloaded"): "1x30"},
        {condition("Reconciling", "Loading"): "1x30"},
    ),
    "SpecfleetPoolDegraded": (
        {"severity": "warning", **CHAT},
        "models/chat serves without all of its draft pool.",
        {condition("PoolReady", "PoolDegraded"): "0x30"},
        {condition("PoolReady", "PoolLoading"): "0x30"},
    ),
    "SpecfleetSpeedupLost": (
        {"severity": "warning", **CHAT},
        "models/chat has lost its gain from speculation, which is now 1.02x.",
        speedup("1.8x4 1.02x25"),
        speedup("1.8x4 1.02x15 1.7x10"),  # Learning won it back.
        speedup("1.8x4 1.4x25"),
        speedup("1.02x30"),  # It never had one.
        speedup("1.8x4 1.02x25", decode_seconds="9x30"),  # There is no traffic.
    ),
    "SpecfleetPodsUnreadable": (
        {"severity": "warning", **CHAT},
        "The operator cannot read 1 of the pods of models/chat.",
        {replicas("ready"): "3x30", replicas("scraped"): "2x30"},
        {replicas("ready"): "3x30", replicas("scraped"): "3x30", replicas("desired"): "5x30"},
    ),
    "SpecfleetGoldenDrift": (
        {"severity": "warning", **CHAT},
        "The answers of models/chat fail their golden check.",
        {condition("GoldenPassed"): "1x29 0"},
        {condition("GoldenPassed"): "0x20 1x10"},
    ),
    "SpecfleetCircuitOpen": (
        {"severity": "warning", **CHAT},
        "The gateway of models/chat finds a route failing or slow.",
        {chat("specfleet_gateway_circuit_open", 'revision="a"'): "0x20 1x10"},
        {chat("specfleet_gateway_circuit_open", 'revision="a"'): "0x27 1x3"},
    ),
    "SpecfleetGatewayFailing": (
        {"severity": "critical", **CHAT},
        "50% of requests fail at the gateway of models/chat.",
        responses("gateway", 503, percent=50),
        responses("gateway", 503, percent=1),
        responses("a", 429, percent=50),
    ),
    "SpecfleetGatewayRefusing": (
        {"severity": "warning", "code": "401", **CHAT},
        "The gateway of models/chat refuses many requests with 401.",
        responses("gateway", 401, percent=50),
        responses("gateway", 401, percent=5),
        responses("a", 400, percent=50),
    ),
    "SpecfleetStreamsBroken": (
        {"severity": "warning", "reason": "no_pod", **CHAT},
        "Streams from models/chat broke off: no_pod.",
        {streams("broken", "no_pod"): "0x28 1 1"},
        {streams("broken", "no_pod"): "0x5 9x25", streams("resumed", "broken"): "0+9x30"},
    ),
    "SpecfleetStreamsResuming": (
        {"severity": "warning", **CHAT},
        "The pods of models/chat keep dying or freezing in mid-stream.",
        {streams("resumed", "silent"): "0+2x30"},
        {streams("resumed", "broken"): "0x22 300x7"},  # one lost node
        {streams("resumed", "leaving"): "0+50x30"},  # nodes that are drained in turn
    ),
    "SpecfleetEngineHung": (
        {"severity": "critical", "pod": "a", **CHAT},
        "models/a has work, and finishes no step.",
        {chat("specfleet_longest_wait_seconds"): "0+60x30"},
        {chat("specfleet_longest_wait_seconds"): "5x30"},
    ),
    "SpecfleetRequestsFailing": (
        {"severity": "critical", **CHAT},
        "100% of requests to models/chat fail.",
        requests(failed=100),
        requests(failed=1),
        dict.fromkeys(requests(failed=0), "0x30"),
    ),
    "SpecfleetShedding": (
        {"severity": "warning", **CHAT},
        "models/chat refuses requests because its queues are full.",
        {chat("specfleet_requests_shed_total"): "0+5x30"},
        {chat("specfleet_requests_shed_total"): "0x26 500x3"},  # one burst
    ),
    "SpecfleetRefusing": (
        {"severity": "warning", "cause": "context_length", **CHAT},
        "models/chat refuses many of its requests: context_length.",
        refusals("context_length", percent=100),
        refusals("context_length", percent=5),
        refusals("queue_full", percent=50),
    ),
    "SpecfleetCacheThrashing": (
        {"severity": "warning", **CHAT},
        "models/chat keeps preempting requests for lack of KV cache.",
        {chat("vllm:num_preemptions_total"): "0+60x30"},
        {chat("vllm:num_preemptions_total"): "0+1x30"},
    ),
}


@pytest.fixture(scope="module")
def rules(programs):
    (rule,) = rendered(programs, "PrometheusRule", monitoring={"alerts": True})
    return rule["spec"]


def test_every_alert_has_a_case(rules):
    assert [rule["alert"] for group in rules["groups"] for rule in group["rules"]] == list(CASES)


def test_each_alert_fires_on_its_fault_alone(rules, checkers, tmp_path):
    def case(alert, series, expected):
        return {
            "name": f"{alert} {'fires' if expected else 'is quiet'}",
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "alert_rule_test": [{"eval_time": "30m", "alertname": alert, "exp_alerts": expected}],
        }

    cases = []
    for alert, (labels, summary, fault, *harmless) in CASES.items():
        cases.append(case(alert, fault, [{"exp_labels": labels, "exp_annotations": {"summary": summary}}]))
        cases += [case(alert, series, []) for series in harmless]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    for command in (["check", "rules", "rules.yaml"], ["test", "rules", "cases.yaml"]):
        done = subprocess.run([checkers / "promtool", *command], cwd=tmp_path, capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
