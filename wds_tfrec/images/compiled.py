"""The compiled JPEG decoder and resize, where they were built."""

from __future__ import annotations

import importlib
import os
from types import ModuleType


def _load() -> ModuleType | None:
    if os.environ.get("WDS_TFREC_NO_NATIVE") == "1":
        return None
    try:
        return importlib.import_module("._jpeg", __package__)
    except ImportError:
        return None


jpeg = _load()


def active_paths() -> dict[str, str]:
    """What decodes and resizes pictures in this installation."""
    import imagecodecs
    import PIL

    # pillow-simd marks its releases with ".postN".
    pillow = f"{'pillow-simd' if '.post' in PIL.__version__ else 'Pillow'} {PIL.__version__}"
    png = f"{imagecodecs.png_version()} and ISA-L"
    return {"jpeg": jpeg.describe() if jpeg else pillow, "png": png, "other images": pillow}
