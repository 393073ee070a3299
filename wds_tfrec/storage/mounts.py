"""Tells a mounted bucket from the local disk that it looks like."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from ..errors import printable
from .urls import local_path

MOUNT_TABLE = Path("/proc/self/mounts")

# Each names itself as the mount's source, or in its type, as in "fuse.gcsfuse".
_BUCKET_PROGRAMS = {"blobfuse2", "gcsfuse", "goofys", "mountpoint-s3", "rclone", "s3fs"}


def warn_of_counting_a_mounted_bucket(urls: Iterable[str]) -> None:
    folders = {os.path.dirname(path) for path in map(local_path, urls) if path}
    mounts = _mounts()
    for folder in sorted(folders):
        real = Path(os.path.realpath(folder))
        mount = next((each for each in (real, *real.parents) if each in mounts), None)
        if mount and mounts[mount]:
            warnings.warn(
                f"{printable(str(mount))} is a mounted bucket, and counting its records may "
                "download every shard, on each host. Write a manifest once, with "
                "`wds-tfrec index URLS -o train.json`, and pass that as the URLs.",
                stacklevel=2,
            )
            return


def _mounts() -> dict[Path, bool]:
    """For each mount point, whether it is a bucket. A later mount hides an earlier one."""
    try:
        lines = MOUNT_TABLE.read_bytes().splitlines()
    except OSError:  # only Linux has the table
        return {}
    mounts = {}
    for line in lines:
        source, place, kind = map(_unescape, line.split(b" ")[:3])
        names = {source, kind.removeprefix("fuse.")}
        mounts[Path(place)] = kind.startswith("fuse") and bool(names & _BUCKET_PROGRAMS)
    return mounts


def _unescape(field: bytes) -> str:
    """The table writes a space, a tab, a newline and a backslash in octal."""
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), field))
