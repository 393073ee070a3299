"""Datasets that TFDS built read as TFDS reads them. One module, since TFDS is slow to start."""

import io
import json
import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from shards import plain

import wds_tfrec as wt
from wds_tfrec.tfds.schema import leaves
from wds_tfrec.tfds.splits import select

DATASETS = ("tensors", "optionals", "images", "structures", "episodes")


@pytest.fixture(scope="module")
def root(tensorflow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    tensorflow(Path(__file__).with_name("tfds_oracle.py").read_text(encoding="utf-8"), folder)
    return folder


@pytest.fixture(scope="module")
def expected(root):
    return pickle.loads((root / "results.pickle").read_bytes())


def differences(ours, theirs, path=""):
    if isinstance(theirs, dict):
        assert {key for key in ours if not key.startswith("__")} == set(theirs), path
        for key in theirs:
            yield from differences(ours[key], theirs[key], f"{path}/{key}")
    elif isinstance(theirs, list):
        assert isinstance(ours, list) and len(ours) == len(theirs), path
        for pair in zip(ours, theirs, strict=True):
            yield from differences(*pair, path)
    elif isinstance(theirs, bytes):
        if (ours.encode(errors="surrogateescape") if isinstance(ours, str) else ours) != theirs:
            yield path, ours, theirs
    else:
        dtype, shape, content = theirs
        form = str(ours.dtype).removeprefix("torch."), tuple(ours.shape)
        array = ours.view(torch.int16).numpy() if form[0] == "bfloat16" else np.asarray(ours)
        if form != (dtype, shape):
            yield path, form, (dtype, shape)
        elif array.tobytes() != content:
            gap = np.abs(array.ravel().astype(float) - np.frombuffer(content, array.dtype)).max()
            # JPEG decoders, and conversions to grey, round differently.
            if not (path.startswith("/near_") and gap <= 5 * (np.iinfo(dtype).max // 255)):
                yield path, gap


@pytest.mark.parametrize("name", DATASETS)
def test_values_shapes_and_dtypes(root, expected, name):
    samples = list(wt.from_tfds(root / name, "train", interleave=1))
    assert list(differences(samples, expected[name])) == []


@pytest.mark.parametrize("name", DATASETS)
def test_the_form_that_to_json_writes(root, expected, name):
    features = wt.tfds_features(root / f"{name}.to_json.json")
    dataset = wt.TFRecordDataset(f"{root}/{name}/*/*.tfrecord-*", features=features, interleave=1)
    assert list(differences(list(dataset), expected[name])) == []


def step_of(columns, number):
    if isinstance(columns, dict):
        return {name: step_of(column, number) for name, column in columns.items()}
    return columns[number]


def as_rows(columns):
    [count] = {len(column) for column in leaves(columns)}
    return [step_of(columns, number) for number in range(count)]


def test_columns_hold_the_steps_that_tfds_gives(root, expected):
    episodes = list(wt.from_tfds(root / "episodes", "train", steps="columns", interleave=1))
    assert [len(episode["steps"]["action"]) for episode in episodes] == [0, 1, 2, 3]
    for episode in episodes:
        for key in "steps", "even_steps", "two_steps", "plain_steps":
            episode[key] = as_rows(episode[key])
        for step in episode["steps"]:
            step["tries"] = as_rows(step["tries"])
    assert list(differences(episodes, expected["episodes"])) == []


def test_columns_equal_the_steps_that_tensorflow_batches(root, expected):
    dataset = wt.from_tfds(root / "episodes", "train", steps="columns", interleave=1)
    empty, *others = (episode["even_steps"] for episode in dataset)
    assert list(differences(others, [batch for [batch] in expected["even_steps"][1:]])) == []
    assert (empty.pop("goal"), empty.pop("blob")) == ([], [])
    assert {name: (column.dtype.name, column.shape) for name, column in empty.items()} == {
        "camera": ("uint8", (0, 2, 3, 3)),
        "id": ("uint64", (0,)),
        "joints": ("float64", (0, 2)),
    }


def test_columns_of_encoded_pictures_are_lists_of_bytes(root):
    options = {"only": "even_steps/camera", "steps": "columns", "interleave": 1}
    decoded = wt.from_tfds(root / "episodes", "train", **options)
    encoded = wt.from_tfds(root / "episodes", "train", decode_images=False, **options)
    for count, (one, other) in enumerate(zip(decoded, encoded, strict=True)):
        [pictures] = other["even_steps"].values()
        assert type(pictures) is list and [*map(type, pictures)] == [bytes] * count
        pixels = [np.array(PIL.Image.open(io.BytesIO(data))).tolist() for data in pictures]
        assert pixels == one["even_steps"]["camera"].tolist()


@pytest.mark.parametrize(
    ("name", "steps"), [*((name, "rows") for name in DATASETS), ("episodes", "columns")]
)
def test_whole_batches_equal_batched_samples(root, name, steps):
    """A `map` keeps the chain from parsing whole batches."""

    def outcome(dataset):
        try:
            return repr([plain(batch) for batch in dataset.batched(3)])
        except ValueError as error:
            assert "shapes differ" in str(error)

    first = next(iter(wt.from_tfds(root / name, "train")))
    for key in first.keys() - {"__key__", "__url__", "empty"}:
        dataset = wt.from_tfds(root / name, "train", only=key, steps=steps)
        assert outcome(dataset) == outcome(dataset.map(dict)), key


def test_text_is_str_and_string_tensors_are_bytes(root):
    samples = list(wt.from_tfds(root / "structures", "train", interleave=1))
    assert [sample["text"] for sample in samples] == ["größe", "", "a\0", "caf\udce9"]
    assert samples[2]["many"] == {"language": ["en", "fr", "fr"], "translation": ["a", "b", "b"]}
    assert samples[0]["flac"] == b"ID3\xff"
    assert next(iter(wt.from_tfds(root / "tensors", "train[1:]")))["binary"] == b"\xff\x00"


def test_class_names(root):
    names = {"class/label": ["cat", "größe", "sea lion"], "objects/kind": ["a", "b"]}
    assert wt.from_tfds(root / "structures", "train").shuffle(4).batched(2).class_names == names
    assert wt.tfds_features(root / "structures/1.0.0/features.json").class_names == names
    assert wt.from_tfds(root / "images", "train").class_names == {"mask": ["sky", "sea"]}


@pytest.mark.filterwarnings("ignore:The split")
def test_slices_select_what_tfds_selects(root, expected):
    info = json.loads((root / "flat/1.0.0/dataset_info.json").read_text())
    shards = {split["name"]: list(map(int, split["shardLengths"])) for split in info["splits"]}
    for split, parts in expected["slices"].items():
        try:
            ours = [
                (f"flat-{name}.tfrecord-{number:05d}-of-00007", records.start, len(records))
                for name, number, records in select(split, shards)
            ]
        except ValueError as error:
            ours = []
            if "rounds to none" in str(error) or "before the first shard" in str(error):
                # TFDS takes such a bound for one at the other end of the split.
                assert re.search(r"[\[:]-(0\.1|1)%|:0shard", split)
                continue
        assert ours == parts, split
    assert sum(map(bool, expected["slices"].values())) > 500


@pytest.mark.parametrize("split_by", ["records", "shards"])
def test_slices_give_the_records_that_tfds_gives(root, expected, split_by):
    for split, ids in expected["ids"].items():
        options = {"only": "id", "split_by": split_by}
        dataset = wt.from_tfds(root / "flat", split, interleave=1, **options)
        assert [sample["id"] for sample in dataset] == ids
        ranks = [
            wt.from_tfds(
                root / "flat", split, rank=rank, world_size=2, equal_steps=False, **options
            )
            for rank in range(2)
        ]
        assert sorted(sample["id"] for rank in ranks for sample in rank.shuffle(9)) == sorted(ids)


def test_nested_batches_from_a_spawned_worker(root):
    dataset = wt.from_tfds(root / "flat", "train[2:6]").pad_to({"tokens": 4}, value=-1).batched(4)
    [batch] = wt.Loader(dataset, num_workers=1, multiprocessing_context="spawn")
    assert plain(batch["about"]) == {
        "half": ("torch.float32", [1.0, 1.5, 2.0, 2.5]),
        "name": ["n2", "n3", "n4", "n5"],
    }
    assert batch["tokens"].tolist() == [[0, 1, -1, -1], [0, 1, 2, -1], [0, 1, 2, 3], [-1] * 4]
    assert batch["tokens/length"].tolist() == [2, 3, 4, 0]
    assert batch["image"].shape == (4, 4, 6, 3)
    assert batch["image"][:, 0, 0, 0].tolist() == [2, 3, 4, 5]


def test_images_in_steps_can_be_decoded_later(root):
    now = wt.from_tfds(root / "episodes", "train", only="steps/observation/image")
    later = wt.from_tfds(root / "episodes", "train", decode_images=False).decode("pil")
    pairs = [
        (first["observation"]["image"], second["observation"]["image"])
        for one, other in zip(now, later, strict=True)
        for first, second in zip(one["steps"], other["steps"], strict=True)
    ]
    assert len(pairs) == 6
    assert all(image.mode == "RGB" and np.array_equal(array, image) for array, image in pairs)


STORED = {"depth": wt.Image(mode="stored")}
DEPTH_READERS = {
    "late": lambda read: read(decode_images=False, only="depth").decode(STORED),
    "batched": lambda read: read(decode_images=False).batched(3).decode(STORED).unbatched(),
    "declared": lambda read: read(features=STORED),
    "declared bytes": lambda read: read(features={"depth": wt.Feature("bytes")}).decode(STORED),
}


@pytest.mark.parametrize("way", DEPTH_READERS)
def test_float_depth_stays_float_wherever_it_is_decoded(root, expected, way):
    dataset = DEPTH_READERS[way](partial(wt.from_tfds, root / "images", "train"))
    depths = [sample["depth"].permute(1, 2, 0).numpy() for sample in dataset]
    assert list(differences(depths, [sample["depth"] for sample in expected["images"]])) == []


@pytest.mark.parametrize(
    "spec",
    ["pil", *({"depth": wt.Image(2, mode=mode)} for mode in (None, "RGB", "L", "RGBA", "mask"))],
)
def test_float_depth_is_never_taken_for_colours(root, spec):
    dataset = wt.from_tfds(root / "images", "train", decode_images=False, only="depth")
    with pytest.raises(wt.DataError, match='float32.*mode="stored"'):
        list(dataset.decode(spec))
