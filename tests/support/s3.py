"""A real S3 server on loopback, and a proxy in front of it that misbehaves."""

import http.client
import http.server
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress

import fsspec

KEY, SECRET = "loopback-access-key", "loopback-secret-key"


class Bucket:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
        self.fs = fsspec.filesystem("s3", use_listings_cache=False, **self.options)
        self.url = f"s3://bucket-{uuid.uuid4().hex[:12]}"
        self.fs.mkdir(self.url)

    @property
    def environment(self):
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def through(self, proxy):
        return self.options | {"endpoint_url": proxy.endpoint}


@contextmanager
def server():
    """Gives the endpoint of moto, or of MinIO if RLFEED_TEST_S3=minio."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        if os.environ.get("RLFEED_TEST_S3") == "minio":
            command = ["minio", "server", folder, "--address", f"127.0.0.1:{port}"]
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            for _ in range(600):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` answers None, "drop", "refuse", "lose" (the reply), "cut", or seconds to wait."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target, fault=lambda method, path: None):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.fault, self.requests = target.removeprefix("http://"), fault, []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = isinstance(fault, str)
        if fault == "refuse":
            return self.reply(503, [], b"<Error><Code>SlowDown</Code></Error>")
        if fault == "drop":
            return None
        time.sleep(fault if isinstance(fault, float) else 0)
        connection = http.client.HTTPConnection(self.server.target)
        connection.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = connection.getresponse()
        data = response.read()
        connection.close()
        return None if fault == "lose" else self.reply(response.status, response.getheaders(), data, fault == "cut")

    def reply(self, status, headers, data, cut=False):
        self.send_response_only(status)
        own = {"content-length": len(data)} | {name.lower(): value for name, value in headers}
        for name, value in own.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data[: len(data) // 2 if cut else None])

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass
