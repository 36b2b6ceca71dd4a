import os
import sys

import pytest
from typer.testing import CliRunner

from specfleet_cli.main import app


def specfleet(*arguments):
    return CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})


@pytest.mark.parametrize("command", ["demo", "sandbox up", "sandbox exec -- true", "sandbox down", "images build"])
@pytest.mark.parametrize(("platform", "user", "cause"), [("darwin", 0, "needs Linux"), ("linux", 1000, "needs root")])
def test_a_host_that_cannot_run_the_sandbox_is_told_its_options(monkeypatch, command, platform, user, cause):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    result = specfleet(*command.split())
    assert result.exit_code == 1
    for words in (cause, "sudo", "--context", "specfleet serve"):
        assert words in result.stderr


@pytest.mark.parametrize("options", [["--registry", "example.com"], ["--pull-secret", "key"], ["--context", ""]])
def test_the_demo_never_guesses_a_context(options):
    result = specfleet("demo", *options)
    assert result.exit_code == 2
    assert "--context" in result.stderr


@pytest.mark.parametrize("registry", ["https://example.com", "example.com/Team", "-x", 'a"\nb: c', ""])
def test_a_malformed_registry_is_refused_before_any_build(registry):
    result = specfleet("images", "build", "--engine=false", f"--registry={registry}")
    assert result.exit_code == 1
    assert "is no registry" in result.stderr


def test_an_unknown_image_is_refused_with_the_choices():
    assert "operator, gateway, runtime-cpu, runtime" in specfleet("images", "build", "--engine=false", "envoy").stderr
