"""Holds a whole cached copy against its source, once for each dataset."""

from __future__ import annotations

import io
import os
import warnings
from typing import TYPE_CHECKING

from .cache import Entry, Note, version_digest

if TYPE_CHECKING:
    from .downloads import Download
    from .remote import Remote

_COMPARED_BYTES = 4 << 10


class Freshness:
    """What one process has found out. The notes in the cache tell the dataset's other processes."""

    def __init__(self) -> None:
        self._settled: set[str] = set()
        self._is_offline = False

    def may_serve(self, entry: Entry, remote: Remote) -> bool:
        """A stale copy is removed, where the folder allows that."""
        path = entry.whole_path
        if path in self._settled or self._is_offline:
            return True
        if not os.access(path, os.R_OK):
            return False
        note = entry.read_note()
        if not note or note.checked < entry.cache.created:
            try:
                if not _is_current(entry, note, remote):
                    entry.remove()
                    return False
            except OSError as error:
                # As on a node without a network, whose cache was filled from elsewhere. Waiting
                # out the retries for each shard would stall it.
                self._is_offline = not isinstance(error, (FileNotFoundError, PermissionError))
                warnings.warn(
                    f"Copies in {entry.cache.folder} are used unchecked, since their source can't "
                    f"be asked ({type(error).__name__}). If it has changed, empty that folder.",
                    stacklevel=1,
                )
        self._settled.add(path)
        return True


def _is_current(entry: Entry, note: Note | None, remote: Remote) -> bool:
    source = remote.probe()
    version = version_digest(source.version)
    if note and note.version and version:
        is_current = note.version == version.hex()
    else:
        with io.FileIO(entry.whole_path) as copy:
            is_current = _looks_the_same(copy, remote, source)
    if is_current:
        entry.write_note(version)
    return is_current


def _looks_the_same(copy: io.FileIO, remote: Remote, source: Download) -> bool:
    """For a server that names no version, and for a copy of a release that noted none."""
    size = os.fstat(copy.fileno()).st_size
    if source.encoding in ("", "identity") and source.has_size and source.size != size:
        return False
    for start in {0, max(size - _COMPARED_BYTES, 0)}:
        # At the end, a byte more shows whether the source has grown.
        count = _COMPARED_BYTES + 1
        with io.BufferedReader(remote.open(start, start + count, None), count) as stream:
            if stream.read(count) != os.pread(copy.fileno(), count, start):
                return False
    return True
