"""`make test-gpu` and `make bench-gpu` need only torch, triton, transformers and pytest."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton is built for Linux only")

GPU_TESTS = Path(__file__).with_name("gpu")


def run_on_a_bare_host(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "bare_host", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_other_packages_are_hidden():
    assert "import of numba halted" in run_on_a_bare_host("specfleet_kernels.cpu.compiler").stderr


def test_all_the_gpu_tests_load_and_an_engine_runs():
    done = run_on_a_bare_host("pytest", "-q", GPU_TESTS, "-k", "test_a_mixture_of_experts_has_the_same_bits")
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_section_of_the_gpu_benchmark_loads(tmp_path, monkeypatch):
    (tmp_path / "load_sections.py").write_text(
        "import pkgutil\n"
        "from gpu_bench import command, sections\n"
        "for name in sections.SECTIONS.values():\n"
        "    pkgutil.resolve_name(name)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    done = run_on_a_bare_host("load_sections")
    assert done.returncode == 0, done.stderr
