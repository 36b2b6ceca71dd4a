"""Reads from an OCI registry. ORAS finds the credentials and answers the registry's challenges.

Its own requests have no timeout, and retry a refusal for two minutes, so we send ours.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import requests
from botocore.exceptions import BotoCoreError, ClientError
from oras.auth import EcrAuth, get_auth_backend
from oras.container import Container

from specfleet_runtime.loading.stores.interface import TIMEOUT_SECONDS, StoreRefusal, StoreUnavailable

PLAIN_HTTP_VARIABLE = "SPECFLEET_PLAIN_HTTP_REGISTRIES"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")  # As for Docker, these are spoken to without TLS.
DOCKER_HUB_HOSTS = ("docker.io", "index.docker.io")
DOCKER_HUB_API = "registry-1.docker.io"
DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"  # `docker login` keeps the hub's credentials under this name.


class RegistryClient:
    def __init__(self, host: str, repository: str) -> None:
        self._host = host
        plain_http_hosts = os.environ.get(PLAIN_HTTP_VARIABLE, "").replace(",", " ").split()
        self._is_plain_http = host in plain_http_hosts or urlsplit(f"//{host}").hostname in LOOPBACK_HOSTS
        api_host = DOCKER_HUB_API if host in DOCKER_HUB_HOSTS else host
        self._url = f"{'http' if self._is_plain_http else 'https'}://{api_host}/v2/{repository}"

    @contextmanager
    def get(self, path: str, headers: dict[str, str]) -> Iterator[requests.Response]:
        """Each request answers its own challenge, because a token lasts minutes and a download may take longer."""
        url = f"{self._url}/{path}"
        try:
            with requests.Session() as session:
                response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
                if response.status_code == HTTPStatus.UNAUTHORIZED:
                    response.close()
                    headers = headers | self._authorization(session, response)
                    response = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
                with response:
                    self._check_status(response.status_code)
                    yield response
        except requests.RequestException as error:
            raise StoreUnavailable(f"{type(error).__name__} from {self._host}: {_root_cause(error)}") from error

    def _authorization(self, session: requests.Session, challenge: requests.Response) -> dict[str, str]:
        if EcrAuth.AWS_ECR_PATTERN.fullmatch(self._host):
            kind = "ecr"  # This signs in with the pod's AWS identity.
        else:
            kind = "basic" if challenge.headers.get("WWW-Authenticate", "").lower().startswith("basic") else "token"
        backend = get_auth_backend(kind, session, insecure=self._is_plain_http)

        login = Container("any", registry=DOCKER_HUB_LOGIN if self._host in DOCKER_HUB_HOSTS else self._host)
        config = Path(os.environ.get("DOCKER_CONFIG", "~/.docker")).expanduser() / "config.json"
        try:
            backend.load_configs(login, [str(config)] if config.exists() else None)
        except ValueError as error:
            raise StoreRefusal(f"cannot be asked for: {config} is not valid JSON") from error

        try:
            return dict(backend.authenticate_request(challenge, {})[0])
        except AttributeError:  # ORAS fails in this way when it needs a password and has none.
            return {}
        except (BotoCoreError, ClientError) as error:
            raise StoreRefusal(f"cannot be read, because ECR gave no token: {error}") from error

    def _check_status(self, status: int) -> None:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise StoreRefusal(f"is private or does not exist, and {self._host} accepted no credentials for it")
        if status == HTTPStatus.NOT_FOUND:
            raise StoreRefusal(f"was not found: {self._host} has no such repository, tag or digest")
        if status >= HTTPStatus.BAD_REQUEST:
            raise StoreUnavailable(f"{self._host} answered {status}")


def _root_cause(error: BaseException) -> BaseException:
    """The outer errors quote the URL, which after a redirect holds a signature."""
    while error.__context__ is not None:
        error = error.__context__
    return error
