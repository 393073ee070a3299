import json
import sys

import numpy as np
import pytest
import torch
import webdataset as wds
import wire
from episodes import read_episodes, write_episodes
from legs import run_leg, run_legs
from shards import assert_resumes_everywhere

import wds_tfrec as wt

LENGTHS = (5, 0, 1, 12, 2, 9)
IMAGE = "steps/observation/image"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("frames") / "robot"


@pytest.fixture(scope="module", autouse=True)
def stored(folder):
    return write_episodes(folder, LENGTHS)


def given(folder, **values):
    """One episode with these values."""
    return wt.from_tfds(folder, "train[:1]", only="steps/id").map(lambda _: dict(values))


def window(values, step, offsets):
    """A window and its mask, a step at a time."""
    if np.ndim(offsets):
        return tuple(map(list, zip(*(window(values, step, each) for each in offsets), strict=True)))
    value = values[min(max(step + offsets, 0), len(values) - 1)]
    return np.asarray(value, object).tolist(), 0 <= step + offsets < len(values)


def listed(value):
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("keep", [None, "steps/is_moving"])
@pytest.mark.parametrize(
    "offsets", [0, -3, 20, [0], [-1, 0], range(-1, 8), (4, -4, 4), np.add.outer([-1, 0], range(8))]
)
def test_windows_equal_those_cut_step_by_step(folder, stored, offsets, keep):
    keys = ["action", "id", "language", "observation/image"]
    frames = read_episodes(folder).frames({f"steps/{key}": offsets for key in keys}, keep=keep)
    expected = []
    for number, episode in enumerate(stored):
        for step in range(LENGTHS[number]):
            if keep is None or episode["is_moving"][step]:
                frame = {"__step__": step, "__key__": f"{number // 3}:{number % 3}:{step}"}
                for key in keys:
                    cut = window(episode[key], step, offsets)
                    frame[f"steps/{key}"], frame[f"steps/{key}/mask"] = cut
                expected.append(frame)
    found = list(frames)
    assert [{k: listed(v) for k, v in f.items() if k != "__url__"} for f in found] == expected
    assert found[0]["steps/action"].dtype == np.float32
    assert found[0]["__url__"].endswith("00000-of-00002")


TF_DATA = """
import json, sys
import tensorflow as tf, tensorflow_datasets as tfds

def cut(episode):
    steps = next(iter(episode["steps"].batch(100)), None)
    if steps is None:
        return
    last = tf.shape(steps["id"])[0] - 1
    now = tf.range(last + 1)[:, None]
    history, chunk = now + [[-1, 0]], now + tf.range(-1, 8)[None]
    windows = {
        "image": tf.gather(steps["observation"]["image"], tf.maximum(history, 0)),
        "action": tf.gather(steps["action"], tf.clip_by_value(chunk, 0, last)),
        "image/mask": history >= 0,
        "action/mask": (chunk >= 0) & (chunk <= last),
        "id": steps["id"],
    }
    yield from tf.data.Dataset.from_tensor_slices(windows).as_numpy_iterator()

episodes = tfds.builder_from_directory(sys.argv[1]).as_dataset(split="train")
frames = [{k: v.tolist() for k, v in f.items()} for e in episodes for f in cut(e)]
print(json.dumps(sorted(frames, key=lambda frame: frame["id"])))
"""


def test_decoded_batches_equal_those_of_tfds_and_tf_data(folder, tensorflow):
    def lifted(episode):
        return {**episode["steps"], **episode["steps"]["observation"]}

    frames = read_episodes(folder).map(lifted)
    frames = frames.frames({"image": [-1, 0], "action": range(-1, 8), "id": 0})
    (batch,) = frames.decode({"image": wt.Image()}).batched(100)
    batch["image"] = batch["image"].permute(0, 1, 3, 4, 2)
    expected = json.loads(tensorflow(TF_DATA, folder))
    assert len(expected) == sum(LENGTHS)
    for key in expected[0]:
        assert batch[key].tolist() == [frame[key] for frame in expected], key


