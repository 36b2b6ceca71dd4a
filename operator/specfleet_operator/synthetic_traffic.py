"""The program that the probe Job runs. It sends requests to pods that get no real traffic.

It measures nothing, because each pod measures its own latency and the operator scrapes that.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import aiohttp

from specfleet_protocol.request_id import REQUEST_ID_HEADER, make_probe_id
from specfleet_serving.auth.key_sources import KeySource, read_keys
from specfleet_serving.transport.pinning import fingerprint

RETRY_DELAY_SECONDS = 1.0
TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)


@dataclass(frozen=True)
class ProbedPod:
    url: str
    certificate: Path | None = None

    @classmethod
    def parse(cls, argument: str) -> "ProbedPod":
        """Reads `URL` or `URL=CERTIFICATE_FILE`."""
        url, _, certificate = argument.partition("=")
        return cls(url, Path(certificate) if certificate else None)

    def ssl_option(self) -> aiohttp.Fingerprint | bool:
        """No certificate names a pod's IP address, so the certificate is pinned instead.

        The file is read for each request, because a renewal changes it.
        """
        return fingerprint(self.certificate.read_text()) if self.certificate else True


async def _complete(
    session: aiohttp.ClientSession, pod: ProbedPod, api_key: str | None, prompt: str, max_tokens: int
) -> int:
    """Sends one request, reads the whole response and returns its HTTP status."""
    url = f"{pod.url}/v1/completions"
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    headers = {REQUEST_ID_HEADER: make_probe_id()}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    async with session.post(url, json=body, headers=headers, ssl=pod.ssl_option()) as response:
        await response.read()
        return response.status


async def _probe_forever(
    session: aiohttp.ClientSession,
    pod: ProbedPod,
    prompts: Sequence[str],
    max_tokens: int,
    api_keys: KeySource | None,
    report: Callable[[str], object],
) -> None:
    key_index = 0
    last_outcome = None
    for prompt in itertools.cycle(prompts):
        keys = read_keys(api_keys)
        api_key = keys[key_index % len(keys)] if keys else None
        status = None
        try:
            status = await _complete(session, pod, api_key, prompt, max_tokens)
            outcome = f"responds with {status}"
        except aiohttp.ServerFingerprintMismatch:
            outcome = f"presents a certificate other than {pod.certificate}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            outcome = f"cannot be reached: {str(error) or type(error).__name__}"

        if outcome != last_outcome:
            report(f"{pod.url} {outcome}")
            last_outcome = outcome
        if status == HTTPStatus.UNAUTHORIZED:
            key_index += 1  # During a key rotation, the stable revision may know only the older keys.
        if status != HTTPStatus.OK:
            await asyncio.sleep(RETRY_DELAY_SECONDS)


async def run(
    pods: Sequence[ProbedPod],
    prompts: Sequence[str],
    max_tokens: int,
    api_keys: KeySource | None,
    report: Callable[[str], object],
) -> None:
    """Keeps one request in flight at each pod until it is cancelled, and reports each change of outcome."""
    async with aiohttp.ClientSession(timeout=TIMEOUT) as session:
        await asyncio.gather(*(_probe_forever(session, pod, prompts, max_tokens, api_keys, report) for pod in pods))
