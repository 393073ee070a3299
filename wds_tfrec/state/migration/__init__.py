"""The only code that knows states of versions 1 and 2, and the orders that they rest on.

Such a state finishes its epoch, and any pass that the next epoch would have gone on with:

    on its own layout   the epoch is replayed in the old order                        replay.py
    on another one      what remains is named, and the new plan deals it out first    arrears.py

The rest of a pass goes the second way too, as does an epoch without end wherever it can. The other
files are the old planner, cut down to what these need. Stored states fix all their results.
"""

from .loading import load, load_replayed
from .planner import planner_of

__all__ = ["load", "load_replayed", "planner_of"]