def test_batches(folder, stored):
    offsets = {IMAGE: [[-1, 0]], "steps/action": range(4), "steps/language": 0}
    batch = next(iter(wt.Loader(read_episodes(folder).frames(offsets).batched(7))))
    assert batch["steps/action"].shape == (7, 4, 7)
    assert batch["steps/action/mask"].sum(1).tolist() == [4, 4, 3, 2, 1, 1, 4]
    assert batch["steps/language"] == ["task 0"] * 5 + ["task 2", "task 3"]
    assert batch[IMAGE][1] == [stored[0]["observation/image"][:2]]
    assert (batch["__step__"].dtype, batch[f"{IMAGE}/mask"].dtype) == (torch.int64, torch.bool)


def test_a_branch_gives_all_that_is_in_it(folder, stored):
    frame = list(read_episodes(folder).frames({"steps/observation": [-1, 0]}))[1]
    for key in "state", "image", "wrist":
        expected = stored[0][f"observation/{key}"][:2]
        assert listed(frame[f"steps/observation/{key}"]) == listed(expected)
        assert frame[f"steps/observation/{key}/mask"].all()


def test_frames_share_pictures_and_keep_no_other_camera(folder):
    wrists = []

    def note(episode):
        wrists.extend(episode["steps"]["observation"]["wrist"])
        return episode

    frames = list(read_episodes(folder).map(note).frames({IMAGE: [-1, 0]}))
    assert len({id(picture) for frame in frames for picture in frame[IMAGE]}) == sum(LENGTHS)
    unshared = [bytes(bytearray(picture)) for picture in wrists]
    assert list(map(sys.getrefcount, wrists)) == list(map(sys.getrefcount, unshared))


def test_changing_one_frame_in_place_leaves_the_others(folder):
    film = np.zeros((3, 4))
    values = {"x": np.arange(3.0), "goal": film[-1], "tags": ["a"], "scale": torch.ones(2)}
    offsets = {"x": [0, 1], "goal": None, "tags": None, "scale": None}
    first, second, _ = given(folder, **values).frames(offsets)
    first["x"] += 10
    first["scale"] += 1
    first["tags"].append("b")
    assert [listed(second[key]) for key in offsets] == [[1, 2], [0] * 4, ["a"], [1, 1]]
    assert "goal/mask" not in first and not np.shares_memory(first["goal"], film)
    with pytest.raises(ValueError, match="read-only"):
        first["goal"] += 1


def test_tensors_and_steps_that_differ_in_shape(folder):
    values = {"x": torch.arange(3).bfloat16(), "boxes": [np.ones((n, 4)) for n in (2, 0, 1)]}
    frames = list(given(folder, **values).frames({"x": [0, 1], "boxes": [0, 1]}))
    assert frames[1]["x"].dtype == torch.bfloat16 and frames[1]["x"].tolist() == [1, 2]
    assert [[len(boxes) for boxes in f["boxes"]] for f in frames] == [[2, 0], [0, 1], [1, 1]]


@pytest.mark.parametrize("is_declared", [False, True])
def test_feature_lists_of_sequence_examples(tmp_path, is_declared):
    with wt.TFRecordWriter(tmp_path / "clips") as writer:
        for length in 3, 1, 0:
            lists = {
                "audio": [wire.floats(step, -step) for step in range(length)],
                "video": [wire.texts(b"picture %d" % step) for step in range(length)],
                "loud": [wire.ints(step != 1) for step in range(length)],
            }
            writer.write(wire.example({"label": wire.ints(length)}, lists))
    features = {
        "label": wt.Feature("int64", 1),
        "audio": wt.Feature("float32", 2, sequence=True),
        "video": wt.Feature("bytes", sequence=True),
        "loud": wt.Feature("bool", sequence=True),
    }
    clips = wt.TFRecordDataset(tmp_path / "clips", features=features if is_declared else None)
    (batch,) = clips.frames({"audio": [0, 1], "video": [0, 1], "label": None}, keep="loud").batched(
        9
    )
    assert batch["audio"].tolist() == [[[0, 0], [1, -1]], [[2, -2], [2, -2]], [[0, 0], [0, 0]]]
    assert batch["video"] == [
        [b"picture %d" % n for n in clip] for clip in [(0, 1), (2, 2), (0, 0)]
    ]
    assert batch["label"].tolist() == [[3], [3], [1]]


