"""Schemathesis makes requests from the server's own OpenAPI document, and checks the responses against it."""

import json
import os
import subprocess

import pytest

from serving import SPECFLEET, Server, fetch, until
from specfleet_protocol.openapi import openapi_document
from specfleet_runtime.server.ports.http_api import HttpApi

# The server takes more than the document lists ("16" for 16), and refuses by rules that a schema cannot state.
EXCLUDED_CHECKS = "negative_data_rejection,positive_data_acceptance"
IS_SLOW = bool(os.environ.get("SPECFLEET_SLOW_TESTS"))
EXAMPLES = 1000 if IS_SLOW else 10
# The coverage phase sends thousands of requests, one for each boundary of each field.
PHASES = "examples,coverage,fuzzing" if IS_SLOW else "examples,fuzzing"


@pytest.fixture
def short(tmp_path, model):
    """Its context keeps the answers short."""
    with Server(tmp_path, model, "--served-model-name=org/tiny", "--max-context=128", "--kv-cache-size=8Mi") as server:
        yield server.ready()


def test_generated_requests_get_documented_answers_and_leave_nothing_behind(short, tmp_path):
    command = [SPECFLEET.with_name("schemathesis"), "run", f"{short.url}/openapi.json", "--checks=all"]
    command += [
        f"--exclude-checks={EXCLUDED_CHECKS}",
        f"--max-examples={EXAMPLES}",
        "--seed=1",
        "--generation-database=none",
    ]
    command += [f"--phases={PHASES}", "--suppress-health-check=all", "--request-timeout=300"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    until(short.idle)
    assert short.stats().failed == 0
    assert "Traceback" not in short.log
    answered = [
        sample for sample in short.samples() if sample.name == "gen_ai_server_time_to_first_token_seconds_count"
    ]
    assert {sample.labels["gen_ai_operation_name"] for sample in answered} == {"chat", "text_completion"}


def test_the_document_has_every_route_and_the_served_names(server):
    published = json.loads(fetch(f"{server.url}/openapi.json")[1])
    assert published == openapi_document(("tiny", "org/alias"))
    routes = {(route.path.replace(":.+", ""), route.method.lower()) for route in HttpApi(None, None).routes()}
    described = {(path, method) for path, methods in published["paths"].items() for method in methods}
    assert routes - {("/openapi.json", "get")} == described
