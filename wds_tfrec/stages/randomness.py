"""The global generators that users' functions draw from. Only a worker's are ever touched."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import get_worker_info


def seed_globals(seed: int) -> None:
    if get_worker_info():
        # All three are Mersenne Twisters, and must not give the same numbers.
        random.seed(seed)
        np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
        torch.default_generator.manual_seed(seed)


def snapshot() -> bytes | None:
    if not get_worker_info():
        return None
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


@contextmanager
def seeded_aside(seed: int) -> Iterator[None]:
    """Seeds the generators for a while, and then puts them back as they were."""
    before = snapshot()
    seed_globals(seed)
    try:
        yield
    finally:
        if before:
            of_python, of_numpy, of_torch = pickle.loads(before)
            random.setstate(of_python)
            np.random.set_state(of_numpy)
            torch.set_rng_state(torch.from_numpy(of_torch))
