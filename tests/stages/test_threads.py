"""The pool that runs work ahead."""

import weakref
from contextlib import closing

import numpy as np
import pytest
from processes import eventually

from wds_tfrec.stages.threads import Pool


@pytest.mark.parametrize("way", ["map", "ahead"])
def test_a_stream_that_is_left_early_keeps_nothing(way):
    made = []

    def noted(block):
        made.append(weakref.ref(copy := block.copy()))
        return copy

    with closing(Pool(4, 2)) as pool:
        blocks = (np.zeros(4) for _ in range(100))
        if way == "map":
            stream = pool.map(noted, blocks)
        else:
            stream = pool.ahead(map(noted, blocks), lambda: True)
        next(stream)
        eventually(lambda: len(made) > 1)
        stream.close()
        eventually(lambda: not any(each() is not None for each in made))
