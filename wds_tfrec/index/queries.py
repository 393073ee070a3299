"""What a manifest keeps of the query of a shard's URL."""

from __future__ import annotations

from typing import NamedTuple
from urllib.parse import unquote

from ..storage import Storage, redact
from ..storage.urls import is_remote, split_query

# Fields that choose a file or its form. Any other could be a secret, whatever it is called.
_PLAIN_FIELDS = {
    *("alt", "dl", "download", "export", "format", "raw", "userproject"),
    *("file", "filename", "id", "name", "path", "shard", "split"),
    *("generation", "ref", "rev", "revision", "v", "version", "versionid"),
}


class Query(NamedTuple):
    kept: str = ""  # such as "alt=media&generation=7"
    needs_more: bool = False  # whether the shard can't be reached without what was left out

    @classmethod
    def of(cls, storage: Storage, url: str) -> Query:
        """Asks the server whether the fields that can't be kept make a difference."""
        kept = plain_query(url)
        if kept == "&".join(_fields(url)):
            return cls(kept)
        try:
            without = storage.version(with_query(redact(url), kept))
        except OSError:
            without = None
        original = without and storage.version(url)
        return cls(kept, not (without and original and without[1] == original[1]))


def plain_query(url: str) -> str:
    """The fields of a URL's query that are known to hold no secret."""

    def is_plain(field: str) -> bool:
        holds_url = "?" in unquote(field) or "://" in unquote(field)  # which may be signed
        return _name(field).lower() in _PLAIN_FIELDS and not holds_url

    return "&".join(filter(is_plain, _fields(url)))


def with_query(url: str, query: str) -> str:
    """Adds fields to a URL, in place of any that have the same names."""
    if not query:
        return url
    names = set(map(_name, query.split("&")))
    others = [field for field in _fields(url) if _name(field) not in names]
    return f"{split_query(url)[0]}?{'&'.join([query, *others])}"


def _fields(url: str) -> list[str]:
    if not is_remote(url):
        return []
    return list(filter(None, split_query(url)[1][1:].split("&")))


def _name(field: str) -> str:
    return field.partition("=")[0]
