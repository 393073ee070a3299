import numpy as np

from .boxes import Framing

def describe() -> str: ...

# Fills a row of `out` and of `cuts` for each source, which is a JPEG or an array of pixels. Returns
# (row, None) for each that it declines, and stops after a (row, reason) for one that is damaged.
# `portable` turns off vector code, and `public` turns off scan.c.
def decode(
    sources: list[bytes] | list[np.ndarray],
    seeds: np.ndarray,
    out: np.ndarray,
    cuts: np.ndarray,
    framing: Framing,
    channels: int,
    lanczos: bool,
    max_pixels: float,
    /,
    *,
    portable: bool = ...,
    public: bool = ...,
) -> list[tuple[int, str | None]]: ...
