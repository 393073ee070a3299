"""Which pass over the data a stage is opened for."""

from __future__ import annotations

from typing import NamedTuple

# In the pass number of a row that was read to stand in for another.
STAND_IN = 1 << 38


class Pass(NamedTuple):
    """The default is the whole epoch, wherever the plan can tell how many items that takes."""

    number: int = 0
    is_spare: bool = False  # its rows only fill a quota, and count as repeats
    stand_in: int | None = None  # if given, it goes over all data from the place that this seeds
    source: int | None = None  # if given too, a mix gives only a few items, all of this source
    group: int = 0  # of those stand-ins, where the items fall into groups
