"""Runs in a pod. Sends each line of its input to a URL as a request, and prints a line of JSON for the outcome.

A request with `"on_text": true` first gets a line for each piece of its text.
"""

import asyncio
import json
import sys
from dataclasses import asdict

from specfleet_checks.client import Client, RequestFailed


def print_piece(text: str) -> None:
    print(json.dumps({"piece": text}), flush=True)


async def main(url: str) -> None:
    # A Service picks a pod for each connection, so one that is kept alive would never reach the canary.
    async with Client(url, timeout=120, keep_alive=False) as client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            request = json.loads(line)
            on_text = print_piece if request.pop("on_text", False) else None
            try:
                outcome: dict[str, object] = {"answer": asdict(await client.generate(**request, on_text=on_text))}
            except RequestFailed as error:
                outcome = {"error": str(error), "status": error.status}
            print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
