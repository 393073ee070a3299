"""Usage: slow_store.py FOLDER. Serves a folder on loopback, as slowly as an object store would.

It prints its port. `GET /stats` gives the requests and the bytes sent since it was last asked.
"""

from __future__ import annotations

import asyncio
import json
import random
import sys
from collections import Counter
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import unquote, urlsplit

LATENCY, STRAGGLER_LATENCY, STRAGGLERS = 0.04, 0.6, 0.01  # to the first byte, in seconds
STREAM_RATE = 80e6  # bytes a second
_BURST = 1 << 20


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._chance = random.Random(0)
        self._counts = Counter(requests=0, bytes=0)

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A client may hang up at any point. sendfile then raises a RuntimeError.
        with closing(writer), suppress(OSError, EOFError, RuntimeError):
            while True:
                request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
                method, target, _ = request.split()
                headers = dict(line.lower().split(": ", 1) for line in lines if line)
                if target == "/stats":
                    self._send_counts(writer)
                else:
                    await self._send_file(writer, method, target, headers.get("range"))

    def _send_counts(self, writer: asyncio.StreamWriter) -> None:
        body, self._counts = json.dumps(self._counts).encode(), Counter(requests=0, bytes=0)
        writer.write(_head(HTTPStatus.OK, len(body)) + body)

    async def _send_file(
        self, writer: asyncio.StreamWriter, method: str, target: str, wanted: str | None
    ) -> None:
        self._counts["requests"] += 1
        await asyncio.sleep(STRAGGLER_LATENCY if self._chance.random() < STRAGGLERS else LATENCY)
        path = self._folder / unquote(urlsplit(target).path).lstrip("/")
        if ".." in path.parts or not path.is_file():
            writer.write(_head(HTTPStatus.NOT_FOUND, 0))
            return
        facts = path.stat()
        size, lines = facts.st_size, ["Accept-Ranges: bytes", f'ETag: "{facts.st_mtime_ns}"']
        span = _span(wanted, size)
        if not wanted:
            status = HTTPStatus.OK
        elif span:
            status = HTTPStatus.PARTIAL_CONTENT
            lines.append(f"Content-Range: bytes {span[0]}-{span[-1]}/{size}")
        else:
            status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
            lines.append(f"Content-Range: bytes */{size}")
        writer.write(_head(status, len(span), *lines))
        if method != "GET":
            return
        with path.open("rb") as file:
            for start in span[::_BURST]:
                length = min(_BURST, span.stop - start)
                await asyncio.sleep(length / STREAM_RATE)
                await asyncio.get_running_loop().sendfile(writer.transport, file, start, length)
                self._counts["bytes"] += length


def _span(wanted: str | None, size: int) -> range:
    """The offsets that a Range header names."""
    if not wanted:
        return range(size)
    first, last = wanted.removeprefix("bytes=").split("-")
    if not first:
        return range(max(0, size - int(last)), size)
    return range(size)[int(first) : int(last) + 1 if last else None]


def _head(status: HTTPStatus, length: int, *lines: str) -> bytes:
    first = f"HTTP/1.1 {status.value} {status.phrase}"
    return "\r\n".join([first, f"Content-Length: {length}", *lines, "", ""]).encode()


async def main(folder: str) -> None:
    server = await asyncio.start_server(Store(Path(folder)).converse, "127.0.0.1", backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
