"""The names that a pattern such as "train-%05d" gives to shards."""

from __future__ import annotations

import glob
import os
import re

from ..storage import local_path
from ..storage.globs import local_matches

_NUMBERED = re.compile(r"((?:[^%]|%%)*)%[-+ 0-9.]*[dius]((?:[^%]|%%)*)")


class ShardNames:
    def __init__(self, pattern: str) -> None:
        if not (parts := _NUMBERED.fullmatch(pattern)):
            raise ValueError(
                f"the pattern needs one place for a number, like %05d; got {pattern!r}"
            )
        self.pattern = pattern
        self.start, self._end = parts[1].replace("%%", "%"), parts[2].replace("%%", "%")

    def __getitem__(self, number: int) -> str:
        return self.pattern % number

    def existing(self) -> list[str]:
        """The files with this name and any number, however it is padded."""
        folder, start = os.path.split(self.start)
        found = local_matches(folder, f"{glob.escape(start)}*{glob.escape(self._end)}")
        return sorted(path for path in found if self._number(path) is not None)

    def gives(self, path: str) -> bool:
        number = self._number(path)
        return number is not None and os.path.normpath(self[number]) == os.path.normpath(path)

    def _number(self, path: str) -> int | None:
        start, _, end = os.path.normpath(f"{self.start}\0{self._end}").partition("\0")
        middle = os.path.normpath(path).removeprefix(start).removesuffix(end)
        return int(middle) if middle.strip().removeprefix("+").isdecimal() else None


def writable_path(path: str | os.PathLike[str]) -> str:
    if (local := local_path(os.fspath(path))) is None:
        raise ValueError("writers take local paths, not URLs; write the shards, then upload them")
    return local
