"""Picks the inner loops: the compiled ones, or their stand-ins in Python."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING

NATIVE = os.environ.get("WDS_TFREC_NO_NATIVE") != "1"

if TYPE_CHECKING:
    from . import _core as loops
else:
    try:
        if NATIVE:
            from . import _core as loops
    except ImportError:
        NATIVE = False
    if not NATIVE:
        from . import fallback as loops

        # Spawned workers import this anew; they inherit the mark, and so don't repeat the warning.
        if not os.environ.get("_WDS_TFREC_WARNED"):
            os.environ["_WDS_TFREC_WARNED"] = "1"
            warnings.warn(
                "wds_tfrec is running without its compiled core, so reading is many times slower. "
                "Install a C compiler and Python's headers, then reinstall wds_tfrec.",
                RuntimeWarning,
                stacklevel=2,
            )


def active_paths() -> dict[str, str]:
    return {
        "records": "compiled" if NATIVE else "Python (not compiled)",
        "crc32c": loops.CRC_CODE,
        "varints": loops.VARINT_CODE,
    }
