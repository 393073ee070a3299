"""A batch's dtypes and order of keys don't depend on which sources it holds."""

from itertools import islice

import numpy as np
import pytest
import torch

import wds_tfrec as wt

pytestmark = pytest.mark.usefixtures("no_other_warnings")


@pytest.fixture
def source(tmp_path):
    with wt.TFRecordWriter(tmp_path / "shard") as writer:
        for number in range(16):
            writer.write({"a": [number, 0.5], "b": number})

    def source(dtype="float32", keys="ab", **options):
        features = {"a": wt.Feature(dtype, 2), "b": wt.Feature("int64")}
        features = {key: features[key] for key in keys}
        return wt.TFRecordDataset(tmp_path / "shard", features=features, **options)

    return source


def nested(sample):
    return {"audio": {key: value for key, value in sample.items() if key in "ab"}}


SHAPES = {
    "a": lambda d: d,
    "audio/a": lambda d: d.map(nested),
    "item 0": lambda d: d.to_tuple("a"),
    "steps/a": lambda d: d.map(lambda s: {"steps": [{"a": s["a"]}]}),
}


@pytest.mark.parametrize("key", SHAPES)
@pytest.mark.parametrize("size", [1, 4, 32])
@pytest.mark.parametrize("dtypes", [("float32", "float64"), ("float64", "float32")])
def test_another_dtype_is_refused_at_any_depth(source, key, size, dtypes):
    words = f"sources 0 and 1.*'{key}' is {dtypes[0]} in one and {dtypes[1]} in the other"
    before = wt.mix([SHAPES[key](source(dtype)) for dtype in dtypes], [7, 1])
    after = SHAPES[key](wt.mix([source(dtype) for dtype in dtypes], [7, 1]).map(dict))
    for mixed in before, after:
        with pytest.raises(ValueError, match=words):
            list(mixed.batched(size))


def test_python_numbers_have_the_dtype_that_they_are_batched_to(source):
    mixed = wt.mix([source().map_dict(b=int), source().map_dict(b=float)])
    with pytest.raises(ValueError, match="'b' is int64 in one and float64"):
        list(mixed.batched(8))


def test_a_rank_that_gets_only_one_source_refuses_too(source):
    refusals = []
    for rank in range(2):
        sources = [source(dtype, rank=rank, world_size=2) for dtype in ("float32", "float64")]
        try:
            assert next(iter(wt.mix(sources).batched(1)))["a"].dtype == torch.float32
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) == 1 and "float64" in refusals[0]


def test_a_stage_that_hides_the_sources_does_not_hide_their_dtypes(source):
    mixed = wt.mix([source(), source("float64")]).compose(lambda s: ({"a": x["a"]} for x in s))
    with pytest.raises(ValueError, match="batches of this mix differ: 'a' is float"):
        list(mixed.batched(1))


def test_a_nested_key_that_one_source_lacks_is_refused(source):
    with pytest.raises(ValueError, match=r"only one has \['audio/b'\]"):
        list(wt.mix([source(), source(keys="a")]).map(nested).batched(1))


@pytest.mark.parametrize(
    "chain",
    [
        lambda m: m.map_dict(a=np.float32).batched(4),
        lambda m: m.rename(a="b", keep=False).batched(4),
        lambda m: m.select(lambda s: s["__source__"] == 1).batched(4),
        lambda m: m.batched(4, lambda rows: {"a": np.float32([row["a"] for row in rows])}),
    ],
)
def test_a_difference_that_never_reaches_a_batch_is_none(source, chain):
    batches = list(chain(wt.mix([source(), source("float64")])))
    assert len({batch["a"].dtype for batch in batches}) == 1


def test_arrays_and_tensors_of_one_dtype_are_batched_together(source):
    mixed = wt.mix([source().map_dict(a=torch.tensor), source()])
    assert {batch["a"].dtype for batch in mixed.batched(3)} == {torch.float32}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("chain", "keys_of"),
    [
        (lambda m, n: m.batched(n), list),
        (lambda m, n: m.map(dict).batched(n), list),
        (lambda m, n: m.map(nested).batched(n), lambda batch: list(batch["audio"])),
        (lambda m, n: m.map(lambda s: (nested(s),)).batched(n), lambda b: list(b[0]["audio"])),
        (lambda m, n: m.map(lambda s: {"l": [s]}).batched(n), lambda b: list(b["l"][-1][0])),
        (lambda m, n: m.batched(n, lambda rows: list(rows[-1])), list),
    ],
)
def test_keys_have_the_order_of_the_largest_source_on_every_rank(source, chain, keys_of, size):
    orders = set()
    for rank in range(2):
        sources = [source(keys=keys, rank=rank, world_size=2) for keys in ("ab", "ba")]
        orders |= {tuple(keys_of(batch)) for batch in chain(wt.mix(sources, [2, 3]), size)}
    [order] = orders
    assert order[:2] == ("b", "a")


def test_a_resume_keeps_the_order_and_the_batches(source):
    def loader():
        return wt.Loader(wt.mix([source(), source(keys="ba").map(dict)]).shuffle(4).batched(1))

    def seen(batches):
        return [(list(batch), list(batch["__key__"])) for batch in batches]

    whole = seen(loader())
    for steps in 1, 2:
        first, second = loader(), loader()
        start = seen(islice(first, steps))
        second.load_state_dict(first.state_dict())
        assert start + seen(second) == whole
