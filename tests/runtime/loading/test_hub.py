import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from specfleet_api.pod import Exit, StartError
from specfleet_cli.main import app
from specfleet_runtime.loading import hub

COMMIT = "c" * 40
FILE_BYTES = 1000


class FlakyHub(BaseHTTPRequestHandler):
    """Lists a model, but hangs up before it has sent any of a file."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", FILE_BYTES)
        self.send_header("ETag", f'"{"e" * 40}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def do_GET(self):
        if "/resolve/" in self.path:
            self.do_HEAD()
            return
        files = [{"type": "file", "path": "model.safetensors", "size": FILE_BYTES, "oid": "e" * 40}]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(files if "/tree/" in self.path else {"id": "owner/model", "sha": COMMIT}).encode())


@pytest.fixture
def flaky_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FlakyHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The library waits between its retries.
        yield
        server.shutdown()


def test_a_download_that_breaks_off_is_reported_as_the_hub_being_unavailable(flaky_hub):
    with pytest.raises(StartError, match=r"'owner/model' .* could not be downloaded: peer closed") as caught:
        hub.fetch("owner/model", None, weights=True)
    assert caught.value.code == Exit.UNAVAILABLE


@pytest.mark.parametrize("url", ["gs://bucket/model", "https://models.example/owner/model"])
def test_another_kind_of_url_is_refused_with_what_a_name_may_be(url):
    with pytest.raises(StartError, match=r"is a URL.* hub name of the form owner/model, a folder, s3://.* or oci://"):
        hub.fetch(url, None, weights=False)


@pytest.mark.parametrize("url", ["gs://bucket/model", "gs://bucket/model/config.json"])
def test_plan_refuses_it_in_the_same_words(url):
    result = CliRunner().invoke(app, ["plan", url, "--gpu=h100"])
    assert result.exit_code == 2
    assert "is a URL" in result.stderr
