"""One request or listing through each kind of fsspec client, with no retries of its own.

fsspec's files won't do: they can't be interrupted, and they hide the headers that tell whether
a body is complete and belongs to the same object as the last one.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import copy
import dataclasses
import html
import io
import os
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urljoin

import aiohttp
import fsspec

from .globs import Child
from .replies import Reply
from .urls import scheme, split_query
from .web import Request, Route, StatusError, Web, reply_or_refusal

T = TypeVar("T")

_PRIVATE = {"skip_instance_cache": True, "use_listings_cache": False}
# The options of a web client that say how to reach a server, and not who is asking.
_TRANSPORT = {"proxy", "proxy_auth", "proxy_headers", "ssl", "timeout", "trust_env"}


class Client:
    """Any fsspec scheme. The subclasses know more about theirs."""

    retries_listings = False
    lists_by_prefix = False

    def __init__(self, filesystem: Any, options: dict[str, Any], timeout: float) -> None:
        self.fs = filesystem(**options)
        self._timeout = timeout
        # Most blocking clients, such as FTP's, have one connection.
        at_once = 16 if self.fs.async_impl else 1
        self._queue = asyncio.Semaphore(at_once)  # waiting here is not a timeout
        self._turn = threading.Semaphore(at_once)  # still held by a call that timed out

    def endpoint(self) -> object:
        """What decides, besides the URL, which bytes it names."""
        return sorted(self.fs.storage_options.items())

    async def get(self, url: str, start: int, stop: int, route: Route) -> Reply:
        def fetch() -> tuple[bytes, dict[str, Any]]:
            self.fs.invalidate_cache()
            before = self.fs.info(path)
            if before["type"] == "directory":
                raise FileNotFoundError
            end = min(stop, before["size"])
            data = self.fs.cat_file(path, start=start, end=end) if start < end else b""
            if _stamp(self.fs.info(path)) != _stamp(before):
                raise ConnectionError("the object changed during a request")
            return data, before

        async def read(size: int) -> bytes:
            return body.read(size)

        path = self.fs._strip_protocol(url)
        data, info = await self._in_thread(fetch)
        body = io.BytesIO(data)
        content_range = f"bytes {start}-{stop - 1}/{info['size']}"
        return Reply({"content-range": content_range, "etag": _stamp(info)}, read, body.close)

    async def children(self, url: str, prefix: str) -> list[Child]:
        """Of a folder. Only a client that `lists_by_prefix` is given one."""
        path = self.fs._strip_protocol(url).rstrip("/")
        return _without_markers(
            (entry["name"].rstrip("/").rpartition("/")[2], entry["type"] == "directory", entry)
            for entry in await self._entries(path)
            if entry["name"].strip("/") != path.strip("/")
        )

    async def _entries(self, path: str) -> Any:
        return await self._in_thread(lambda: self.fs.ls(path, detail=True))

    async def _in_thread(self, call: Callable[[], T]) -> T:
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            with self._turn:
                if result.set_running_or_notify_cancel():
                    try:
                        result.set_result(call())
                    except Exception as error:
                        result.set_exception(error)

        async with self._queue:
            # Not an executor: Python waits for those at exit, even for a call that has stalled.
            threading.Thread(target=run, name="fsspecIO-request", daemon=True).start()
            return await asyncio.wait_for(asyncio.wrap_future(result), self._timeout)


def _without_markers(entries: Iterable[tuple[str, bool, Mapping[str, Any]]]) -> list[Child]:
    """Leaves out the empty objects with which tools mark a folder. Each entry ends in its facts."""
    found = [(Child(name, is_folder), facts.get("size")) for name, is_folder, facts in entries]
    folders = {child.name for child, _ in found if child.is_folder}

    def is_marker(name: str, size: Any) -> bool:
        is_empty = size in (0, "0", None)
        return not name or (is_empty and (name in folders or name.endswith("_$folder$")))

    return [child for child, size in found if child.is_folder or not is_marker(child.name, size)]


def _folder_key(url: str, bucket: str) -> str:
    """What the keys in a folder start with."""
    key = split_query(url)[0].partition(f"://{bucket}/")[2]
    return key if key.endswith("/") or not key else f"{key}/"


def _stamp(info: dict[str, Any]) -> str:
    keys = ("size", "etag", "ETag", "mtime", "modify", "last_modified", "created", "blob_id")
    return repr([info.get(key) for key in keys])


class HttpClient(Client):
    def __init__(self, filesystem: Any, options: dict[str, Any], timeout: float) -> None:
        self.fs = filesystem(**{"timeout": _socket_timeout(timeout), **options})
        self._web = Web(self.fs.set_session, self.fs.client_kwargs)

    def endpoint(self) -> object:
        headers = {**self.fs.client_kwargs.get("headers", {}), **self.fs.kwargs.get("headers", {})}
        kept = [item for item in headers.items() if item[0].lower() != "authorization"]
        return sorted(kept), self.fs.kwargs.get("params")

    async def get(self, url: str, start: int, stop: int, route: Route) -> Reply:
        return await self._get(url, _range(start, stop), route)

    async def children(self, url: str, prefix: str) -> list[Child]:
        address, query = split_query(url)
        folder = address.rstrip("/") + "/"
        page = bytearray()
        with contextlib.closing(await self._get(folder + query, {}, Route())) as reply:
            if not {"content-length", "transfer-encoding"} & set(map(str.lower, reply.headers)):
                raise ValueError("the index page has no length, so names could be missing")
            while chunk := await reply.read(1 << 20):
                page += chunk
        base = unquote(folder)
        links = re.findall(r"""(?i)href=(["'])([^?#]*?)\1""", page.decode(errors="replace"))
        targets = (unquote(urljoin(folder, html.unescape(link))) for _, link in links)
        names = (target[len(base) :] for target in targets if target.startswith(base))
        inside = {name for name in names if re.fullmatch("[^/]+/?", name)}
        folders = {name[:-1] for name in inside if name.endswith("/")}
        # A page may link to a folder both with its slash and without.
        return [Child(name, name in folders) for name in {name.rstrip("/") for name in inside}]

    async def _get(self, url: str, headers: dict[str, str], route: Route) -> Reply:
        async def make_request() -> Request:
            options = dict(self.fs.kwargs)
            # Compression on the fly would make a server ignore Range.
            own_headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
            return Request(url, own_headers, options)

        return await self._web.get(route, make_request, headers)


class HubClient(Client):
    """Hugging Face. Its own reads list the folder and follow a redirect each time."""

    def __init__(self, filesystem: Any, options: dict[str, Any], timeout: float) -> None:
        super().__init__(filesystem, options, timeout)
        self._web = Web(fsspec.filesystem("http", **_PRIVATE).set_session, {})

    async def get(self, url: str, start: int, stop: int, route: Route) -> Reply:
        def make_request() -> Request:
            from huggingface_hub import hf_hub_url
            from huggingface_hub.utils import build_hf_headers

            file, hub = self.fs.resolve_path(url), self.fs.endpoint
            if hasattr(file, "bucket_id"):
                address = f"{hub}/buckets/{file.bucket_id}/resolve/{quote(file.path)}"
            else:
                place = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": hub}
                address = hf_hub_url(file.repo_id, file.path_in_repo, **place)
            headers = {**build_hf_headers(token=self.fs.token), "Accept-Encoding": "identity"}
            return Request(address, headers, {"timeout": _socket_timeout(self._timeout)})

        return await self._web.get(
            route, lambda: self._in_thread(make_request), _range(start, stop)
        )

    async def _entries(self, path: str) -> Any:
        return await self._in_thread(lambda: self.fs.ls(path, detail=True, refresh=True))


class GcsClient(Client):
    retries_listings = True
    lists_by_prefix = True

    def __init__(self, filesystem: Any, options: dict[str, Any], timeout: float) -> None:
        # The registered class may be a subclass that lists over gRPC, which does not survive fork.
        from gcsfs.core import GCSFileSystem

        settings = options.get("session_kwargs") or {}
        if urllib.request.getproxies_environment().keys() & {"http", "https"}:  # for listings
            options = {**options, "session_kwargs": {"trust_env": True, **settings}}
        self.fs = GCSFileSystem(**{"requests_timeout": _socket_timeout(timeout), **options})
        self._web = Web(self.fs._set_session, settings)

    def endpoint(self) -> object:
        return self.fs.base

    async def get(self, url: str, start: int, stop: int, route: Route) -> Reply:
        async def make_request() -> Request:
            # With this Accept-Encoding, GCS serves the stored bytes and does not transcode.
            headers = self.fs._get_headers({"Accept-Encoding": "gzip"})
            options = {"params": self.fs._get_params({}), "timeout": self.fs.requests_timeout}
            return Request(self.fs.url(url), headers, options)

        return await self._web.get(route, make_request, _range(start, stop))

    async def children(self, url: str, prefix: str) -> list[Child]:
        bucket = self.fs.split_path(url)[0]
        folder = _folder_key(url, bucket)
        query = {"prefix": folder + prefix, "delimiter": "/"}
        entries: list[tuple[str, bool, dict[str, Any]]] = []
        while True:
            try:
                page = await self.fs._call("GET", "b/{}/o", bucket, json_out=True, **query)
            except OSError as error:
                head, _, reason = str(error).partition("\n")
                raise StatusError(403, {}, reason) if "Forbidden" in head else error from None
            entries += [(key[len(folder) : -1], True, {}) for key in page.get("prefixes", ())]
            entries += [(it["name"][len(folder) :], False, it) for it in page.get("items", ())]
            if not page.get("nextPageToken"):
                return _without_markers(entries)
            query["pageToken"] = page["nextPageToken"]


class _Signed(NamedTuple):
    """A request that botocore has made, and the session that has its proxy and certificates."""

    session: Any
    request: Any
    until: float

    async def send(self, span: dict[str, str]) -> Any:
        request = copy.copy(self.request)
        request.headers = {**request.headers, **span}
        return await self.session.send(request)


_SIGNED_SECONDS = 240  # S3 takes a signature for 5 minutes at least
_send_signed: ContextVar[Callable[[Any], Any]] = ContextVar("send_signed")


async def _before_send(request: Any, **event: Any) -> Any:
    return await _send_signed.get()(request)


class S3Client(Client):
    lists_by_prefix = True

    def __init__(self, filesystem: Any, options: dict[str, Any], timeout: float) -> None:
        self.fs = filesystem(**options)
        self.fs.retries = 1
        self.fs.config_kwargs = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": 0,  # no limit but the queue of traffic.py
            **self.fs.config_kwargs,
        }
        self._endpoint = self.fs.connect().meta.endpoint_url

    def endpoint(self) -> object:
        return self._endpoint

    async def get(self, url: str, start: int, stop: int, route: Route) -> Reply:
        """botocore takes a millisecond to make a request. So one is signed without its Range, and
        sent again with other ranges while its signature is fresh.
        """
        span = _range(start, stop)
        if route.target and time.monotonic() < route.target.until:
            try:
                return await reply_or_refusal((await route.target.send(span)).raw)
            except StatusError as error:
                if error.status in (416, 429) or error.status >= 500:
                    raise
        route.target = None  # its credentials may have expired
        bucket, key, _ = self.fs.split_path(url)
        options = dict(self.fs.req_kw)  # which says who pays
        # s3fs would drop it, unless it had been told of versions.
        if version := re.search(r"\?versionId=([^&]*)", url):
            options["VersionId"] = unquote(version[1])
        await self.fs.set_session()
        s3, sent = await self.fs.get_s3(bucket), []

        async def send(request: Any) -> Any:
            signed = _Signed(s3._endpoint.http_session, request, time.monotonic() + _SIGNED_SECONDS)
            sent.append((signed, response := await signed.send(span)))
            return response

        _send_signed.set(send)
        s3.meta.events.register("before-send.s3.GetObject", _before_send, unique_id=__name__)
        answer = await self.fs._call_s3("get_object", Bucket=bucket, Key=key, **options)
        route.target, response = sent[-1]  # there are two where the bucket is in another region
        return dataclasses.replace(Reply.of(response.raw), close=answer["Body"].close)

    async def children(self, url: str, prefix: str) -> list[Child]:
        bucket = self.fs.split_path(url)[0]  # that of an access point has a slash in it
        folder = _folder_key(url, bucket)
        query = {"Bucket": bucket, "Prefix": folder + prefix, "Delimiter": "/", **self.fs.req_kw}
        entries: list[tuple[str, bool, dict[str, Any]]] = []
        while True:
            page = await self.fs._call_s3("list_objects_v2", **query)
            for each in page.get("CommonPrefixes", ()):
                entries.append((each["Prefix"][len(folder) : -1], True, {}))
            for each in page.get("Contents", ()):
                entries.append((each["Key"][len(folder) :], False, {"size": each["Size"]}))
            if not page.get("IsTruncated"):
                return _without_markers(entries)
            if not page.get("NextContinuationToken"):
                raise ValueError("the store cut its listing short, and gives no way to go on")
            query["ContinuationToken"] = page["NextContinuationToken"]


