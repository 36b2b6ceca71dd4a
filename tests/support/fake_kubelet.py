"""Plays the kubelet and the runtime pods of one namespace, for tests that have a real API server and no node."""

import asyncio
import contextlib
import time
from collections import defaultdict

from aiohttp import web

from control_plane import ADDRESSES, is_serving
from pod_model import Behaviour, PodModel
from specfleet_api.pod import ADMIN_PORT, DEPLOYMENT_LABEL, NOTICE_PATH, Exit
from specfleet_operator.kube.client import KubeApiError
from specfleet_operator.observe.scraper import POD_STATS

POLL_SECONDS = 0.2


class FakeKubelet:
    """Marks each new pod ready, and serves its `/stats` on a loopback address of its own.

    A pod behaves as `behaviours` says of its model. If the model's name starts with `nobody/`, it fails to start.
    """

    def __init__(self, kube):
        self.kube = kube
        self.behaviours = defaultdict(Behaviour)  # By model name.
        self.has_traffic = True
        self.hanging_pods = set()  # Their /stats does not respond.
        self.fewest_serving = None  # The fewest pods that served at once, since the first one did.
        self.models = {}  # By pod name.
        self.notices = []  # For each: the name of its pod, its seconds and its authorization.
        self.runners = []

    async def __aenter__(self):
        self._task = asyncio.create_task(self._run())
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    async def sync_pod(self, pod, elapsed_seconds):
        """Starts the pod or, if it is running, simulates that many seconds of its work."""
        name = pod["metadata"]["name"]
        model_name = pod["spec"]["containers"][0]["args"][1]
        if "containerStatuses" not in pod["status"]:
            await self._start_pod(name, model_name)
        elif name in self.models:
            self.models[name].run(elapsed_seconds, self.behaviours[model_name], self.has_traffic and is_serving(pod))

    async def _run(self):
        try:
            while True:
                listed_at = time.monotonic()
                pods = await self.kube.list_objects("pods", DEPLOYMENT_LABEL)
                await asyncio.sleep(POLL_SECONDS)
                for pod in pods:
                    with contextlib.suppress(KubeApiError):  # The pod has changed, and the next poll sees that.
                        await self.sync_pod(pod, time.monotonic() - listed_at)
                self._count_serving(pods)
        finally:
            for runner in self.runners:
                await runner.cleanup()

    def _count_serving(self, pods):
        num_serving = sum(is_serving(pod) for pod in pods)
        if self.fewest_serving is not None:
            self.fewest_serving = min(self.fewest_serving, num_serving)
        elif num_serving:
            self.fewest_serving = num_serving

    async def _start_pod(self, name, model_name):
        container = {"name": "runtime", "image": "x", "imageID": "", "restartCount": 0, "ready": False}
        status = {"phase": "Running", "containerStatuses": [container]}
        if model_name.startswith("nobody/"):
            container["state"] = {"terminated": {"exitCode": Exit.MISCONFIGURED, "message": f"No model {model_name}."}}
        else:
            self.models[name] = PodModel({model_name: "c0ffee"})
            status["podIP"] = await self._serve_stats(name)
            status["conditions"] = [{"type": "Ready", "status": "True"}]
        await self.kube.patch(f"pods/{name}/status", {"status": status})

    async def _serve_stats(self, name):
        """Returns the pod's address."""

        async def stats(_):
            while name in self.hanging_pods:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            return web.Response(body=POD_STATS.dump_json(self.models[name].stats), content_type="application/json")

        async def notice(request):
            self.notices.append((name, int(request.query["seconds"]), request.headers["Authorization"]))
            return web.Response(status=204)

        app = web.Application()
        app.router.add_post(NOTICE_PATH, notice)
        app.router.add_get("/stats", stats)
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        self.runners.append(runner)
        await runner.setup()

        address = next(ADDRESSES)
        await web.TCPSite(runner, address, ADMIN_PORT).start()
        return address
