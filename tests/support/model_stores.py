"""A real S3 server and a real OCI registry on loopback, and a proxy that breaks their downloads."""

import base64
import hashlib
import io
import json
import socket
import socketserver
import ssl
import tarfile
import threading
import time
import urllib.parse
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import jwt
import requests
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from certificates import issue
from control_plane import free_port, process
from serving import until
from specfleet_sandbox import programs

USER = "reader"
PASSWORD = "open-sesame"
PASSWORD_HASH = "$2b$04$/1I0l9jcYTfuIItO75JVhOtoNrLleompdP7.AaCBAxh/lSlmIJqxe"  # bcrypt
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
PUBLIC = "public"  # Anybody may read the bucket of this name, and the repositories under it.
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
TAR = "application/vnd.oci.image.layer.v1.tar"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class S3Server:
    def __init__(self, port):
        self.port = port
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=USER,
            aws_secret_access_key=PASSWORD,
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def upload(self, url, files):
        bucket, _, folder = url.removeprefix("s3://").partition("/")
        for name, content in files.items():
            self.client.put_object(Bucket=bucket, Key=f"{folder}/{name}", Body=content)
        return url

    def _is_ready(self):
        with suppress(BotoCoreError, ClientError):
            return self.client.create_bucket(Bucket="models")


@contextmanager
def s3_server(folder):
    """It has the buckets `models`, `versioned` and `public`."""
    identities = [
        {"name": USER, "credentials": [{"accessKey": USER, "secretKey": PASSWORD}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": [f"Read:{PUBLIC}", f"List:{PUBLIC}"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    server = S3Server(free_port())
    flags = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-webdav=false"]
    flags += [f"-s3.config={folder}/s3.json", f"-s3.port={server.port}", "-s3.port.iceberg=0", "-admin.ui=false"]
    flags += [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer", "admin")]
    flags += [f"-{part}.port.grpc={free_port()}" for part in ("master", "volume", "filer", "admin", "s3")]
    flags += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
    with process([programs.fetch_s3_server(), "mini", *flags], folder / "log"):
        until(server._is_ready, 120)
        for bucket in ("versioned", PUBLIC):
            server.client.create_bucket(Bucket=bucket)
        server.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
        yield server


def archive(files, compression=""):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def file_layers(files, folder=""):
    """As `oras push` makes them."""
    return [(content, TAR, {"org.opencontainers.image.title": folder + name}) for name, content in files.items()]


class Registry:
    def __init__(self, port, storage, authorization):
        self.port = port
        self.host = f"127.0.0.1:{port}"
        self.storage = storage
        self._authorization = authorization

    def push(self, name, layers):
        """Each layer is its bytes, its media type and its annotations. Returns the manifest's descriptor."""
        repository = name.partition(":")[0]
        manifest = {
            "config": self._push_blob(repository, b"{}", "application/vnd.oci.image.config.v1+json", {}),
            "layers": [self._push_blob(repository, *layer) for layer in layers],
        }
        return self.push_manifest(name, MANIFEST, manifest)

    def push_manifest(self, name, media_type, fields):
        repository, _, tag = name.partition(":")
        content = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        self._send("PUT", repository, f"/v2/{repository}/manifests/{tag}", content, media_type)
        return _descriptor(content, media_type)

    def _push_blob(self, repository, content, media_type, annotations):
        descriptor = _descriptor(content, media_type) | {"annotations": annotations}
        location = self._send("POST", repository, f"/v2/{repository}/blobs/uploads/").headers["Location"]
        self._send("PUT", repository, f"{location}&digest={descriptor['digest']}", content)
        return descriptor

    def _send(self, method, repository, path, content=None, media_type="application/octet-stream"):
        headers = {"Authorization": self._authorization(repository), "Content-Type": media_type}
        url = urllib.parse.urljoin(f"http://{self.host}", path)
        response = requests.request(method, url, data=content, headers=headers, timeout=60)
        assert response.ok, response.text
        return response


def _descriptor(content, media_type):
    return {"mediaType": media_type, "digest": f"sha256:{hashlib.sha256(content).hexdigest()}", "size": len(content)}


@contextmanager
def _registry(folder, auth, authorization):
    registry = Registry(free_port(), folder / "storage", authorization)
    storage = {"filesystem": {"rootdirectory": str(registry.storage)}}
    config = {"version": "0.1", "storage": storage, "auth": auth, "http": {"addr": registry.host}}
    (folder / "registry.json").write_text(json.dumps(config))
    with process([programs.fetch_registry(), "serve", folder / "registry.json"], folder / "log"):
        until(lambda: "listening on" in (folder / "log").read_text())
        yield registry


def password_registry(folder):
    """It wants the password with every request, as ECR does."""
    (folder / "htpasswd").write_text(f"{USER}:{PASSWORD_HASH}\n")
    auth = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    return _registry(folder, auth, lambda _: f"Basic {BASIC}")


@contextmanager
def token_registry(folder):
    """It wants a token from a service of its own, as Docker Hub, GHCR and Harbor do."""
    secret = issue(folder / "secret")
    key = jwt.Key.load((secret / "tls.key").read_text(), "ES256")
    certificate = base64.b64encode(ssl.PEM_cert_to_DER_cert((secret / "tls.crt").read_text())).decode()

    def token(repository, actions):
        access = [{"type": "repository", "name": repository, "actions": actions}]
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 300, "access": access}
        return jwt.encode(claims, key, "ES256", headers={"x5c": [certificate]})

    class TokenService(BaseHTTPRequestHandler):
        def do_GET(self):
            repository = urllib.parse.unquote(self.path).partition("repository:")[2].partition(":")[0]
            may_pull = repository.startswith(PUBLIC) or self.headers["Authorization"] == f"Basic {BASIC}"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"token": token(repository, ["pull"] if may_pull else [])}).encode())

    with _serving(ThreadingHTTPServer(("127.0.0.1", 0), TokenService)) as service:
        realm = f"http://127.0.0.1:{service.server_port}/token"
        auth = {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": str(secret / "tls.crt")}
        with _registry(folder, {"token": auth}, lambda name: f"Bearer {token(name, ['pull', 'push'])}") as registry:
            yield registry


@contextmanager
def _serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _CuttingHandler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.upstream_port)) as upstream:
            threading.Thread(target=self._send_requests, args=(upstream,), daemon=True).start()
            num_sent = 0
            while num_sent < proxy.bytes_per_connection and proxy.num_bytes < proxy.bytes_in_all:
                data = upstream.recv(2**16)
                if not data:
                    return
                self.request.sendall(data)
                num_sent += len(data)
                proxy.num_bytes += len(data)

    def _send_requests(self, upstream):
        with suppress(OSError):
            while data := self.request.recv(2**16):
                upstream.sendall(data)


@contextmanager
def cutting_proxy(upstream_port):
    """It hangs up after `bytes_per_connection` of responses, and on everybody once `bytes_in_all` have passed."""
    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _CuttingHandler)
    proxy.daemon_threads = True
    proxy.upstream_port = upstream_port
    proxy.host = f"127.0.0.1:{proxy.server_address[1]}"
    proxy.bytes_per_connection = proxy.bytes_in_all = float("inf")
    proxy.num_bytes = 0
    with _serving(proxy):
        yield proxy
