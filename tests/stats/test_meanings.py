"""`statistics` knows steps, frames and padding whatever their keys are called."""

import numpy as np
import pytest
from episodes import read_episodes, write_episodes

import wds_tfrec as wt

STEPS = np.arange(3 * 4 * 7, dtype=np.float32).reshape(3, 4, 7)  # three episodes of four steps
ROWS = STEPS.reshape(-1, 7)
FEATURES = {"a": wt.Feature("float32", (-1, 7)), "r": wt.Feature("float32", -1)}


@pytest.fixture
def stored(tmp_path):
    def store(records, features):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tfrecord"
        with wt.TFRecordWriter(path) as writer:
            for record in records:
                writer.write(record)
        return wt.TFRecordDataset(path, features=features)

    return store


@pytest.fixture
def episodes(stored):
    return stored([{"a": steps, "r": steps[:, 0]} for steps in STEPS], FEATURES)


def assert_describes(dataset, key, rows):
    found = wt.statistics(dataset, key)[key]
    assert (found["count"], found["mean"]) == (len(rows), rows.mean(axis=0).tolist())


MOVES = {
    "rename": lambda d: d.rename(x="a"),
    "rename alone": lambda d: d.rename(x="a", keep=False),
    "alternatives": lambda d: d.rename(x="absent;a"),
    "twice": lambda d: d.rename(y="a").rename(x="y"),
    "map": lambda d: d.map(lambda s: {"x": s["a"]}),
    "nested": lambda d: d.map(lambda s: {"n": {"a": s["a"]}}).rename(m="n").rename(x="m/a"),
    "tuple": lambda d: d.to_tuple("a").map(lambda t: {"x": t[0]}),
    "patterns": lambda d: d.rename_keys(x="a"),
    "map_dict": lambda d: d.map_dict(a=np.copy).rename(x="a"),
    "batches": lambda d: d.batched(3).map(lambda b: {"x": b["a"]}),
    "collator": lambda d: d.batched(3, lambda rows: {"x": np.stack([s["a"] for s in rows])}),
    "mix": lambda d: wt.mix([d]).rename(x="a"),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_steps_and_frames_give_the_same_under_any_key(episodes, move):
    assert_describes(move(episodes), "x", ROWS)
    assert_describes(move(episodes.frames({"a": 0})), "x", ROWS)


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize(
    ("verb", "pad"),
    [
        ("pad_to", lambda d: d.pad_to({"a": 9})),
        ("frames", lambda d: d.frames({"a": [0, 1]})),
        ("pack", lambda d: d.rename(a="r").pack({"a": 9})),
        ("pad_to", lambda d: d.pad_to({"a": 9}).frames({"a": 0})),
    ],
)
def test_padding_is_refused_under_any_key(episodes, verb, pad, move):
    with pytest.raises(ValueError, match=f"{verb} pads or repeats values that 'x' may hold"):
        wt.statistics(move(pad(episodes)), "x")


def test_padding_in_one_source_of_a_mix_is_refused(episodes):
    with pytest.raises(ValueError, match="pad_to pads"):
        wt.statistics(wt.mix([episodes, episodes.pad_to({"a": 9})]).rename(x="a"), "x")


def test_values_beside_padding_keep_their_statistics(episodes):
    padded = episodes.pad_to({"r": 9})
    assert_describes(padded.select(bool).map_dict(r=abs, a=abs), "a", ROWS)
    assert_describes(padded.rename(r="a"), "r", ROWS)
    assert_describes(padded, "r/length", np.full(3, 4))
    assert_describes(padded.rename(x="a", keep=False).map(dict), "x", ROWS)
    assert_describes(episodes.frames({"a": 0, "r": [0, 1]}).rename(r="a"), "r", ROWS)


def test_a_key_named_like_a_frames_does_not_make_one(episodes):
    assert_describes(episodes.map(lambda s: {**s, "__step__": 0}), "a", ROWS)


def test_a_declared_vector_is_one_row_and_an_open_length_is_steps(stored, episodes):
    steps = stored([{"a": row} for row in ROWS], {"a": wt.Feature("float32", 7)})
    for dataset in steps, steps.batched(5), wt.mix([steps.slice(0), episodes.frames({"a": 0})]):
        assert_describes(dataset.rename(x="a"), "x", ROWS)
    for dataset in episodes, episodes.batched(2):
        assert_describes(dataset, "r", ROWS[:, 0])


def test_tfds_says_which_values_are_steps(tmp_path):
    written = write_episodes(tmp_path / "robot", [4, 4, 4])
    ids = np.concatenate([episode["id"] for episode in written])
    assert_describes(read_episodes(tmp_path / "robot").rename(s="steps"), "s/id", ids)


@pytest.mark.parametrize("hide", [lambda d: d.map(dict), lambda d: d.flat_map(lambda s: [s])])
def test_vectors_that_may_be_rows_or_steps_are_refused_with_both_cures(episodes, hide):
    with pytest.raises(ValueError, match=r"one row or 4 steps.*batched\(1\).*frames"):
        wt.statistics(hide(episodes), "r")
    assert_describes(hide(episodes).batched(1), "r", STEPS[:, :, 0])
    assert_describes(hide(episodes).frames({"r": 0}), "r", ROWS[:, 0])


def test_what_flat_map_makes_of_a_frame_need_not_be_one(episodes):
    with pytest.raises(ValueError, match="one row or 7 steps"):
        wt.statistics(episodes.frames({"a": 0}).flat_map(lambda s: [s]), "a")


def test_vectors_of_several_lengths_are_steps(stored):
    undeclared = stored([{"r": [1.0, 2.0]}, {"r": [3.0, 4.0, 5.0]}], None)
    assert_describes(undeclared, "r", np.arange(1, 6))


def test_a_batch_that_a_function_has_flattened(episodes):
    flat = episodes.batched(2).map(lambda batch: {"a": batch["a"].reshape(-1, 7)})
    assert_describes(flat, "a", ROWS)


def test_a_nan_in_a_batch_of_episodes_names_its_own_record(stored):
    records = [{"r": [0.0, 0.0]}, {"r": [0.0, np.nan]}, {"r": [0.0, 0.0]}]
    with pytest.raises(wt.DataError, match="record 1"):
        wt.statistics(stored(records, {"r": FEATURES["r"]}).batched(3), "r")


def test_a_function_after_a_mix_may_need_the_pictures_of_any_source(tmp_path):
    write_episodes(tmp_path / "robot", [3], shards=1)
    plain = read_episodes(tmp_path / "robot")
    with pytest.raises(ValueError, match="function in map might need one"):
        wt.statistics(wt.mix([plain, plain.decode("pil")]).map(dict), "steps/id")
