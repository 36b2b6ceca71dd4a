"""The right responses, against which the clients' are checked."""

from typing import Any

import aiohttp

from soak import cases, clients
from soak.cases import SoakCase
from soak.clients import SoakRequest
from soak.responses import ReceivedResponse
from specfleet_api.pod import HTTP_PORT


async def fetch_references(host: str) -> dict[SoakCase, ReceivedResponse]:
    """Sends every case that has one right output alone, unstreamed, and with no cached prefix."""
    references = {case: ReceivedResponse() for case in (*cases.GOOD, *cases.LONG)}
    async with clients.http_connection(host) as send:
        for number, (case, response) in enumerate(references.items()):
            await send(SoakRequest(case.fields | {"cache_salt": f"reference {number}"}, is_streamed=False), response)
            if response.error is not None:
                raise RuntimeError(f"There is no reference answer to {case.fields}: {response.error}")
    return references


async def score(host: str, case: SoakCase, token_ids: list[int], port: int = HTTP_PORT) -> ReceivedResponse:
    """Returns what an undisturbed response with these tokens would have held.

    A token's log-probability has the same bits in a prefill. So a token that was lost, repeated, or sampled after any
    other text shows as a difference.
    """
    async with aiohttp.ClientSession(f"http://{host}:{port}", raise_for_status=True) as session:

        async def post(path: str, **body: Any) -> Any:
            async with session.post(path, json=body) as response:
                return await response.json()

        prompt_ids = (await post("/tokenize", prompt=case.fields["prompt"]))["tokens"]
        scored = await post("/v1/completions", prompt=prompt_ids + token_ids, echo=True, logprobs=0, max_tokens=0)
        text = (await post("/detokenize", tokens=token_ids))["prompt"]

    logprobs = scored["choices"][0]["logprobs"]["token_logprobs"][len(prompt_ids) :]
    is_whole = len(token_ids) == case.fields["max_tokens"]
    reference = ReceivedResponse(completion_tokens=len(token_ids))
    reference.add(0, text, logprobs, "length" if is_whole else None)
    return reference
