"""gather at a size that can't be run here, through a backend that simulates the other ranks."""

import tracemalloc

import numpy as np
import torch
from process_groups import simulated_ranks

from wds_tfrec.backends.collectives import gather_words

RANKS = 512


def test_one_long_list_among_hundreds_of_ranks_takes_bounded_memory():
    words = np.arange(300_000, dtype=np.int32)

    def row_of(own, rank):
        """Each of the others has one word, which is its rank."""
        row = torch.zeros_like(own)
        row[0, 0] = 1 if len(sent) == 1 else rank
        return row

    with simulated_ranks(RANKS, "cpu", row_of) as sent:
        tracemalloc.start()  # it sees NumPy's arrays, and `sent` shows the size of torch's
        parts = gather_words(words)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert np.array_equal(parts[0], words)
    assert [part.tolist() for part in parts[1:]] == [[rank] for rank in range(1, RANKS)]
    assert max(row.nbytes for row in sent) * RANKS <= 16 << 20
    assert peak < 3 * words.nbytes
    assert len({row.shape for row in sent}) == 2  # XLA compiles once for each
