"""Classes of the main script come back from workers as themselves. It takes a shard's path."""

import dataclasses
import enum
import sys
from typing import Any, NamedTuple

import pytest
from shards import ID
from torch.utils.data import DataLoader

import wds_tfrec as wt


class Side(enum.Enum):
    LEFT = 1


class Pair(NamedTuple):
    id: Any
    side: Side


class Settings:
    shift = 0


class RefusedError(Exception):
    pass


if __name__ == "__main__":

    @dataclasses.dataclass
    class Guarded:
        pair: Pair

    def wrapped(sample):
        if sample["id"] == 1:
            raise RefusedError
        return Guarded(Pair(int(sample["id"]) + Settings.shift, Side.LEFT))

    Settings.shift = 10
    chain = wt.TFRecordDataset(sys.argv[1], features=ID).map(wrapped)
    indexed = wt.IndexedDataset(sys.argv[1], features=ID, transform=wrapped)
    for loader in (
        wt.Loader(chain, num_workers=1, multiprocessing_context="fork"),
        wt.Loader(chain, num_workers=1, multiprocessing_context="spawn"),
        DataLoader(indexed, None, num_workers=1, multiprocessing_context="spawn", timeout=100),
    ):
        items = iter(loader)
        assert next(items) == Guarded(Pair(10, Side.LEFT))
        with pytest.raises(RefusedError):
            next(items)
