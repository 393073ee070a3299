"""Over all ranks, `stats()` counts once whatever `pack` leaves out."""

import json
from collections import Counter

import numpy as np
import pytest
import webdataset as wds

import wds_tfrec as wt

# Overlong documents among others, as a whole shard, and as the end of a shard.
LENGTHS = [[4, 40, 0, 9] * 600, [40] * 200, [4] * 3000 + [40] * 300, [40] * 5]
OVERLONG, EMPTY = 600 + 200 + 300 + 5, 600
EXPECTED = {
    "error": {"skips": OVERLONG},
    "drop": {"dropped_documents": OVERLONG},
    "truncate": {"truncated_documents": OVERLONG, "truncated_tokens": OVERLONG * 24},
}
NAMES = "empty_documents", *(name for each in EXPECTED.values() for name in each)


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for shard, lengths in enumerate(LENGTHS):
        with wt.TFRecordWriter(folder / f"part-{shard}") as writer:
            for length in lengths:
                writer.write({"x": np.ones(length, int)})
    return f"{folder}/part-*"


def documents(urls, **options):
    options = {"handler": wds.ignore_and_continue, "max_skips": OVERLONG, **options}
    return wt.TFRecordDataset(urls, features={"x": wt.Feature("int32", (-1,))}, **options)


def counted_by(*loaders):
    totals = Counter()
    for loader in loaders:
        list(loader)
        totals += {name: loader.stats()[name] for name in NAMES}
    return totals


@pytest.mark.parametrize("overflow", EXPECTED)
@pytest.mark.parametrize(("ranks", "workers", "buffer"), [(1, 0, 0), (1, 0, 100), (3, 2, 100)])
def test_counted_rows(urls, overflow, ranks, workers, buffer):
    def loader(rank):
        rows = documents(urls, rank=rank, world_size=ranks).pack({"x": 16}, overflow=overflow)
        return wt.Loader(rows.shuffle(buffer).batched(4, pad=True), num_workers=workers)

    assert counted_by(*map(loader, range(ranks))) == {
        **EXPECTED[overflow],
        "empty_documents": EMPTY,
    }


@pytest.mark.parametrize("overflow", EXPECTED)
def test_rows_without_counts(urls, overflow):
    rows = documents(urls).map(dict).pack({"x": 16}, overflow=overflow)
    assert counted_by(wt.Loader(rows)) == {**EXPECTED[overflow], "empty_documents": EMPTY}


def test_dropping_needs_no_handler_and_a_file_of_counts_keeps_the_numbers(urls, tmp_path):
    def rows():
        strict = documents(urls, handler=wds.reraise_exception)
        return strict.map(dict).pack({"x": 16}, overflow="drop").counted(tmp_path / "counts")

    rows()
    assert counted_by(wt.Loader(rows()))["dropped_documents"] == OVERLONG
    content = json.loads((tmp_path / "counts").read_text())
    content["shards"][1]["left_out"] = {"skips": "many"}
    (tmp_path / "counts").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="is damaged"):
        rows()
