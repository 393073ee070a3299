"""Holds a whole cached copy against its source, once for each dataset."""

from __future__ import annotations

import contextlib
import io
import os
import warnings

from .cache import Entry, Note
from .downloads import Download, first_byte
from .links import Link
from .remote_streams import RemoteStream

_COMPARED_BYTES = 4 << 10


async def may_serve(entry: Entry, link: Link) -> bool:
    """A stale copy is removed, where the folder allows that."""
    cache, path = entry.cache, entry.whole_path
    if path in cache.stale or not os.access(path, os.R_OK):
        return False
    if entry.is_settled:
        return True
    note = cache.read_note(path)  # it tells what the dataset's other processes have found out
    if not note or note.checked < cache.created:
        try:
            source = await first_byte(link)
            if not await link.traffic.on_disk(_is_current, entry, note, link, source):
                entry.remove()
                if not os.access(cache.folder, os.W_OK):
                    cache.stale.add(path)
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
    cache.settled.add(path)
    return True


def _is_current(entry: Entry, note: Note | None, link: Link, source: Download) -> bool:
    version = source.tag
    with contextlib.suppress(FileNotFoundError), io.FileIO(entry.whole_path) as copy:
        size = os.fstat(copy.fileno()).st_size
        if source.is_plain and source.has_size and source.size != size:
            return False
        if note and note.version and version:
            is_current = note.version == version.hex()
        else:
            is_current = _has_the_same_ends(copy, size, link)
        if is_current:
            entry.cache.write_note(entry.whole_path, version)
        return is_current
    return False  # another process has removed it


def _has_the_same_ends(copy: io.FileIO, size: int, link: Link) -> bool:
    """For a server that names no version, and for a copy of a release that noted none."""
    for start in {0, max(size - _COMPARED_BYTES, 0)}:
        # At the end, a byte more shows whether the source has grown.
        count = _COMPARED_BYTES + 1
        with io.BufferedReader(RemoteStream(link, start, start + count, 1 << 20), count) as stream:
            if stream.read(count) != os.pread(copy.fileno(), count, start):
                return False
    return True
