"""What a URL means, without reading it."""

from __future__ import annotations

import os
import posixpath
import re
from urllib.parse import quote, unquote

from ..errors import printable
from .commands import command_name

_SCHEME = re.compile(r"(pipe|file):|([A-Za-z][A-Za-z0-9+.-]+)://")
_FILE_PREFIX = re.compile(r"file:(//(localhost(?=/))?)?")
_PLAIN_REMOTE = re.compile(r"(?:gs|s3|https?)://[\w.-]+(?::\d+)?/[\w./=-]*\w")
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER_INFO = re.compile(r"(?<=://)[^/]*@")
# A pasted password may hold a bare slash. What follows the colon is then not a port.
_PASSWORD = re.compile(r"(?<=://)[^/:@\s\[]*:(?!\d+[/?])\S*?@([^/\s]*@)?")
_SIGNING_FIELD = re.compile(
    r"(?i)(x-(amz|goog)-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eptv]|sk\w+)="
)
_VERSION_FIELD = re.compile(r"(?i)(versionid|generation)=")  # of one object, never of its folder
_USUAL_PORTS = {"http": ":80", "https": ":443"}
_VALUE = r"""("[^"]*"|'[^']*'|[^\s'"]+)"""
_SECRETS_IN_TEXT = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"""(?<=://)[^/\s'"]*@""", ""),
        (r"""((?:://|(?<!\S)/)[^\s'"?]*)\\?\?(?=[^\s'"]*=)[^\s'"]*""", r"\1"),
        (r"""\b((?:authorization|cookie|[\w-]*(?:token|key|secret)): *)[^'"\n]+""", r"\1***"),
        (rf"((?<!\S)(?:-u *|--(?:proxy-)?user[ =]))(?=['\"]?[^\s:]+:(?!//)){_VALUE}", r"\1***"),
        (rf"((?<!\S)--[\w-]*(?:password|token|secret|bearer|key)[ =]){_VALUE}", r"\1***"),
        (rf"(\b\w*(?:password|passwd|token|secret|_key)\w*=){_VALUE}", r"\1***"),
    ]
]


def scheme(url: str) -> str:
    """Such as "gs", "pipe" or "file"; empty for a plain path."""
    match = _SCHEME.match(url)
    return (match[1] or match[2].lower()) if match else ""


def is_http(url: str) -> bool:
    return scheme(url) in ("http", "https")


def is_plain_remote(url: str) -> bool:
    """It has nothing to expand or to hide. A short cut, since a dataset may have a million."""
    return _PLAIN_REMOTE.fullmatch(url) is not None


def local_path(url: str) -> str | None:
    """The path to give to the operating system, or None for a remote or `pipe:` URL."""
    if url.startswith("file:"):
        path = os.path.expanduser(_FILE_PREFIX.sub("", url, count=1))
        # Path.as_uri() writes percent escapes, and people who type "file:" + path don't.
        return path if "%" not in path or os.path.lexists(path) else unquote(path)
    return None if scheme(url) else os.path.expanduser(url)


def is_remote(url: str) -> bool:
    return scheme(url) not in ("", "file", "pipe")


def path_as_url(path: str) -> str:
    """Keeps a file named, say, "pipe:rm x" or "~root" from meaning anything else."""
    return f"./{path}" if scheme(path) or path.startswith("~") else path


def split_query(url: str) -> tuple[str, str]:
    """A remote URL in two parts, the second empty or starting with "?"."""
    # In a bucket, "?" is also a wildcard and a legal character of a name.
    match = re.search(r"\?.*" if is_http(url) else r"\?[\w-]+=.*", url)
    return (url[: match.start()], match[0]) if match else (url, "")


def redact(url: str) -> str:
    """The URL without user, password and query, or the command without arguments: fit to show."""
    if is_plain_remote(url) or (kind := scheme(url)) in ("", "file"):
        return url
    if kind == "pipe":
        return command_name(url)
    address = split_query(_PASSWORD.sub("", url, count=1))[0]
    # In other schemes a lone name before "@" is no secret, and may be an Azure container.
    return _USER_INFO.sub("", address, count=1) if is_http(url) else address


def identity(url: str) -> str:
    """What tells shards apart, less the tokens that get renewed. Stored states hold its digest.

    That of a command may still hold a secret, so it is for comparing and never for showing.
    """
    return redact_text(url) if url.startswith("pipe:") else redact(url)


def redact_text(text: str) -> str:
    """Removes the usual forms of secret. `identity` rests on it, so the forms may not change."""
    text = _PASSWORD.sub("", text)
    for pattern, replacement in _SECRETS_IN_TEXT:
        text = pattern.sub(replacement, text)
    return text


def shown(url: str) -> str:
    return printable(redact(url))


def origin(url: str) -> str:
    """The scheme, host and port of a remote URL."""
    protocol = scheme(url)
    host = re.split(r"[/?#]", url.partition("://")[2])[0].rpartition("@")[2].lower()
    return f"{protocol}://{host.removesuffix(_USUAL_PORTS.get(protocol, ''))}"


def parent(url: str) -> str:
    """The folder that holds `url`. A token stays, since it may cover the folder."""
    if url.startswith("pipe:"):
        return "pipe:"
    if (path := local_path(url)) is not None:
        return path_as_url(os.path.dirname(path)) or "."
    address, query = split_query(url)
    if query:
        fields = [field for field in query[1:].split("&") if not _VERSION_FIELD.match(field)]
        query = f"?{'&'.join(fields)}" if fields else ""
    protocol, _, path = address.partition("://")
    return f"{protocol}://{posixpath.dirname(path) or path}{query}"


def resolve(folder_url: str, name: str) -> str:
    """The URL of a name that was found in data. It is never a command, a pattern or a chain."""
    joined = f"{folder_url.removesuffix('/')}/{name}"
    if _PLAIN_NAME.fullmatch(name) and is_plain_remote(joined):
        return joined
    if name.startswith(("/", "file:/")) or (local_path(name) is None and scheme(name) != "pipe"):
        return name
    if folder_url.startswith("pipe:"):
        raise ValueError(
            f"{shown(name)} is a relative name, and a pipe: command has no folder to look in. "
            "Give the path or URL of the file that lists it."
        )
    if (folder := local_path(folder_url)) is not None:
        return path_as_url(name if folder == "." else os.path.join(folder, name))
    name = posixpath.normpath(name)  # buckets take "." and ".." literally
    while name.partition("/")[0] == "..":
        folder_url, name = parent(folder_url), name[3:]
    if name in ("", "."):
        return folder_url
    address, query = split_query(folder_url)
    return f"{address.removesuffix('/')}/{quote(name) if is_http(address) else name}{query}"


def unsigned(url: str) -> str:
    """A remote URL without its password and signature, but with the rest of its query."""
    address, query = split_query(url)
    fields = query[1:].split("&")
    if any(re.match(r"(?i)(x-amz-|x-goog-)?signature=|sig=", field) for field in fields):
        fields = [field for field in fields if not _SIGNING_FIELD.match(field)]
    return re.sub(r"(://[^/:]*):[^/]*@", r"\1@", address, count=1) + "?" + "&".join(fields)
