import json
import tracemalloc

import numpy as np
import pytest
import torch
from episodes import read_episodes, write_episodes

import wds_tfrec as wt
from wds_tfrec.stats import summary

LENGTHS = (50, 0, 1, 120, 2, 90, 7)
ACTION, IMAGE = "steps/action", "steps/observation/image"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("statistics") / "robot"


@pytest.fixture(scope="module", autouse=True)
def stored(folder):
    episodes = write_episodes(folder, LENGTHS)
    return {key: np.concatenate([e[key] for e in episodes]) for key in ("action", "is_moving")}


def assert_describes(found, rows, names=("mean", "std", "min", "max", "q01", "q99")):
    rows = np.asarray(rows, np.float64)
    expected = {name: getattr(rows, name)(0) for name in ("mean", "std", "min", "max")}
    expected["q01"], expected["q99"] = np.quantile(rows, [0.01, 0.99], axis=0)
    assert found["count"] == len(rows) and set(found) == {"count", *expected}
    for name in names:
        assert np.shape(found[name]) == rows.shape[1:]
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-9, atol=1e-12)


def of_values(folder, values):
    """The statistics of a dataset whose items hold these values."""
    one = wt.from_tfds(folder, "train[:1]", only="steps/id")
    return wt.statistics(one.flat_map(lambda _: ({"x": value} for value in values)), "x")["x"]


def test_equal_to_numpy_and_plain_json(folder, stored):
    found = wt.statistics(read_episodes(folder), [ACTION, "steps/is_moving"])
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert_describes(found[ACTION], stored["action"])
    assert_describes(found["steps/is_moving"], stored["is_moving"])


def with_a_count(batch):
    return {**batch, "n": batch["__mask__"].sum()}


def frames_of(episodes):
    return episodes.frames({ACTION: 0, IMAGE: [-1, 0]})


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.shuffle(3).repeat(),
        lambda d: d.with_epoch(2),
        lambda d: d.with_epoch(20),
        frames_of,
        lambda d: frames_of(d).shuffle(9).batched(64, partial=False),
        lambda d: frames_of(d).batched(64, pad=True).with_epoch(9),
        lambda d: d.frames({ACTION: 0}).batched(64, pad=True).map(with_a_count),
        lambda d: frames_of(d).batched(8).batched(1),
        lambda d: frames_of(d).batched(8).unbatched(),
        lambda d: d.batched(1),
    ],
)
def test_each_step_counts_once_whatever_the_chain_and_the_rank(folder, chain):
    expected = wt.statistics(read_episodes(folder), ACTION)
    assert wt.statistics(chain(read_episodes(folder, rank=2, world_size=3)), ACTION) == expected


def test_ranks_from_the_environment_or_a_hook_need_no_process_group(folder, monkeypatch):
    expected = wt.statistics(read_episodes(folder), ACTION)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert wt.statistics(read_episodes(folder), ACTION) == expected
    hooked = read_episodes(folder, shard_selection=lambda urls: urls[1::2])
    assert wt.statistics(hooked, ACTION) == expected


def test_keep_leaves_steps_out(folder, stored):
    frames = read_episodes(folder).frames({ACTION: 0}, keep="steps/is_moving")
    assert_describes(wt.statistics(frames, ACTION)[ACTION], stored["action"][stored["is_moving"]])


def test_no_picture_is_decoded(tmp_path):
    write_episodes(tmp_path / "robot", [3], shards=1)
    (shard,) = (tmp_path / "robot").glob("*.tfrecord-*")
    record = next(iter(wt.TFRecordDataset(shard)))
    broken = b"\x89PNG\r\n\x1a\n and no more"
    with wt.TFRecordWriter(shard) as writer:
        writer.write({**record, IMAGE: [broken] * 3, "goal": broken})
    features = {"steps/id": wt.Feature("int64", -1), "goal": wt.Image(8)}
    for dataset in [
        read_episodes(tmp_path / "robot", decode_images=True),
        read_episodes(tmp_path / "robot").decode("pil"),
        read_episodes(tmp_path / "robot").map(dict).decode({IMAGE: wt.Image(8)}),
        wt.TFRecordDataset(shard, features=features),
    ]:
        with pytest.raises(wt.DataError):
            list(dataset)
        assert wt.statistics(dataset, "steps/id")["steps/id"]["mean"] == 1
        with pytest.raises(ValueError, match="function in map might need one.*decode_images=False"):
            wt.statistics(dataset.map(dict), "steps/id")