@pytest.mark.parametrize(
    ("values", "offsets", "keep", "message"),
    [
        ({"a": [1, 2], "b": [1]}, {"a": 0, "b": 0}, None, "same number of steps.*'a': 2, 'b': 1"),
        ({"a": [1, 2], "b": [True]}, {"a": 0}, "b", "same number of steps"),
        ({"a": b"one picture"}, {"a": 0}, None, "'a' is a single bytes.*declare the shape"),
        ({"a": np.float32(1)}, {"a": 0}, None, "'a' is a single float32"),
        ({"a": {"b": [1]}}, {"a/c": 0}, None, "no 'a/c'; the sample has .'a/b'"),
        ({"a": [{"b": 1}]}, {"a/b": 0}, None, 'steps="columns"'),
        ({"a": [1], "b": [0.5]}, {"a": 0}, "b", "true or false"),
        ({"a": [1], "b": [2]}, {"a": 0}, "b", "true or false"),
        ({"a": [1], "b": np.ones((1, 2), bool)}, {"a": 0}, "b", "true or false"),
        ({"a": [1], "a/mask": [1]}, {"a": 0, "a/mask": 0}, None, "'a/mask'. twice"),
    ],
)
def test_bad_episodes_name_their_record(folder, values, offsets, keep, message):
    with pytest.raises(wt.DataError, match=f"00000-of-00002, record 0.*{message}"):
        list(given(folder, **values).frames(offsets, keep=keep))


def test_the_handler_skips_a_whole_episode(folder):
    def damaged(episode):
        return {"id": episode["steps"]["id"], "action": episode["steps"]["action"][:9]}

    episodes = read_episodes(folder, handler=wds.ignore_and_continue).map(damaged)
    found = [frame["id"] // 1000 for frame in episodes.frames({"id": 0, "action": 0})]
    assert found == [0] * 5 + [2] + [4] * 2 + [5] * 9


@pytest.mark.parametrize("offsets", [0.5, [], True, "0", [[0], [0, 1]], 2**63, slice(8)])
def test_bad_offsets_fail_where_they_are_written(folder, offsets):
    with pytest.raises(ValueError, match="offsets of 'a' must be"):
        read_episodes(folder).frames({"a": offsets})


def test_other_misuse(folder):
    episodes = read_episodes(folder)
    with pytest.raises(TypeError, match="takes a dict"):
        episodes.frames(["a"])
    with pytest.raises(TypeError, match="keep is the name"):
        episodes.frames({"a": 0}, keep=len)
    with pytest.raises(ValueError, match="to count the steps"):
        episodes.frames({"a": None})
    with pytest.raises(ValueError, match="before batched"):
        list(given(folder, a=np.arange(3)).batched(2).frames({"a": 0}))


def test_copies_of_decoded_pictures_get_a_warning(folder):
    with pytest.warns(UserWarning, match="copies each step of 'image' 2 times"):
        list(given(folder, image=np.zeros((2, 224, 224, 3), np.uint8)).frames({"image": [-1, 0]}))


def test_resumes_and_refuses_a_state_with_another_keep(folder):
    def loader(keep="steps/is_moving"):
        frames = read_episodes(folder).frames({"steps/id": [0, 1]}, keep=keep)
        return wt.Loader(frames.shuffle(8).batched(4))

    assert_resumes_everywhere(loader)
    next(iter(first := loader()))
    with pytest.raises(ValueError, match="keep="):
        loader(None).load_state_dict(first.state_dict())


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    """A maker of the frames of 50 episodes, and all their ids."""
    folder = tmp_path_factory.mktemp("fifty") / "robot"
    episodes = write_episodes(folder, [number * 7 % 23 for number in range(50)])

    def make(**place):
        steps = read_episodes(folder, **place).map(lambda episode: episode["steps"])
        frames = steps.frames({"id": [-1, 0], "observation/image": [-1, 0]})
        frames = frames.counted(folder.parent / "counts").shuffle(100)
        return frames.decode({"observation/image": wt.Image(8, crop="random")}).batched(4, pad=True)

    return make, np.concatenate([episode["id"] for episode in episodes]).tolist()


def real_ids(batches):
    return sorted(n for batch in batches for n in batch["id"][batch["__mask__"], 1].tolist())


def test_each_frame_comes_once_from_4_ranks_to_3_to_5(demonstrations):
    make, ids = demonstrations
    assert real_ids(run_legs(make, [(4, 9), (3, 11), (5, None)])[0]) == ids


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_more_consumers_than_episodes(demonstrations):
    make, ids = demonstrations
    taken, _ = run_leg(make, 8, workers=8)
    assert real_ids(batch for own in taken for batch in own) == ids
