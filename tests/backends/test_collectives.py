"""gather, through a backend that simulates the other ranks."""

import tracemalloc

import numpy as np
import pytest
import torch
from process_groups import simulated_ranks

import wds_tfrec as wt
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


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
def test_a_tensor_gives_a_tensor_with_the_real_rows_of_all_ranks(dtype):
    rows = torch.arange(6).reshape(2, 3).to(dtype).T
    with simulated_ranks(2, "cpu", lambda own, rank: own):
        found = wt.gather(rows, mask=torch.tensor([True, False, True]))
        nothing = wt.gather(rows, mask=[False] * 3)
    assert found.dtype == dtype and torch.equal(found, rows[[0, 2, 0, 2]])
    assert nothing.shape == (0, 2)


def test_a_mask_chooses_among_any_rows():
    assert wt.gather(["a", "b", "c"], mask=np.array([True, True, False])) == ["a", "b"]


def test_what_has_no_rows_or_does_not_fit_the_mask_is_refused():
    with pytest.raises(ValueError, match="has no axis"):
        wt.gather(torch.tensor(1))
    with pytest.raises(ValueError, match=r"2 rows, and a mask of \(3,\)"):
        wt.gather(["a", "b"], mask=[True] * 3)
