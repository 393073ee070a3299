"""Tells a library's code from the user's, and names the release of a library."""

from __future__ import annotations

import hashlib
import importlib.util
import sys
import sysconfig
from functools import cache
from pathlib import Path

OUR_PACKAGE = __name__.partition(".")[0]


def release_of(module: object) -> str | None:
    """What changes with the code of the module's package, or None if that is the user's."""
    return _release(module.partition(".")[0]) if isinstance(module, str) else None


@cache
def _release(package: str) -> str | None:
    if package == OUR_PACKAGE:
        return str(sys.modules[package].__version__)
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # as for `__main__`
        return None
    if spec is None:
        return None
    files = [spec.origin] if spec.origin and spec.has_location else []
    folders = {Path(place).parent.resolve() for place in spec.submodule_search_locations or files}
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    if package in sys.stdlib_module_names and all(f.is_relative_to(standard) for f in folders):
        return sys.implementation.cache_tag
    listings = [_installed_files(folder, package) for folder in folders]
    if not (listings and all(listings)):
        return None
    return hashlib.sha256(b"\n".join(sorted(b"\n".join(each) for each in listings))).hexdigest()


def _installed_files(folder: Path, package: str) -> list[bytes]:
    """Their names and hashes. A version would not do: people install new code under an old one."""
    starts = f"{package}/".encode(), f"{package}.".encode()
    return sorted(
        line
        for record in folder.glob("*.dist-info/RECORD")
        for line in record.read_bytes().splitlines()
        if line.startswith(starts) and b".pyc," not in line
    )
