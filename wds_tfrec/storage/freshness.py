"""Holds a whole cached copy against its source, once for each dataset."""

from __future__ import annotations

import io
import os
import warnings

from .cache import Entry, Note, version_digest
from .downloads import Download, first_byte
from .links import Link
from .remote_streams import RemoteStream

_COMPARED_BYTES = 4 << 10


async def may_serve(entry: Entry, link: Link) -> bool:
    """A stale copy is removed, where the folder allows that."""
    cache = entry.cache
    if not os.access(entry.whole_path, os.R_OK):
        return False
    if entry.is_settled:
        return True
    note = entry.read_note()  # it tells what the dataset's other processes have found out
    if not note or note.checked < cache.created:
        try:
            source = await first_byte(link)
            if not await link.traffic.on_disk(_is_current, entry, note, link, source):
                entry.remove()
                return False
        except OSError as error:
            # As on a node without a network, whose cache was filled from elsewhere. Waiting
            # out the retries for each shard would stall it.
            cache.is_offline = not isinstance(error, (FileNotFoundError, PermissionError))
            warnings.warn(
                f"Copies in {cache.folder} are used unchecked, since their source can't "
                f"be asked ({type(error).__name__}). If it has changed, empty that folder.",
                stacklevel=1,
            )
    cache.settled.add(entry.whole_path)
    return True


def _is_current(entry: Entry, note: Note | None, link: Link, source: Download) -> bool:
    version = version_digest(source.version)
    with io.FileIO(entry.whole_path) as copy:
        size = os.fstat(copy.fileno()).st_size
        if source.is_plain and source.has_size and source.size != size:
            return False
        if note and note.version and version:
            is_current = note.version == version.hex()
        else:
            is_current = _has_the_same_ends(copy, size, link)
    if is_current:
        entry.write_note(version)
    return is_current


def _has_the_same_ends(copy: io.FileIO, size: int, link: Link) -> bool:
    """For a server that names no version, and for a copy of a release that noted none."""
    for start in {0, max(size - _COMPARED_BYTES, 0)}:
        # At the end, a byte more shows whether the source has grown.
        count = _COMPARED_BYTES + 1
        with io.BufferedReader(RemoteStream(link, start, start + count, 1 << 20), count) as stream:
            if stream.read(count) != os.pread(copy.fileno(), count, start):
                return False
    return True
