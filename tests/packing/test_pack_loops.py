"""The compiled loops of packing, against their twins and with arguments that fit nothing."""

import numpy as np
import pytest

from wds_tfrec.format import NATIVE
from wds_tfrec.packing import fallback, rows

pytestmark = pytest.mark.skipif(not NATIVE, reason="nothing is compiled")


def test_the_loops_are_compiled_where_the_core_is():
    assert rows.loops is not fallback


@pytest.mark.parametrize("keys", [1, 2, 3])
def test_best_fit_equals_its_twin(keys):
    generator = np.random.default_rng(keys)
    for count in 0, 1, *generator.integers(2, 300, 30):
        capacities = generator.integers(1, 40, keys)
        lengths = generator.integers(0, capacities // generator.integers(1, 4) + 1, (count, keys))
        found, expected = np.empty((2, count), np.int64)
        rows.loops.best_fit(lengths, capacities, found)
        fallback.best_fit(lengths, capacities, expected)
        assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("lengths", [[5], [-1], [1, 1]])
def test_best_fit_refuses(lengths):
    with pytest.raises(ValueError, match="fits no row"):
        rows.loops.best_fit(np.array(lengths), np.array([4]), np.empty(1, np.int64))


@pytest.mark.parametrize(
    "name, wrong",
    [
        *[("starts", starts) for starts in ([0, 4], [-1, 2], [0, 2**62], [0])],
        *[("lengths", lengths) for lengths in ([3, 3], [2, -1], [2])],
        *[("bounds", bounds) for bounds in ([0, 3], [0, -1], [0], [])],
        *[(name, place) for name in ("owners", "numbers") for place in ([1], [-1], [], [0, 0])],
        *[(name, [0] * 4) for name in ("values", "padding", "rows", "segments", "positions")],
    ],
)
def test_fill_rows_stays_within_its_arrays(name, wrong):
    lists = {"values": [1, 2, 3, 4, 5], "starts": [0, 2], "lengths": [2, 3], "bounds": [0, 2]}
    lists |= {"padding": [0] * 5, "owners": [0], "numbers": [0]}
    lists |= dict.fromkeys(["rows", "segments", "positions"], (0,) * 5)

    def fill(lists):
        arrays = [np.array(v, "int32" if k == "segments" else "int64") for k, v in lists.items()]
        rows.loops.fill_rows((tuple(arrays[:5]),), *arrays[5:])
        return arrays[-3].tolist()

    assert fill(lists) == [1, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="fit no rows"):
        fill(lists | {name: wrong})
