"""Why a server says that it refuses a request."""

from __future__ import annotations

import contextlib
import html
import json
import re
import zlib
from collections.abc import Iterable, Mapping

MAX_REFUSAL_BYTES = 16 << 10
_MOST_CHARACTERS = 600


def stated_reason(headers: Mapping[str, str], body: bytes, secrets: Iterable[str]) -> str:
    """One line, or none. A server may quote the request, so what that held is hidden."""
    if "gzip" in headers.get("content-encoding", ""):
        try:
            body = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(body, MAX_REFUSAL_BYTES)
        except zlib.error:
            body = b""
    reason = headers.get("x-error-message") or _message(body.decode(errors="replace").strip())
    pieces = {piece for secret in secrets for piece in re.split(r"[\s;]", secret)}
    pieces |= {piece.partition("=")[2] for piece in pieces}
    for piece in sorted(filter(None, pieces), key=len, reverse=True):
        reason = re.sub(rf"(?<![^\W_]){re.escape(piece)}(?![^\W_])", "***", reason)
    return " ".join(reason.split())[:_MOST_CHARACTERS]


def _message(text: str) -> str:
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"error": {"message": str(said)}} | {"error": str(said)} | {"message": str(said)}:
                return said
    if text.startswith("<"):  # S3's XML, whose other fields hold keys and signatures, or a page
        return html.unescape(": ".join(re.findall(r"<(?:Code|Message|Details)>([^<]+)", text)))
    return html.unescape(text)
