"""Short ways to put text through a redactor."""

import json

CHAT = "/v1/chat/completions"


def user(content):
    return {"role": "user", "content": content}


async def redact(redactor, fields, path=CHAT, headers=None):
    return await redactor.redact(path, headers or {}, json.dumps(fields).encode())


async def contents(redactor, *texts, headers=None):
    redacted = await redact(redactor, {"messages": list(map(user, texts))}, headers=headers)
    return [message["content"] for message in json.loads(redacted.body)["messages"]]
