"""Usage: store_buckets.py. Stores the counts and states of bucketed jobs in tests/data/formats.

Once a release has written such files, keep them as they are.
"""

import json
import os

from legs import run_legs
from shards import steps
from small_jobs import BEFORE, records
from stored_jobs import FORMATS

COUNTS, STATES = "length-counts-1.json", "bucketed-states-3.json"
AFTER = [(2, 1), (1, None)]  # the ranks and steps, up to the end of the epoch


def length_of(sample):
    return int(sample["id"]) * 7 % 11


def samples(**place):
    return records(**place).bucketed(length_of, [2, 7, 9], overflow="drop", counts=COUNTS)


CHAINS = {
    "one pass": lambda **place: samples(**place).shuffle(20).batched([3, 2, 1], pad=True),
    "short epochs": lambda **place: (
        samples(**place).shuffle(20).batched([3, 2, 1], partial=False).with_epoch(6)
    ),
}

if __name__ == "__main__":
    os.chdir(FORMATS)
    stored = {}
    for name, make in CHAINS.items():
        before, state = run_legs(make, BEFORE)
        after = run_legs(make, AFTER, state)[0]
        stored[name] = {"before": steps(before), "state": state, "after": steps(after)}
    (FORMATS / STATES).write_text(json.dumps(stored) + "\n")
