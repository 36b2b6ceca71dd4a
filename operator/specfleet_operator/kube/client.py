"""A client for the API server that works on plain JSON.

The Kubernetes library handles connections and credentials. Its typed models are not used, because decoding into them
would cost more CPU than everything else that the operator does.
"""

import json
import os
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio import client, config

from specfleet_api.resource import GROUP, PLURAL, VERSION
from specfleet_operator.metrics import API_REQUESTS

JsonObject = dict[str, Any]  # A Kubernetes object, or a part of one.

FIELD_MANAGER = "specfleet"
REQUEST_TIMEOUT_SECONDS = 15.0
WRITE_OPTIONS = {"fieldManager": FIELD_MANAGER, "fieldValidation": "Strict"}

CORE_API_PATH = "/api/v1"
API_PATHS = {
    PLURAL: f"/apis/{GROUP}/{VERSION}",
    "controllerrevisions": "/apis/apps/v1",
    "deployments": "/apis/apps/v1",
    "cronjobs": "/apis/batch/v1",
    "jobs": "/apis/batch/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "leases": "/apis/coordination.k8s.io/v1",
}


class KubeApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.message = message


API_FAILURES = (KubeApiError, aiohttp.ClientError, TimeoutError)  # Everything that a request may raise.


def without_object_name(message: str) -> str:
    """Turns `pods "chat-x7k2p" is forbidden: ...` into `is forbidden: ...`.

    Each attempt to create a pod has a new random name, which would otherwise change the status every time.
    """
    return message.split('" ', 1)[-1]


def _is_in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def _drop_managed_fields(response: JsonObject) -> JsonObject:
    """`managedFields` is half of an object's size. An update that leaves it out does not change it."""
    for item in (response, *(response.get("items") or ())):
        item.get("metadata", {}).pop("managedFields", None)
    return response


async def connect() -> client.ApiClient:
    configuration = client.Configuration()
    if _is_in_cluster():
        config.load_incluster_config(configuration)  # The library then re-reads the token every minute.
    else:
        await config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=configuration)
    return client.ApiClient(configuration)


class KubeClient:
    """Reads and writes objects in one namespace or, if none is given, in all.

    A path is a kind's plural and a name, perhaps with a subresource: `pods/chat-1` or `pods/chat-1/status`.
    """

    def __init__(self, api: client.ApiClient, namespace: str | None = None) -> None:
        self._api = api
        self._namespace_path = f"/namespaces/{namespace}" if namespace else ""

    async def get(self, path: str) -> JsonObject | None:
        try:
            return await self._request("GET", path)
        except KubeApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def list_objects(self, plural: str, label_selector: str = "") -> list[JsonObject]:
        response = await self._request("GET", plural, query={"labelSelector": label_selector})
        return response["items"]

    async def list_metadata(self, plural: str) -> list[JsonObject]:
        headers = {"Accept": "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"}
        response = await self._request("GET", plural, headers=headers)
        return [item["metadata"] for item in response["items"] or ()]

    async def list_api_versions(self) -> set[str]:
        """Each API that the cluster serves, such as `apps/v1`. Every authenticated user may ask for this."""
        response = await self._send("GET", "/apis", "apis")
        return {version["groupVersion"] for group in response["groups"] for version in group["versions"]}

    async def create(self, plural: str, body: JsonObject) -> JsonObject:
        return await self._request("POST", plural, body, query=WRITE_OPTIONS)

    async def replace(self, path: str, body: JsonObject) -> JsonObject:
        return await self._request("PUT", path, body, query={"fieldManager": FIELD_MANAGER})

    async def apply(self, path: str, body: JsonObject) -> JsonObject:
        """A server-side apply, which takes over any conflicting field."""
        headers = {"Content-Type": "application/apply-patch+yaml"}
        return await self._request("PATCH", path, body, query=WRITE_OPTIONS | {"force": "true"}, headers=headers)

    async def patch(self, path: str, body: JsonObject) -> JsonObject:
        """A JSON merge patch, in which None removes a field."""
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self._request("PATCH", path, body, query=WRITE_OPTIONS, headers=headers)

    async def strategic_patch(self, path: str, body: JsonObject) -> JsonObject:
        """Merges lists by their items' keys, and so can set one condition and leave the others."""
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        return await self._request("PATCH", path, body, query=WRITE_OPTIONS, headers=headers)

    async def delete(self, path: str, **options: Any) -> None:
        await self._request("DELETE", path, {"apiVersion": "v1", "kind": "DeleteOptions", **options})

    async def _request(
        self,
        method: str,
        path: str,
        body: JsonObject | None = None,
        *,
        query: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
    ) -> JsonObject:
        plural = path.partition("/")[0]
        url_path = f"{API_PATHS.get(plural, CORE_API_PATH)}{self._namespace_path}/{path}"
        return await self._send(method, url_path, plural, body, query, headers)

    async def _send(
        self,
        method: str,
        url_path: str,
        plural: str,
        body: JsonObject | None = None,
        query: dict[str, str] | None = None,
        headers: dict[str, str] | None = None,
    ) -> JsonObject:
        request = await self._api.param_serialize(
            method,
            url_path,
            query_params=list((query or {}).items()),
            header_params=headers or {},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._api.call_api(*request, _request_timeout=REQUEST_TIMEOUT_SECONDS)
            data = await response.read()
        except API_FAILURES:
            API_REQUESTS.labels(method, plural, "none").inc()
            raise
        API_REQUESTS.labels(method, plural, response.status).inc()

        if response.status == HTTPStatus.UNAUTHORIZED and _is_in_cluster():
            # The token may have been rotated. The Lease would expire before the library read it again by itself.
            config.load_incluster_config(self._api.configuration)
        if response.status >= HTTPStatus.BAD_REQUEST:
            is_json = response.headers.get("Content-Type") == "application/json"
            raise KubeApiError(response.status, json.loads(data)["message"] if is_json else response.reason)
        return _drop_managed_fields(json.loads(data))
