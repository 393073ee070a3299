"""Names a torch_xla that can't work here, before it fails in a way that names nothing."""

from __future__ import annotations

import re
import sys
from importlib import metadata

import torch

_OLDEST_XLA = (2, 6)  # the first with ParallelLoader.send_cpu_data_to_device


def check_torch_xla() -> None:
    """Raises ValueError if it is too old, or was built for another release of torch."""
    imported = sys.modules.get("torch_xla")
    try:
        version = imported.__version__ if imported else metadata.version("torch_xla")
    except metadata.PackageNotFoundError:
        raise ValueError("An XLA device needs torch_xla, the extra wds_tfrec[xla].") from None
    release = _release(version)
    if release < _OLDEST_XLA:
        raise ValueError(
            f"wds_tfrec needs torch_xla 2.6 or later, and this is {version}. Install the pair that "
            "it is tested with: pip install 'torch~=2.9.0' 'torch_xla~=2.9.0'"
        )
    # One that is imported already has shown that it loads, as a build from source may.
    if not imported and release != _release(torch.__version__):
        wanted = "{}.{}".format(*release)
        raise ValueError(
            f"torch_xla {version} works only with torch {wanted}, and this is torch "
            f"{torch.__version__}. Install the pair: pip install 'torch~={wanted}.0'"
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
