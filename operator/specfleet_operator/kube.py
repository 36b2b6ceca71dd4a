"""The API server, in plain JSON. The client's typed models would cost more than everything else the operator does."""

import json
import os
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from specfleet_api.resource import GROUP, PLURAL, VERSION
from specfleet_operator.metrics import API_REQUESTS

Body = dict[str, Any]
MANAGER = "specfleet"
TIMEOUT = 15.0  # seconds
PREFIXES = {
    PLURAL: f"/apis/{GROUP}/{VERSION}",
    "controllerrevisions": "/apis/apps/v1",
    "deployments": "/apis/apps/v1",
    "cronjobs": "/apis/batch/v1",
    "jobs": "/apis/batch/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "leases": "/apis/coordination.k8s.io/v1",
}
WRITING = {"fieldManager": MANAGER, "fieldValidation": "Strict"}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


FAILURES = (ApiError, aiohttp.ClientError, TimeoutError)


def _in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _lean(answer: Body) -> Body:
    """Who owns which field is half of an object's size. A write that leaves it out does not change it."""
    for item in (answer, *(answer.get("items") or ())):
        item.get("metadata", {}).pop("managedFields", None)
    return answer


async def connect() -> client.ApiClient:
    configuration = client.Configuration()
    if _in_cluster():
        config.load_incluster_config(configuration)  # reads the token again every minute
    else:
        await config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=configuration)
    return client.ApiClient(configuration)


class Kube:
    """One namespace, or all of them."""

    def __init__(self, api: client.ApiClient, namespace: str | None = None) -> None:
        self._api = api
        self._scope = f"/namespaces/{namespace}" if namespace else ""

    async def _call(
        self, method: str, path: str, body: Body | None = None, query: dict[str, str] | None = None, **headers: str
    ) -> Body:
        plural = path.partition("/")[0]
        request = await self._api.param_serialize(
            method,
            f"{PREFIXES.get(plural, '/api/v1')}{self._scope}/{path}",
            query_params=list((query or {}).items()),
            header_params={name.replace("_", "-"): value for name, value in headers.items()},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._api.call_api(*request, _request_timeout=TIMEOUT)
            data = await response.read()
        except FAILURES:
            API_REQUESTS.labels(method, plural, "none").inc()
            raise
        API_REQUESTS.labels(method, plural, response.status).inc()
        if response.status == 401 and _in_cluster():
            config.load_incluster_config(self._api.configuration)  # the Lease would not outlast the client's minute
        if response.status >= 400:
            is_json = response.headers.get("Content-Type") == "application/json"
            raise ApiError(response.status, json.loads(data)["message"] if is_json else response.reason)
        return _lean(json.loads(data))

    async def get(self, path: str) -> Body | None:
        try:
            return await self._call("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def select(self, plural: str, selector: str) -> list[Body]:
        return (await self._call("GET", plural, query={"labelSelector": selector}))["items"]

    async def metadata(self, plural: str) -> list[Body]:
        accept = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
        return [item["metadata"] for item in (await self._call("GET", plural, Accept=accept))["items"] or ()]

    async def create(self, plural: str, body: Body) -> Body:
        return await self._call("POST", plural, body, WRITING)

    async def replace(self, path: str, body: Body) -> Body:
        return await self._call("PUT", path, body, {"fieldManager": MANAGER})

    async def apply(self, path: str, body: Body) -> Body:
        query = WRITING | {"force": "true"}
        return await self._call("PATCH", path, body, query, Content_Type="application/apply-patch+yaml")

    async def patch(self, path: str, body: Body) -> Body:
        return await self._call("PATCH", path, body, WRITING, Content_Type="application/merge-patch+json")

    async def delete(self, path: str, **options: Any) -> None:
        await self._call("DELETE", path, {"apiVersion": "v1", "kind": "DeleteOptions", **options})
