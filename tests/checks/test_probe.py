import asyncio
import json

from aiohttp import web
from aiohttp.test_utils import TestServer

from specfleet_checks import probe

USAGE = {"prompt_tokens": 1, "completion_tokens": 1}
ANSWER = f"data: {json.dumps({'choices': [{'text': 'a', 'finish_reason': 'length'}], 'usage': USAGE})}\n\n"


async def test_probes_carry_the_key_take_the_prompts_in_turn_and_outlast_a_failure(monkeypatch):
    monkeypatch.setattr(probe, "AFTER_FAILURE", 0)
    seen, said = asyncio.Queue(), []

    async def complete(request):
        prompt = (await request.json())["prompt"]
        seen.put_nowait((request.headers["Authorization"], prompt))
        return web.Response(text=ANSWER, status=503 if prompt == "bad" else 200)

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    async with TestServer(app) as server:
        running = asyncio.create_task(probe.run([str(server.make_url(""))], ["a", "b", "bad"], 2, "key", said.append))
        requests = [await seen.get() for _ in range(4)]
        running.cancel()
        await asyncio.wait([running])
    assert requests == [("Bearer key", prompt) for prompt in ("a", "b", "bad", "a")]
    assert said[0].endswith("answers")
    assert "503" in said[1]
