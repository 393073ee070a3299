"""Loopback servers for tests and benchmarks: HTTP with faults, a GCS emulator and an S3 one."""

import contextlib
import html
import os
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

# gcsfs asks a metadata server about its host unless told not to, even with dummy credentials.
os.environ.update(
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
)

FAULTS = ("reset", "stall", "stall_in_body", "reset_in_body", "short", "short_between_records", 503)


def gcs_options(endpoint):
    return {"token": "anon", "project": "test", "endpoint_url": endpoint}


def s3_options(endpoint):
    region = {"region_name": "us-east-1"}
    return {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint, "client_kwargs": region}


@dataclass
class Request:
    path: str  # as sent, with its query
    headers: dict
    fault: str | int | None
    start: int = 0  # the first byte of the body
    sent: int = 0  # bytes of the body that were handed to the socket


class HttpServer:
    """Serves `folder` at `.url`, as a context manager. Options are attributes, and may be changed.

    It also answers the downloads of gcsfs and s3fs, given `gcs_options(server.url)` or
    `s3_options(server.url)`; a bucket is then a subfolder.

    delay       seconds before each response
    fault_rate  the share of requests that meet one of `faults`, drawn from `seed`
    script      faults for the next requests, in order: a name in FAULTS, a status, or None
    routes      for a path without its query, a function of the Request that gives (status, headers,
                body), or None to serve the path as usual
    refusal     headers sent with a status from `script` or `faults`
    max_body    a longer range is answered only in part, as servers may
    ranges      False ignores Range
    framing     what marks the end of a body: "length", "chunked" or "close"
    headers     sent with every file; a value of None leaves that header out
    log         a Request for each request; `.bytes_served` and `.fault_count` sum it up
    """

    def __init__(
        self,
        folder,
        *,
        delay=0.0,
        fault_rate=0.0,
        faults=FAULTS,
        seed=0,
        max_body=None,
        ranges=True,
        framing="length",
        headers=None,
    ):
        self.folder, self.delay, self.max_body = Path(folder), delay, max_body
        self.fault_rate, self.faults, self.random = fault_rate, faults, random.Random(seed)
        self.ranges, self.framing, self.headers = ranges, framing, headers or {}
        self.script, self.log, self.connections = deque(), [], set()
        self.routes, self.refusal = {}, {}
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        self.drop_connections()

    def put(self, files):
        """Writes a dict of names and contents into the bucket "b", and returns the server."""
        (self.folder / "b").mkdir(exist_ok=True)
        for name, content in files.items():
            (self.folder / "b" / name).write_bytes(content)
        return self

    def reached_by(self, scheme, path):
        """The URL of a file and the storage_options, for "http", "gs" or "s3"."""
        if scheme == "http":
            return f"{self.url}/{path}", {}
        return f"{scheme}://{path}", (gcs_options if scheme == "gs" else s3_options)(self.url)

    def drop_connections(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @property
    def bytes_served(self):
        return sum(request.sent for request in self.log)

    @property
    def fault_count(self):
        return sum(request.fault is not None for request in self.log)

    def next_fault(self):
        with contextlib.suppress(IndexError):
            return self.script.popleft()
        return self.random.choice(self.faults) if self.random.random() < self.fault_rate else None


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.owner = self.server.owner
        self.owner.connections.add(self.connection)
        with contextlib.suppress(OSError):  # the client may leave at any time
            super().handle()
        self.owner.connections.discard(self.connection)

    def do_GET(self):
        request = Request(self.path, dict(self.headers), self.owner.next_fault())
        self.owner.log.append(request)
        time.sleep(self.owner.delay)
        name = re.sub("^/download/storage/v1/b/([^/]+)/o", r"/\1", urlsplit(self.path).path)
        path = self.owner.folder / unquote(name).lstrip("/")
        if request.fault in ("reset", "stall"):
            self.break_off(request.fault)
        elif isinstance(request.fault, int):
            self.begin(request.fault, {"Content-Length": 0, **self.owner.refusal})
        elif (route := self.owner.routes.get(name)) and (answer := route(request)):
            status, headers, body = answer
            self.begin(status, {"Content-Length": len(body), **headers})
            self.wfile.write(body)
        elif path.is_dir():
            names = [child.name + "/" * child.is_dir() for child in path.iterdir()]
            page = "".join(f'<a href="{quote(n)}">{html.escape(n)}</a>' for n in ["../", *names])
            self.begin(200, {"Content-Length": len(page.encode()), "Content-Type": "text/html"})
            self.wfile.write(page.encode())
        elif path.is_file():
            with path.open("rb") as file:
                self.send_file(file, request)
        else:
            self.begin(404, {"Content-Length": 0})

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()

    def send_file(self, file, request):
        owner, info = self.owner, os.fstat(file.fileno())
        status, start, stop = 200, 0, info.st_size
        headers = {"ETag": f'"{info.st_ino}-{info.st_mtime_ns}"'}
        if owner.ranges and (span := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            status, start = 206, int(span[1])
            if start >= stop:
                return self.begin(416, {"Content-Range": f"bytes */{stop}", "Content-Length": 0})
            stop = min(stop, int(span[2] or stop) + 1, start + (owner.max_body or stop))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{info.st_size}"
        framing = {
            "length": {"Content-Length": stop - start},
            "chunked": {"Transfer-Encoding": "chunked"},
            "close": {"Connection": "close"},
        }
        self.begin(status, {**headers, **framing[owner.framing], **owner.headers})
        if request.fault:
            ends = _record_ends(file, start, stop) if "records" in request.fault else []
            stop = owner.random.choice(ends or range(start, max(stop, start + 1)))
        request.start = start
        chunked = owner.framing == "chunked"
        for position in range(start, stop, 1 << 18):
            size = min(stop - position, 1 << 18)
            request.sent += size
            if chunked:
                self.wfile.write(b"%x\r\n%s\r\n" % (size, os.pread(file.fileno(), size, position)))
            else:
                self.connection.sendfile(file, position, size)
        if request.fault:
            self.break_off(request.fault)
        elif chunked:
            self.wfile.write(b"0\r\n\r\n")

    def break_off(self, fault):
        self.close_connection = True
        if fault.startswith("stall"):
            self.connection.recv(1)  # until the client gives up
        elif fault.startswith("reset"):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


def _record_ends(file, start, stop):
    """The places in a range at which a record of a plain shard ends."""
    ends, position = [], 0
    while position < stop:
        if position > start:
            ends.append(position)
        position += 16 + int.from_bytes(os.pread(file.fileno(), 8, position), "little")
    return ends


class Bucket:
    """A bucket at `.url`, which a client reaches with `.storage_options`."""

    def __init__(self, protocol, storage_options):
        import fsspec

        self.url, self.storage_options = f"{protocol}://shards", storage_options
        self.fs = fsspec.filesystem(protocol, skip_instance_cache=True, **storage_options)

    def put(self, name, content, **options):
        self.fs.pipe_file(f"{self.url}/{name}", content, **options)
        return f"{self.url}/{name}"

    def upload(self, folder, prefix=""):
        """Copies the files under `folder` to `prefix`, and returns that folder's URL."""
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(str(Path(prefix) / path.relative_to(folder)), path.read_bytes())
        return f"{self.url}/{prefix}".rstrip("/")


_GCS_SERVER = """
from gcp_storage_emulator.server import create_server
server = create_server("127.0.0.1", 0, in_memory=True, default_bucket="shards")
server.start()
print(server._api._httpd.server_port, flush=True)
"""
_S3_SERVER = """
import logging
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
"""


@contextlib.contextmanager
def _server_process(source):
    """In a process of its own, which also ends if this one is killed and its input closes."""
    command = [sys.executable, "-c", source + "import os; os.read(0, 1); os._exit(0)"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@contextlib.contextmanager
def gcs_bucket():
    """An empty Bucket on gcp-storage-emulator."""
    with _server_process(_GCS_SERVER) as endpoint:
        yield Bucket("gs", gcs_options(endpoint))


@contextlib.contextmanager
def s3_bucket():
    """An empty Bucket on moto."""
    with _server_process(_S3_SERVER) as endpoint:
        bucket = Bucket("s3", s3_options(endpoint))
        bucket.fs.call_s3("create_bucket", Bucket="shards")
        yield bucket
