"""With no `features=`, batches are parsed as columns, and equal those of the general path."""

import random

import pytest
import webdataset as wds
import wire
from shards import plain

import wds_tfrec as wt
from wds_tfrec.features import make_parser
from wds_tfrec.format import NATIVE, Records

pytestmark = pytest.mark.skipif(not NATIVE, reason="only the compiled core has this path")


def record(number, lists=(), **changes):
    features = {
        "id": wire.ints(number),
        "ids": wire.ints(-number, 1 << 40, 3),
        "x": wire.floats(number / 4),
        "name": wire.texts(b"n%d" % number),
        **changes,
    }
    pairs = [pair for pair in features.items() if pair[1] is not None]
    return wire.example(dict(random.Random(number).sample(pairs, len(pairs))), lists)


ODD = {
    "none": record,
    "longer": lambda n: record(n, ids=wire.ints(1, 2, 3, 4)),
    "empty": lambda n: record(n, ids=wire.ints()),
    "another kind": lambda n: record(n, x=wire.ints(1)),
    "numbers for bytes": lambda n: record(n, name=wire.ints(1)),
    "several bytes": lambda n: record(n, name=wire.texts(b"a", b"b")),
    "extra scalar": lambda n: record(n, more=wire.ints(1)),
    "extra bytes": lambda n: record(n, more=wire.texts(b"a")),
    "feature list": lambda n: record(n, {"steps": [wire.ints(1)]}),
    "missing number": lambda n: record(n, x=None),
    "missing bytes": lambda n: record(n, name=None),
    "reserved name": lambda n: record(n, __key__=wire.ints(1)),
    "repeated keys": lambda n: record(99) + record(n),
    "no features": lambda n: b"",
    "no Example": lambda n: b"\xff",
}
CHAINS = [
    lambda d: d.batched(12),
    lambda d: d.batched(1),
    lambda d: d.to_tuple("id", "x", "__key__").batched(16, pad=True),
    lambda d: d.rename(n="id", keep=False).repeat(2).batched(25),
]


def outcome(dataset, threads):
    batches = []
    try:
        for batch in wt.Loader(dataset, num_threads=threads):
            batches.append(wire.plain(plain(batch)))
    except ValueError as error:
        return batches, type(error), getattr(error, "record", None)
    return batches


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("where", [[0], [14], range(12, 24)])
def test_an_odd_record_has_the_same_effect_on_both_paths(tmp_path, odd, where):
    payloads = [(ODD[odd] if n in where else record)(n) for n in range(40)]
    (tmp_path / "f").write_bytes(wire.shard(payloads))
    for handler, threads in (wds.reraise_exception, 1), (wds.ignore_and_continue, 3):
        head = wt.TFRecordDataset(tmp_path / "f", handler=handler)
        for chain in CHAINS:
            assert "fast path: yes" in repr(chain(head))
            assert outcome(chain(head), threads) == outcome(chain(head.map(lambda s: s)), 1)


def test_like_records_become_arrays():
    columns = make_parser(None).columns(Records.of([record(n) for n in range(20)]), None)
    assert plain(columns) == {
        "id": ("int64", [[n] for n in range(20)]),
        "ids": ("int64", [[-n, 1 << 40, 3] for n in range(20)]),
        "x": ("float32", [[n / 4] for n in range(20)]),
        "name": [b"n%d" % n for n in range(20)],
    }


@pytest.mark.parametrize("workers", [0, 1])
def test_the_steps_of_a_feature_list_arrive_as_tensors(tmp_path, workers):
    (tmp_path / "f").write_bytes(wire.shard([record(0, {"steps": [wire.ints(1, 2)]})]))
    [batch] = wt.Loader(wt.TFRecordDataset(tmp_path / "f").batched(1), num_workers=workers)
    assert plain(batch["steps"][0][0]) == ("torch.int64", [1, 2])


@pytest.mark.parametrize("chain", [lambda d: d, lambda d: d.map(dict)], ids=["fast", "general"])
def test_keys_are_sorted_however_they_are_stored(tmp_path, chain):
    (tmp_path / "f").write_bytes(wire.shard(map(record, range(40))))
    orders = {tuple(batch) for batch in chain(wt.TFRecordDataset(tmp_path / "f")).batched(2)}
    assert orders == {("id", "ids", "name", "x", "__url__", "__key__")}


def test_a_missing_key_names_the_record(tmp_path):
    (tmp_path / "f").write_bytes(wire.shard([record(0), record(1, x=None)]))
    with pytest.raises(ValueError, match="'x'") as caught:
        list(wt.TFRecordDataset(tmp_path / "f").to_tuple("x").batched(1))
    assert "record 1" in caught.value.__notes__[0]


def test_changing_the_padding_leaves_the_real_rows(tmp_path):
    (tmp_path / "f").write_bytes(wire.shard([record(0, {"steps": [wire.ints(1)]})]))
    [batch] = wt.Loader(wt.TFRecordDataset(tmp_path / "f").batched(3, pad=True))
    for [step] in batch["steps"]:
        step += 1
    assert [step.item() for [step] in batch["steps"]] == [2, 2, 2]
