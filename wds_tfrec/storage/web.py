"""GET requests over aiohttp, with proxies, and with redirects that are followed only once."""

from __future__ import annotations

import contextlib
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
import yarl

from .refusals import MAX_REFUSAL_BYTES, stated_reason

MAX_REDIRECTS = 10
MAX_TARGETS = 10_000

_REDIRECTS = (301, 302, 303, 307, 308)
_PLAIN_HEADERS = {"accept", "accept-encoding", "host", "range", "user-agent"}


class StatusError(Exception):
    def __init__(self, status: int, headers: Mapping[str, str], reason: str) -> None:
        super().__init__(f"HTTP status {status}: {reason}" if reason else f"HTTP status {status}")
        self.status, self.headers, self.reason = status, headers, reason


@dataclass
class Reply:
    """A response whose body is still to be read."""

    headers: Mapping[str, str]  # looked up in lower case
    read: Callable[[int], Awaitable[bytes]]
    close: Callable[[], None]
    position: int = 0  # in the object, of the next byte of the body


class Request(NamedTuple):
    url: str
    headers: dict[str, str]
    options: dict[str, Any]  # further arguments of aiohttp's `get`


Targets = dict[str, Request]  # for each URL, where its redirects last led


class Web:
    """Sends requests through the session of an fsspec client, which has these `settings`."""

    def __init__(self, session: Callable[[], Awaitable[Any]], settings: Mapping[str, Any]) -> None:
        self._session, self._settings = session, settings
        self._bare_session: aiohttp.ClientSession | None = None

    async def get(
        self,
        url: str,
        make_request: Callable[[], Awaitable[Request]],
        headers: dict[str, str],
        targets: Targets,
    ) -> Reply:
        """Asks the known target of `url`, or else makes a request and notes where it leads."""
        if target := targets.get(url):
            try:
                response = await self._send(await self._bare(), target, headers)
                return await _reply(response)
            except Exception as error:
                if isinstance(error, StatusError) and error.status in (416, 429):
                    raise
                # Hosts say in many ways that a signature has expired, and a mirror may be gone.
                targets.pop(url, None)
        request = await make_request()
        response = await self._send(await self._session(), request, headers)
        for _ in range(MAX_REDIRECTS):
            is_redirect = response.status in _REDIRECTS and "location" in response.headers
            if not is_redirect or not request.options.get("allow_redirects", True):
                return await _reply(response)
            response.release()
            (await self._bare()).cookie_jar.update_cookies(response.cookies, response.url)
            request = _redirected(request, response)
            response = await self._send(await self._bare(), request, headers)
            if response.status in (200, 206):
                targets[url] = request
                if len(targets) > MAX_TARGETS:
                    del targets[next(iter(targets))]
        response.release()
        raise ValueError(f"the server redirects {MAX_REDIRECTS} times or more")

    async def _bare(self) -> aiohttp.ClientSession:
        """A session on the same connections, which adds none of the user's headers or cookies."""
        session = await self._session()
        self._bare_session = self._bare_session or aiohttp.ClientSession(
            connector=session.connector,
            connector_owner=False,
            trust_env=session.trust_env,
        )
        return self._bare_session

    async def _send(
        self, session: aiohttp.ClientSession, request: Request, headers: dict[str, str]
    ) -> aiohttp.ClientResponse:
        url = _as_written(request.url)
        options = {
            "proxy": self._proxy(url),
            **request.options,
            "headers": {**request.headers, **headers},
            "allow_redirects": False,
            "auto_decompress": False,
            "raise_for_status": False,
        }
        return await session.get(url, **options)

    def _proxy(self, url: yarl.URL) -> Any:
        # Not aiohttp's trust_env: that reads .netrc too, and fails where it meets a token.
        if "proxy" in self._settings or "trust_env" in self._settings:
            return self._settings.get("proxy")
        proxy = urllib.request.getproxies_environment().get(url.scheme)
        if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


def _as_written(url: str) -> yarl.URL:
    """Existing escapes stay exactly as they are, since a signature covers them."""
    return yarl.URL(quote(url, safe="%/:?#[]@!$&'()*+,;=", errors="surrogateescape"), encoded=True)


def _redirected(request: Request, response: aiohttp.ClientResponse) -> Request:
    url = response.url.join(_as_written(response.headers["location"]))
    if url.scheme not in ("http", "https"):
        raise ValueError("the server redirects to something other than a web address")
    sent = response.request_info.headers.items()
    if url.origin() == response.url.origin() and not url.user:
        headers = {name: value for name, value in sent if name.lower() not in ("host", "range")}
    else:  # any header of the user's could be a secret, whatever it is called
        headers = {name: value for name, value in sent if name.lower() == "accept-encoding"}
    options = {k: v for k, v in request.options.items() if k not in ("auth", "cookies", "params")}
    return Request(str(url), headers, options)


async def _reply(response: aiohttp.ClientResponse) -> Reply:
    if response.status in (200, 206):
        return Reply(response.headers, response.content.read, response.close)
    body = b""
    try:
        with contextlib.suppress(Exception):  # the status stands, with or without its reason
            while chunk := await response.content.read(MAX_REFUSAL_BYTES - len(body)):
                body += chunk
    finally:
        response.release()
    sent = response.request_info
    secrets = [value for name, value in sent.headers.items() if name.lower() not in _PLAIN_HEADERS]
    secrets += [*sent.url.query.values(), *sent.url.raw_query_string.split("&")]
    reason = stated_reason(response.headers, body, secrets)
    raise StatusError(response.status, response.headers, reason)
