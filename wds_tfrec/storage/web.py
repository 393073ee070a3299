"""GET requests over aiohttp, with proxies, and with redirects that are followed only once."""

from __future__ import annotations

import asyncio
import contextlib
import re
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
import yarl

from .refusals import MAX_REFUSAL_BYTES, stated_reason
from .replies import Reply

MAX_REDIRECTS = 10

_REDIRECTS = (301, 302, 303, 307, 308)
_PLAIN_HEADERS = {"accept", "accept-encoding", "host", "range", "user-agent"}


class StatusError(Exception):
    def __init__(self, status: int, headers: Mapping[str, str], reason: str) -> None:
        super().__init__(f"HTTP status {status}: {reason}" if reason else f"HTTP status {status}")
        self.status, self.headers, self.reason = status, headers, reason


class Request(NamedTuple):
    url: str
    headers: dict[str, str]
    options: dict[str, Any]  # further arguments of aiohttp's `get`


class Route:
    """What earlier requests for one URL have found out, which saves the later ones work."""

    def __init__(self, *, redirects: bool = False) -> None:
        self.target: Any = None  # a request that goes straight to the bytes
        self.redirects = redirects  # a guess, until the server has shown it
        self.resolving = asyncio.Lock()
        self.failure: Exception | None = None  # of the last attempt to find the target
        self.address: tuple[str, yarl.URL, Any] | None = None  # the last: text, URL and proxy


MakeRequest = Callable[[], Awaitable[Request]]


class Web:
    """Sends requests through the session of an fsspec client, which has these `settings`."""

    def __init__(self, session: Callable[[], Awaitable[Any]], settings: Mapping[str, Any]) -> None:
        self._make_session, self._settings = session, settings
        self._bare_session: aiohttp.ClientSession | None = None

    async def get(self, route: Route, make_request: MakeRequest, span: dict[str, str]) -> Reply:
        """Asks the known target, or else makes a request and notes where it leads."""
        if not route.redirects:
            return await self._follow(route, make_request, span)
        if reply := await self._from_target(route, span):
            return reply
        earlier_failure = route.failure
        async with route.resolving:  # one request finds the target for all that are waiting
            if route.failure and route.failure is not earlier_failure:
                raise route.failure
            if route.redirects and not route.target:
                try:
                    return await self._follow(route, make_request, span)
                except Exception as error:
                    if not (isinstance(error, StatusError) and error.status == 416):
                        route.failure = error
                    raise
        return await self._from_target(route, span) or await self._follow(route, make_request, span)

    async def _from_target(self, route: Route, span: dict[str, str]) -> Reply | None:
        if not (target := route.target):
            return None
        try:
            return await reply_or_refusal(await self._send(await self._bare(), route, target, span))
        except Exception as error:
            if isinstance(error, StatusError) and error.status in (416, 429):
                raise
        # Hosts say in many ways that a signature has expired, and a mirror may be gone.
        if route.target is target:
            route.target = None
        return None

    async def _follow(self, route: Route, make_request: MakeRequest, span: dict[str, str]) -> Reply:
        request, session = await make_request(), await self._session()
        for hop in range(MAX_REDIRECTS + 1):
            # The Hub would sign its redirect for this range alone.
            is_blind = bool(span and route.redirects and is_hub_address(request.url))
            response = await self._send(session, route, request, {} if is_blind else span)
            if is_blind and response.status == 200:  # it has the file itself
                response.close()
                response = await self._send(session, route, request, span)
            is_redirect = response.status in _REDIRECTS and "location" in response.headers
            if not is_redirect or not request.options.get("allow_redirects", True):
                if response.status in (200, 206, 416):
                    route.target, route.redirects = request if hop else None, hop > 0
                return await reply_or_refusal(response)
            response.release()
            session = await self._bare()
            session.cookie_jar.update_cookies(response.cookies, response.url)
            request = _redirected(request, response)
        raise ValueError(f"the server redirects {MAX_REDIRECTS} times or more")

    async def _session(self) -> Any:
        session = await self._make_session()
        # The queue of traffic.py is the limit. fsspec has no option for this one.
        session.connector._limit = 0
        return session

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
        self, session: aiohttp.ClientSession, route: Route, request: Request, span: dict[str, str]
    ) -> aiohttp.ClientResponse:
        if not route.address or route.address[0] != request.url:
            url = _as_written(request.url)
            route.address = request.url, url, self._proxy(url)
        _, url, proxy = route.address
        options = {
            "proxy": proxy,
            **request.options,
            "headers": {**request.headers, **span},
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


def is_hub_address(url: str) -> bool:
    """Whether it has the form of a file on Hugging Face, or on a mirror of it."""
    return bool(re.match(r"hf://|https?://[^?]*/resolve/", url))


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


async def reply_or_refusal(response: aiohttp.ClientResponse) -> Reply:
    if response.status in (200, 206):
        return Reply.of(response)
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
