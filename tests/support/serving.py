"""A real `specfleet serve` on free loopback ports."""

import json
import os
import signal
import time
import urllib.request
from contextlib import contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from launcher import FREE_PORTS, SPECFLEET, Launched
from specfleet_api.stats import PodStats


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def fetch(url, body=None):
    """The status and the text, whatever the status is."""
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode())
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.status, error.read().decode()


class Server(Launched):
    patience = 500

    def __init__(self, folder, model, *flags, environment=None):
        self._annotations = folder / "annotations"
        self.termination_log = folder / "termination-log"
        self.annotate()
        files = ["--annotations", self._annotations, "--termination-log", self.termination_log]
        command = [SPECFLEET, "serve", model, "--device", "cpu", *FREE_PORTS, *files, *flags]
        super().__init__(command, os.environ | (environment or {}), own_session=True)

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        super().__exit__()

    @property
    def engine_pid(self):
        return int(self.logged(r"engine as process (\d+)\n"))

    def annotate(self, **values):
        """Replaces the file in one step, as the kubelet does."""
        lines = [f'specfleet.dev/{key.replace("_", "-")}="{value}"' for key, value in values.items()]
        staged = self._annotations.with_suffix(".new")
        staged.write_text("\n".join(['kubernetes.io/config.source="api"', *lines]))
        staged.replace(self._annotations)

    def set_k(self, k):
        self.annotate(k=k)
        until(lambda: self.stats().engine.k == k)

    def stats(self):
        return TypeAdapter(PodStats).validate_json(fetch(f"{self.admin}/stats")[1])

    def samples(self):
        families = text_string_to_metric_families(fetch(f"{self.url}/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name):
        values = [sample.value for sample in self.samples() if sample.name == name]
        assert values, f"there is no metric {name}"
        return sum(values)

    @contextmanager
    def accepting_drafts(self, at_least=1):
        def accepted():
            until(self.idle)
            return sum(self.stats().engine.accepted_by_depth)

        before = accepted()
        yield
        assert accepted() - before >= at_least, "too few drafts were accepted for this to test speculation"

    def idle(self):
        stats = self.stats()
        return not (stats.engine.running or stats.engine.waiting or stats.engine.kv_usage or stats.longest_wait)

    @contextmanager
    def engine_hung(self):
        os.kill(self.engine_pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.kill(self.engine_pid, signal.SIGCONT)
