"""The compiled work on tables of records and extents, against its twin and under bad arguments."""

import gc
import random
import weakref

import numpy as np
import pytest
import wire

from wds_tfrec.format import NATIVE, Records, extents, fallback
from wds_tfrec.format.core import loops
from wds_tfrec.format.records import CHUNK, LEAD, SIZE, START, new_chunk
from wds_tfrec.plan.seeds import permutation

compiled = pytest.mark.skipif(not NATIVE, reason="there is no compiled core")


def framed(payloads):
    data = b"".join(map(wire.frame, payloads))
    chunk = new_chunk(len(data))
    chunk[LEAD:] = np.frombuffer(data, np.uint8)
    extent = np.zeros((1, extents.WIDTH), np.int64)
    extent[0, [extents.COUNT, extents.START, extents.GOT]] = len(payloads), LEAD, len(data)
    return extents.framed(extent, chunk, 1 << 30, True)


@pytest.mark.parametrize("size", [0, 1, 2, 3, 64, 65, 1000, 40_000])
def test_a_permutation_is_that_of_numpy(size):
    for seed in 0, 7, 2**64 - 1:
        expected = np.random.RandomState(np.random.PCG64(seed)).permutation(size)
        assert permutation(seed, size).tolist() == expected.tolist()


@compiled
def test_origins_are_those_of_the_twin():
    table = np.random.default_rng(0).integers(0, 1 << 62, (50, 6))
    for seed in 0, 5, 2**63, 2**64 - 1:
        arguments = table, 1 << 37, 3, seed
        assert loops.origins(*arguments).tolist() == fallback.origins(*arguments).tolist()


def test_a_chunk_is_freed_once_no_row_lies_in_it():
    first, second = framed([b"a", b"b"]), framed([b"c", b"d"])
    chunks = [weakref.ref(each.chunks[0]) for each in (first, second)]
    rest = Records.concat([first, second]).take(np.array([3, 2]))
    del first, second
    gc.collect()
    assert [chunk() is not None for chunk in chunks] == [False, True]
    assert list(rest) == [b"d", b"c"]


@pytest.mark.parametrize("size", [10, 40_000])
def test_a_few_records_leave_their_chunk(size):
    payloads = [random.Random(n).randbytes(size) for n in range(20)]
    whole = framed(payloads)
    few = whole.take(np.array([7, 3])).compacted()
    assert list(few) == [payloads[7], payloads[3]]
    assert few.places().tolist() == whole.places()[[7, 3]].tolist()
    assert few.held_bytes == 2 * size


@compiled
@pytest.mark.parametrize(
    ("column", "value"),
    [(SIZE, 1000), (SIZE, -1), (START, 1000), (START, -1), (START, 3), (CHUNK, 1), (CHUNK, -1)],
)
def test_a_row_outside_its_chunk_is_refused(column, value):
    records = framed([b"abc", b"de"])
    records.table[1, column] = value
    with pytest.raises(ValueError, match="outside its chunk"):
        loops.payloads(records)


@compiled
@pytest.mark.parametrize("column", [extents.START, extents.GOT, extents.SKIP, extents.COUNT])
@pytest.mark.parametrize("value", [-1, 1 << 62])
def test_an_extent_outside_its_chunk_is_refused(column, value):
    extent = np.zeros((1, extents.WIDTH), np.int64)
    extent[0, column] = value
    with pytest.raises(ValueError, match="out of range"):
        loops.frame_extents(extent, bytes(100), np.empty((4, 6), np.int64), 100, True)
