"""Which failures of a request may pass, how long to wait, and what to say of the others."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import random
import re
import ssl
import time
from collections.abc import Mapping
from typing import NamedTuple

import aiohttp

from ..errors import printable
from .urls import redact_text, scheme, shown, split_query
from .web import StatusError

MAX_WAIT_SECONDS = 600  # that a server may ask for

# By name, since these libraries are optional.
_NETWORK_ERRORS = {"ConnectionError", "HTTPClientError", "IncompleteReadError", "TransportError"}


class Retries:
    """Counts failures in a row."""

    def __init__(self, url: str, limit: int, timeout: float) -> None:
        self._url, self._limit, self._timeout = url, limit, timeout
        self._failures = 0
        self._was_unauthorized = False

    def reset(self) -> None:
        self._failures, self._was_unauthorized = 0, False

    async def pause_or_raise(self, error: Exception) -> None:
        # GCS now and then refuses a sound token. The second time, it is taken at its word.
        is_gcs = scheme(self._url) in ("gs", "gcs")
        if is_gcs and status_of(error) == 401 and not self._was_unauthorized:
            self._was_unauthorized = True
        elif not _may_pass(error):
            raise as_os_error(error, self._url) from None
        if self._failures >= self._limit:
            raise as_os_error(error, self._url, "gave up retrying: ") from None
        if (wait := _requested_wait(error)) > MAX_WAIT_SECONDS:
            reason = f"the server asks to wait {wait:.0f} s, over the limit of {MAX_WAIT_SECONDS}: "
            raise as_os_error(error, self._url, reason) from None
        pause = self._timeout * 2 ** min(self._failures - 7, 0)
        # A timeout has already waited long.
        self._failures += 2 if _is_timeout(error) else 1
        await asyncio.sleep(wait + pause * random.SystemRandom().uniform(0.5, 1))


def status_of(error: BaseException) -> int | None:
    return _refusal(error).status


def as_os_error(error: Exception, url: str, prefix: str = "") -> OSError:
    """A plain error that pickles. The original may hold a signed URL, so don't chain it."""
    status, _, reason = _refusal(error)
    name, query = shown(url), split_query(url)[1]

    def cleaned(text: str) -> str:
        # "key: ..." in a sentence is no header, and `redact_text` would take all that follows.
        clauses = text.replace(query, "").split(": ") if status else [text.replace(query, "")]
        return printable(": ".join(map(redact_text, clauses)))

    said = f" The server says: {cleaned(reason)}" if reason else ""
    if status in (404, 410) or isinstance(error, FileNotFoundError):
        return FileNotFoundError(
            f"{name}: not found. If it is a folder, name its shards, as in '{name}/*.tfrecord*'."
            + said
        )
    if _is_failed_refresh(error):
        reason = printable(redact_text(str(error.__cause__ or error)))
        return PermissionError(f"{name}: {prefix}the token can't be refreshed: {reason}")
    if status in (401, 403) or isinstance(error, PermissionError):
        detail = f" (HTTP status {status})" if status else ""
        return PermissionError(
            f"{name}: access denied{detail}. Check the credentials and storage_options, "
            f"or whether a signed URL has expired.{said}"
        )
    kind = TimeoutError if _is_timeout(error) else OSError
    return kind(f"{name}: {prefix}{cleaned(str(error)) or type(error).__name__}")


class _Refusal(NamedTuple):
    status: int | None
    headers: Mapping[str, str]
    reason: str | None


def _refusal(error: BaseException) -> _Refusal:
    """The server's answer behind an error, wherever its library keeps that."""
    answer = getattr(error.__cause__, "response", None)
    if isinstance(answer, dict):  # botocore's, under s3fs's error
        facts, reason = answer.get("ResponseMetadata", {}), answer.get("Error", {}).get("Message")
        return _Refusal(facts.get("HTTPStatusCode"), facts.get("HTTPHeaders", {}), reason)
    if isinstance(error, StatusError):
        return _Refusal(error.status, error.headers, error.reason)
    if type(error).__name__ == "HttpError":  # gcsfs
        return _Refusal(getattr(error, "code", None), {}, str(getattr(error, "message", "")))
    answer = getattr(error, "response", None)  # huggingface_hub
    status, headers = getattr(answer, "status_code", None), getattr(answer, "headers", {})
    return _Refusal(status, headers, getattr(error, "server_message", None))


def _requested_wait(error: Exception) -> float:
    status, headers, _ = _refusal(error)
    after = headers.get("retry-after", "").strip()
    if after.isdecimal():
        return float(after)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(after):
            return max(email.utils.mktime_tz(date) - time.time(), 0)
    # Hugging Face tells the seconds until a used-up quota is renewed in this way.
    quota = re.search(r"\br=0; *t=(\d+)", headers.get("ratelimit", ""))
    return float(quota[1]) if quota and status == 429 else 0


def _is_timeout(error: Exception) -> bool:
    return any("Timeout" in kind.__name__ for kind in type(error).__mro__)


def _is_failed_refresh(error: BaseException) -> bool:
    """google-auth raises the same for a revoked key and for a metadata server that is busy."""
    wrapped = error.__cause__ if status_of(error) == 401 else None  # as gcsfs reports it
    return type(wrapped or error).__name__ == "RefreshError"


def _may_pass(error: BaseException) -> bool:
    if _is_failed_refresh(error):
        return True
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500
    lasting = (FileNotFoundError, PermissionError, ssl.SSLCertVerificationError, ValueError)
    if isinstance(error, lasting):
        return False
    return isinstance(error, (OSError, EOFError, asyncio.TimeoutError, aiohttp.ClientError)) or any(
        kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__
    )
