"""Reads the access log of a server or a gateway, and sends the requests that should appear in it."""

import json
import secrets
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

from serving import until


def new_id():
    return f"test-{secrets.token_hex(8)}"


def access_lines(process):
    complete_lines = process.log.split("\n")[:-1]
    return [json.loads(line) for line in complete_lines if line.startswith("{")]


def line_of(process, request_id):
    """Waits for the request's line, which must be its only one."""
    [line] = until(lambda: [line for line in access_lines(process) if line["request_id"] == request_id])
    return line


def open_request(process, path, body=None, headers=None, method=None):
    connection = HTTPConnection(process.address("HTTP"), timeout=120)
    connection.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers or {})
    return closing(connection)


def send(process, path, body=None, headers=None, method=None):
    with open_request(process, path, body, headers, method) as connection:
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())