def _socket_timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)


def _range(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


_KINDS: dict[str, type[Client]] = {
    "http": HttpClient,
    "https": HttpClient,
    "gs": GcsClient,
    "gcs": GcsClient,
    "s3": S3Client,
    "s3a": S3Client,
    "hf": HubClient,
}
_EXTRAS: dict[type[Client], str] = {GcsClient: "gcs", S3Client: "s3"}

# A forked child keeps its parent's clients and never uses them: closing one there would take
# its sockets out of the event queue that the two processes share.
_clients: dict[tuple[int, str, float, str], Client] = {}


def without_credentials(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options for a URL that the user did not name.

    Those of a bucket stay, since its server is set by the options and not by its URL.
    """
    if _KINDS.get(scheme(url)) is HttpClient:
        session = {k: v for k, v in options.get("client_kwargs", {}).items() if k in _TRANSPORT}
        return {**{k: v for k, v in options.items() if k in _TRANSPORT}, "client_kwargs": session}
    with contextlib.suppress(ImportError, ValueError):  # making the client will report it
        told = fsspec.get_filesystem_class(scheme(url))._get_kwargs_from_urls(url)
        if "host" in told:
            return {}
    return dict(options)


def client_for(url: str, options: Mapping[str, Any], timeout: float) -> Client:
    """This process's client. Called outside the I/O thread, as it imports and may block."""
    protocol = scheme(url)
    kind = _KINDS.get(protocol, Client)
    try:
        filesystem = fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if kind not in _EXTRAS:
            raise
        cure = f"pip install {_EXTRAS[kind]}fs, which is the extra wds_tfrec[{_EXTRAS[kind]}]"
        raise ImportError(f"{protocol}:// needs an extra: {cure}") from error
    options = {**(filesystem._get_kwargs_from_urls(url) if kind is Client else {}), **options}
    key = (os.getpid(), protocol, timeout, repr(options))
    if key not in _clients:
        _clients.setdefault(key, kind(filesystem, {**options, **_PRIVATE}, timeout))
    return _clients[key]
