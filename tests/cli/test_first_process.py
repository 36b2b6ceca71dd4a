"""The command as a container's first process, to which Linux delivers only the signals that it handles."""

import signal
import subprocess
import sys

import psutil
import pytest

AS_FIRST_PROCESS = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
# It stands for a server that is still importing its libraries, and has set no handler of its own.
SLOW_START = """
import sys
from specfleet_cli import main
main.app = lambda: (print("starting", flush=True), sys.stdin.read(), sys.exit(3))
main.main()
"""


def test_sigterm_ends_it_before_its_server_has_started():
    if subprocess.run([*AS_FIRST_PROCESS, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no PID namespace")
    command = [*AS_FIRST_PROCESS, sys.executable, "-c", SLOW_START]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as container:
        assert container.stdout.readline() == b"starting\n"
        (first_process,) = psutil.Process(container.pid).children()
        first_process.send_signal(signal.SIGTERM)
        assert container.wait(60) == 0
