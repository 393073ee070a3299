"""The last release of wds_tfrec, built from git's history, as a peer of today's code."""

from __future__ import annotations

import functools
import shutil
import subprocess
import sys
from pathlib import Path

from workloads import CACHE, RELEASE

COMMIT = "e1029f053fd6a1c0629d799f7e721a4cec29096c"
FOLDER = CACHE / "releases" / sys.implementation.cache_tag / COMMIT
NOTE = f"The release is left out, since this checkout's git history lacks commit {COMMIT[:7]}."

_ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def release_if_present() -> list[str]:
    """Its name as a loader, once it is built. Empty where the history lacks it."""
    if not FOLDER.exists():
        try:
            command = ["git", "-C", str(_ROOT), "archive", COMMIT]
            archive = subprocess.run(command, capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError):
            return []
        _build(archive)
    return [RELEASE]


def _build(archive: bytes) -> None:
    print(f"building {FOLDER}", file=sys.stderr)
    unfinished = FOLDER.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", unfinished], input=archive, check=True)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, cwd=unfinished, check=True, stdout=2)
    # Its extensions are optional, and a release that fell back on Python would be a weak peer.
    for sources in unfinished.glob("wds_tfrec/*/native"):
        if not any(sources.parent.glob("*.so")):
            raise SystemExit(f"{sources} did not compile. Is libjpeg-dev installed?")
    unfinished.rename(FOLDER)


def check_imported(loader: str) -> None:
    """Both versions have one name, so make sure that a runner has the one it is measuring."""
    import wds_tfrec

    if Path(wds_tfrec.__file__).is_relative_to(FOLDER) != (loader == RELEASE):
        raise SystemExit(f"{loader} was imported from {wds_tfrec.__file__}")
