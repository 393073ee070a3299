"""Who may read a file, so that what is made from it is no more readable."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Iterable
from typing import NamedTuple

from .urls import local_path

_ACL = "system.posix_acl_access"


class Access(NamedTuple):
    mode: int
    group: int | None = None  # whom the group's bits are meant for
    acl: bytes | None = None
    is_limit: bool = False  # whether the umask applies on top

    @classmethod
    def of(cls, path: str) -> Access:
        found, acl = os.stat(path), None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                acl = os.getxattr(path, _ACL)
        return cls(found.st_mode & 0o777, found.st_gid, acl)

    @classmethod
    def of_replaced(cls, paths: Iterable[str]) -> Access | None:
        """For what takes the place of these files; None if none exists."""
        found = {cls.of(path) for path in paths if os.path.exists(path)}
        return _strictest(found) if found else None

    @classmethod
    def of_sources(cls, urls: Iterable[str]) -> Access:
        """For a copy of these shards. A store or a command doesn't tell, and so is private."""
        paths = [local_path(url) or "" for url in urls]
        common = _strictest({cls.of(path) if os.path.isfile(path) else PRIVATE for path in paths})
        return common._replace(mode=common.mode & 0o066 | 0o600, is_limit=True)

    def within(self, other: Access | None) -> Access:
        return _strictest({self, other or self})._replace(is_limit=self.is_limit)

    def give_to(self, file: int, usual_mode: int) -> None:
        """`usual_mode` is the one that a new file gets in this folder."""
        mode = self.mode & usual_mode if self.is_limit else self.mode
        try:
            if self.group not in (None, os.fstat(file).st_gid):
                os.fchown(file, -1, self.group)
            if sys.platform == "linux" and self.acl:
                os.setxattr(file, _ACL, self.acl)
            elif sys.platform == "linux":
                with contextlib.suppress(OSError):  # one that came from the folder
                    os.removexattr(file, _ACL)
        except OSError:
            mode = _for_any_group(self._replace(mode=mode))
        with contextlib.suppress(OSError):  # as on FAT and in mounted buckets, which have no modes
            os.fchmod(file, mode)


PRIVATE = Access(0o600)


def _strictest(found: set[Access]) -> Access:
    audiences = {(each.group, each.acl) for each in found}
    mode = 0o777
    for each in found:
        mode &= each.mode if len(audiences) == 1 else _for_any_group(each)
    return Access(mode, *audiences.pop()) if len(audiences) == 1 else Access(mode)


def _for_any_group(access: Access) -> int:
    """The mode that lets in nobody new, whichever group the file gets."""
    everyone = 0 if access.acl else access.mode & access.mode >> 3 & stat.S_IRWXO
    return access.mode & stat.S_IRWXU | everyone << 3 | everyone
