"""Byte ranges and listings that are either complete or an error. Runs on fsspec's I/O thread."""

from __future__ import annotations

import asyncio
import contextlib
import random
import re
import ssl
import sys

import aiohttp

from ..errors import printable
from .clients import Client, Reply, StatusError
from .urls import redact_text, shown, split_query

UNKNOWN_SIZE = sys.maxsize

# By name, since these libraries are optional.
_NETWORK_ERRORS = {"ConnectionError", "HTTPClientError", "IncompleteReadError", "TransportError"}


class Retries:
    """Counts failures in a row."""

    def __init__(self, url: str, limit: int, timeout: float) -> None:
        self._url, self._limit, self._timeout = url, limit, timeout
        self.failures = 0

    async def pause_or_raise(self, error: Exception) -> None:
        if not _may_pass(error):
            raise as_os_error(error, self._url) from None
        if self.failures >= self._limit:
            raise as_os_error(error, self._url, "gave up retrying: ") from None
        pause = self._timeout * 2 ** min(self.failures - 7, 0)
        # A timeout has already waited long.
        self.failures += 2 if _is_timeout(error) else 1
        await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))


def _status(error: BaseException) -> int | None:
    answer = getattr(error.__cause__, "response", None)  # botocore's, under s3fs's error
    if isinstance(answer, dict):
        return answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(error, StatusError):
        return error.status
    code = getattr(error, "code", None) if type(error).__name__ == "HttpError" else None  # gcsfs
    return code


def _is_timeout(error: Exception) -> bool:
    return any("Timeout" in kind.__name__ for kind in type(error).__mro__)


def _may_pass(error: BaseException) -> bool:
    if (status := _status(error)) is not None:
        # gcsfs reports every failed refresh of a token as 401, a network fault included.
        cause = error.__cause__
        return status in (408, 429) or status >= 500 or getattr(cause, "retryable", False)
    lasting = (FileNotFoundError, PermissionError, ssl.SSLCertVerificationError, ValueError)
    if isinstance(error, (*lasting, aiohttp.TooManyRedirects)):
        return False
    return isinstance(error, (OSError, EOFError, asyncio.TimeoutError, aiohttp.ClientError)) or any(
        kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__
    )


def as_os_error(error: Exception, url: str, prefix: str = "") -> OSError:
    """A plain error that pickles. The original may hold a signed URL, so don't chain it."""
    status, name = _status(error), shown(url)
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return FileNotFoundError(
            f"{name}: not found. If it is a folder, name its shards, as in '{name}/*.tfrecord*'."
        )
    if status in (401, 403) or isinstance(error, PermissionError):
        detail = f" (HTTP status {status})" if status else ""
        return PermissionError(
            f"{name}: access denied{detail}. Check the credentials and storage_options, "
            "or whether a signed URL has expired."
        )
    query = split_query(url)[1]
    reason = redact_text(str(error).replace(query, "")) or type(error).__name__
    kind = TimeoutError if _is_timeout(error) else OSError
    return kind(f"{name}: {prefix}{printable(reason)}")


async def list_folder(client: Client, url: str, retries: Retries) -> dict[str, bool]:
    while True:
        try:
            return await client.list(url)
        except Exception as error:
            await retries.pause_or_raise(error)


class Download:
    """Ranges of one version of an object. Await the first before asking for several at once."""

    def __init__(self, client: Client, url: str, retries: int, timeout: float) -> None:
        self._client, self._url, self._retries, self._timeout = client, url, retries, timeout
        self.size = UNKNOWN_SIZE
        self.encoding: str | None = None  # None until a reply has come
        self.version: str | None = None
        self._furthest = 0
        # Where Range is ignored or the size is unknown, ranges take turns on one response.
        self._in_turns = False
        self._turn = asyncio.Lock()
        self._unfinished: Reply | None = None

    async def fetch(self, start: int, stop: int) -> list[bytes]:
        """The bytes from `start` to `stop`; fewer only at the true end of the object."""
        chunks: list[bytes] = []
        retries = Retries(self._url, self._retries, self._timeout)
        async with self._turn if self._in_turns else contextlib.nullcontext():
            while start < min(stop, self.size):
                known = len(chunks)
                try:
                    await self._attempt(start, stop, chunks)
                except Exception as error:
                    if len(chunks) > known:
                        retries.failures = 0
                    await retries.pause_or_raise(error)
                start += sum(map(len, chunks[known:]))
        return chunks

    def close(self) -> None:
        if self._unfinished:
            self._unfinished.close()

    async def _attempt(self, start: int, stop: int, chunks: list[bytes]) -> None:
        reply, self._unfinished = self._unfinished, None
        try:
            reply = reply or await self._client.get(self._url, start, min(stop, self.size))
        except Exception as error:
            if _status(error) != 416:
                raise
            self._set_size(start)
            return
        try:
            end = self._check(reply, start)
            while reply.position < min(stop, end, self.size):
                unwanted = start - reply.position
                wanted = unwanted if unwanted > 0 else stop - reply.position
                chunk = await reply.read(min(wanted, 1 << 20))
                if not chunk and end == self.size == UNKNOWN_SIZE:
                    self._set_size(reply.position)  # a chunked body, which has an end marker
                elif not chunk:
                    raise ConnectionError(f"the response ended early, at byte {reply.position}")
                elif unwanted <= 0:
                    chunks.append(chunk)
                    self._furthest = max(self._furthest, reply.position + len(chunk))
                reply.position += len(chunk)
            if self._in_turns and reply.position < min(end, self.size):
                self._unfinished = reply
        finally:
            if reply is not self._unfinished:
                reply.close()

    def _check(self, reply: Reply, start: int) -> int:
        """Holds a reply against the earlier ones, and returns the byte at which its body ends."""
        header = reply.headers.get
        version = header("x-goog-generation") or header("etag") or header("last-modified")
        encoding = header("content-encoding", "").lower()
        span = re.fullmatch(r"bytes[ =](\d+)-(-?\d+)/(\d+|\*)", header("content-range", ""))
        if self.encoding is None:
            self.version, self.encoding = version, encoding
            self._in_turns = not span or span[3] == "*"
        elif (version, encoding) != (self.version, self.encoding):
            raise ValueError(_CHANGED)
        if span:
            if span[3] != "*":
                self._set_size(int(span[3]))
            if start < self.size and not int(span[1]) <= start <= int(span[2]):
                raise ConnectionError(f"asked for byte {start} and got {span[0]}")
            reply.position = reply.position or int(span[1])
            return int(span[2]) + 1
        if "chunked" in header("transfer-encoding", "").lower():
            return self.size
        if length := header("content-length"):
            self._set_size(int(length))
        if self.size == UNKNOWN_SIZE:
            raise ValueError(
                "the server gives no length, so a download that broke off would look complete. "
                "Use a server that sends Content-Length, or copy the file."
            )
        return self.size

    def _set_size(self, size: int) -> None:
        if self.size not in (UNKNOWN_SIZE, size) or size < self._furthest:
            raise ValueError(_CHANGED)
        self.size = size


_CHANGED = "the object changed while it was being read. Give new data a new name."
