"""Seeds, derived by hashing so that neighbouring epochs, ranks and records share nothing."""

from __future__ import annotations

import hashlib

import numpy as np

from ..format.core import NATIVE, loops


def derive(*parts: object) -> int:
    """A 64-bit seed from plain ints, strings, bytes and tuples of them."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def digest_of(numbers: np.ndarray) -> str:
    return hashlib.blake2b(numbers.astype("<i8").tobytes(), digest_size=8).hexdigest()


def permutation(seed: int, size: int) -> np.ndarray:
    # NumPy keeps the streams of RandomState and PCG64 fixed for good, but not that of Generator.
    bits = np.random.PCG64(seed)
    if NATIVE:  # the same, several times faster
        return loops.permutation(bits.capsule, size)
    return np.random.RandomState(bits).permutation(size)


def record_seeds(seed: int | np.ndarray, shards: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return _mix(_mix(shards.astype(np.uint64) ^ np.uint64(seed)) ^ numbers.astype(np.uint64))


def _mix(values: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
