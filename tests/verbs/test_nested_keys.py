"""Keys like "a/b" reach into nested samples, and `decode(only=)` says what it can't find."""

import copy
import warnings

import pytest
import webdataset as wds
from shards import write_shards

import wds_tfrec as wt

pytestmark = pytest.mark.filterwarnings("error:decode", "ignore:with_epoch")
NESTED = {
    "a": {"txt": b"inner", "json": b"[1]", "b/c": {"cls": [b"3", b"4"]}},
    "flat/x.txt": b"flat",
    "txt": b"outer",
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("nested"), [150, 150])


@pytest.fixture
def nested(paths):
    """The samples share their inner dicts, so a verb that changed them in place would show."""
    before = copy.deepcopy(NESTED)
    yield wt.TFRecordDataset(paths).map(lambda sample: dict(NESTED))
    assert before == NESTED


def first(dataset):
    item = next(iter(dataset))
    return {k: v for k, v in item.items() if k != "__key__"} if isinstance(item, dict) else item


def test_to_tuple(nested):
    picked = nested.to_tuple("a/txt", "a/none;a/b/c/cls", "flat/x.txt")
    assert first(picked) == (b"inner", [b"3", b"4"], b"flat")
    assert first(nested.batched(2).to_tuple("a/txt")) == ([b"inner"] * 2,)
    assert first(nested.to_tuple("a/none", missing_is_error=False)) == (None,)
    for key in ("a/none", "txt/o", "a/"):
        with pytest.raises(ValueError, match="didn't find"):
            first(nested.to_tuple(key))


def test_a_whole_name_comes_before_a_path(paths):
    both = wt.TFRecordDataset(paths).map(lambda sample: {"a": {"b": 1}, "a/b": 2})
    assert first(both.to_tuple("a/b")) == (2,)


def test_rename(nested):
    left = {key: value for key, value in NESTED["a"].items() if key != "txt"}
    assert first(nested.rename(x="a/txt")) == NESTED | {"a": left, "x": b"inner"}
    assert first(nested.rename(x="a/txt", keep=False)) == {"x": b"inner"}


def test_map_dict(nested):
    changed = NESTED | {"a": NESTED["a"] | {"txt": 5}}
    assert first(nested.map_dict(**{"a/txt": len})) == changed
    with pytest.raises(KeyError, match="a/none"):
        first(nested.map_dict(**{"a/none": len}))


def test_decode_only(nested):
    inner = NESTED["a"] | {"txt": "inner", "b/c": {"cls": [3, 4]}}
    expected = NESTED | {"a": inner, "flat/x.txt": "flat"}
    assert first(nested.decode(only="a/txt a/b/c flat/x.txt")) == expected


def test_a_value_that_is_named_twice_is_decoded_once(nested):
    decoded = nested.decode(lambda key, data: data + b"!", only=["a/txt", "a", "txt", "txt"])
    assert first(decoded.to_tuple("a/txt", "txt")) == (b"inner!", b"outer!")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("verbs", [lambda d: d.batched(8), lambda d: d.repeat().with_epoch(250)])
def test_a_key_that_is_never_found_is_warned_of(paths, workers, verbs):
    dataset = verbs(wt.TFRecordDataset(paths).decode(only=["name", "imgae"]))
    with pytest.warns(UserWarning, match=r"names \['imgae'\].*'label'") as caught:
        list(wt.Loader(dataset, num_workers=workers))
    assert sum("imgae" in str(each.message) for each in caught) == 1


def test_also_in_a_short_stream_a_peek_and_a_pipeline(nested):
    with pytest.warns(UserWarning, match="a/jpg"):
        first(nested.decode(only="a/jpg"))
    with pytest.warns(UserWarning, match="a/jpg"):
        list(wt.Loader(nested.with_epoch(3).decode(only="a/jpg")))
    with pytest.warns(UserWarning, match="a/jpg"):
        list(wds.DataPipeline([[NESTED]], wt.decode(only="a/jpg")))


def test_also_where_with_epoch_cuts_the_stream(nested):
    with pytest.warns(UserWarning, match="a/jpg"):
        list(wt.Loader(nested.decode(only="a/jpg").with_epoch(3)))


def test_a_feature_of_some_records_is_no_cause_for_warning(paths):
    sparse = wt.TFRecordDataset(paths).map(lambda s: {"txt": b"x"} if s["id"] % 50 == 9 else {})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [sample.get("txt") for sample in sparse.decode(only="txt")].count("x") == 6
