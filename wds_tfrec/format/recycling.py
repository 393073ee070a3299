"""Arrays of a few megabytes, in memory that is used again once nothing refers to them.

When threads take turns with blocks of this size, malloc keeps handing them back to the system,
and the page faults then cost more than the parsing.
"""

from __future__ import annotations

import math
import weakref
from collections import deque

import numpy as np

SMALLEST, LARGEST = 512 << 10, 16 << 20

# By size, which is a power of two. Each keeps at most LARGEST * 2 bytes, or 8 blocks.
_spare = {
    1 << bits: deque[np.ndarray](maxlen=min(2 * LARGEST >> bits, 8))
    for bits in range(SMALLEST.bit_length() - 1, LARGEST.bit_length())
}


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count = math.prod(shape)
    if not SMALLEST <= (nbytes := count * dtype.itemsize) <= LARGEST or dtype.hasobject:
        return np.empty(shape, dtype)
    size = 1 << (nbytes - 1).bit_length()
    try:
        block = _spare[size].pop()
    except IndexError:
        block = np.empty(size, np.uint8)
    # The memoryview makes this array, and not the block, the base that every view keeps alive.
    lease = np.frombuffer(block.data, dtype, count)
    weakref.finalize(lease, _spare[size].append, block).atexit = False
    return lease.reshape(shape)