@pytest.mark.parametrize(
    "chain",
    [
        lambda d: d.frames({ACTION: range(8)}),
        lambda d: d.frames({"steps": 1}),
        lambda d: d.pad_to({ACTION: 200}),
        lambda d: d.pack({ACTION: 200}),
    ],
)
def test_padded_values_are_refused(folder, chain):
    with pytest.raises(ValueError, match="pads or repeats.*as it is before"):
        wt.statistics(chain(read_episodes(folder)), ACTION)


def test_scalars_tensors_and_lists(folder):
    assert_describes(of_values(folder, [1, np.float32(2.5), torch.tensor(4)]), [1, 2.5, 4])
    rows = [torch.ones(2, 1, 2).bfloat16(), [], [[[3, 5]]]]
    assert_describes(of_values(folder, rows), [[[1, 1]], [[1, 1]], [[3, 5]]])


def test_exact_quantiles_up_to_the_stated_count(folder):
    rows = np.random.default_rng(0).normal(size=(32_767, 2))
    assert_describes(of_values(folder, np.array_split(rows, 7)), rows)


def test_the_error_of_quantiles_and_the_moments_of_many_rows(folder):
    count, rng = 1_000_003, np.random.default_rng(0)
    line = np.arange(count)
    columns = [line, -line, line % 16_384, line * (-1) ** line, rng.standard_cauchy(count)]
    rows = np.stack([*columns, 1e6 + rng.normal(size=count), rng.random(count) < 0.012], axis=1)
    found = of_values(folder, np.array_split(rows, 100))
    assert_describes(found, np.asfortranarray(rows), ["mean", "std", "min", "max"])
    for name, share in ("q01", 0.01), ("q99", 0.99):
        # Five levels at this count; the stated 0.05% is for the fifteen of a billion rows.
        low, high = np.quantile(rows, [share - 5 / 32_768, share + 5 / 32_768], axis=0)
        assert (low <= found[name]).all() and (found[name] <= high).all()


def test_a_summary_holds_few_blocks():
    rows, kept = np.ones(summary.BLOCK_ROWS), summary.Summary(())
    tracemalloc.start()
    for _ in range(255):
        kept.add(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * rows.nbytes


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1, np.nan]], "record 0.*'x' holds nan.*select"),
        ([[[0, -np.inf]]], "holds -inf"),
        ([np.ones((2, 3)), np.ones((2, 4))], r"were \(3,\), and are now \(4,\)"),
        ([[[1], [1, 2]]], "differ in shape"),
        ([[b"picture"]], "needs real numbers"),
        ([np.ones((1, 32, 32, 3))], "at most 1,024 numbers"),
        ([np.ones((0, 7))], "no values for .'x'"),
        ([], "no values for .'x'"),
    ],
)
def test_values_that_have_no_statistics(folder, values, message):
    with pytest.raises(ValueError, match=message):
        of_values(folder, values)


def test_a_nan_in_a_batch_names_its_own_record(folder):
    def marked(episode):
        return {"x": np.nan if len(episode["steps"]["id"]) == 1 else 0.0}

    with pytest.raises(wt.DataError, match="00000-of-00002, record 2"):
        wt.statistics(read_episodes(folder).map(marked).batched(4), "x")


def test_misuse(folder):
    episodes = read_episodes(folder)
    with pytest.raises(wt.DataError, match="no 'action'; the sample has .'steps/action'"):
        wt.statistics(episodes, "action")
    with pytest.raises(ValueError, match="before to_tuple"):
        wt.statistics(episodes.to_tuple("steps"), ACTION)
    with pytest.raises(TypeError, match="not Loader"):
        wt.statistics(wt.Loader(episodes), ACTION)
    with pytest.raises(TypeError, match="keys such as"):
        wt.statistics(episodes, [])
