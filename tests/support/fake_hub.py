"""Serves a folder as the one model of a Hugging Face hub."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


@contextlib.contextmanager
def fake_hub(folder, listed_sizes, host="127.0.0.1"):
    """Yields its URL, and the names of the files that were downloaded. It lists `listed_sizes` without having them."""
    downloaded = []

    def etag(name):
        return hashlib.sha1(name.encode()).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            if "/resolve/" in self.path:
                body = (folder / name).read_bytes()
            elif "/tree/" in self.path:
                sizes = {path.name: path.stat().st_size for path in folder.iterdir()} | listed_sizes
                files = [
                    {"type": "file", "path": path, "size": size, "oid": etag(path)} for path, size in sizes.items()
                ]
                body = json.dumps(files).encode()
            else:
                body = json.dumps({"id": "owner/model", "sha": COMMIT}).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{etag(name)}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return body

        def do_GET(self):
            if "/resolve/" in self.path:
                downloaded.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}", downloaded
        finally:
            server.shutdown()
