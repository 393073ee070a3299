"""Finding a TFDS dataset, and reading its metadata as people have it."""

import gzip
import json
import pickle
import shutil
import warnings

import numpy as np
import pytest
import servers
import torch
import webdataset as wds

import wds_tfrec as wt
from wds_tfrec.cli import main

TEXTS = [f"größe {i}" for i in range(4)]


@pytest.fixture
def zoo(data, tmp_path):
    return shutil.copytree(data / "tfds_zoo", tmp_path / "zoo {1,2} [x]") / "1.0.0"


@pytest.fixture
def names(data):
    return (data / "tfds_zoo/1.0.0/label.labels.txt").read_text(encoding="utf-8").splitlines()


def edit_info(folder, split=None, **changes):
    path = folder / "dataset_info.json"
    info = json.loads(path.read_text())
    info["splits"][0].update(split or {})
    path.write_text(json.dumps(info | changes))


def texts(path, split="train", **options):
    return sorted(sample["text"] for sample in wt.from_tfds(path, split, **options))


def described(value, like):
    """In the form of tfds_zoo.train.json."""
    if isinstance(like, list):
        return [described(*pair) for pair in zip(value, like, strict=True)]
    if isinstance(value, dict):
        return {key: described(value[key], like[key]) for key in value if key[:2] != "__"}
    if isinstance(value, list):
        return {"ragged": [row.tolist() for row in value]}
    if isinstance(value, str):
        return {"dtype": "string", "shape": [], "values": [value]}
    return {"dtype": value.dtype.name, "shape": list(value.shape), "values": value.ravel().tolist()}


@pytest.mark.parametrize("path", ["", "1.0.0", "1.0.0/", "1.0.0/dataset_info.json"])
def test_the_zoo_equals_what_tfds_returns(data, path):
    expected = json.loads((data / "tfds_zoo.train.json").read_text())
    dataset = wt.from_tfds(f"{data}/tfds_zoo/{path}", "train", interleave=1)
    assert described(list(dataset), expected) == expected


def test_counts_come_from_the_metadata(zoo, names):
    for shard in zoo.glob("*.tfrecord-*"):
        shard.write_bytes(b"")
    dataset = wt.from_tfds(zoo, "train[25%:]+test")
    assert (len(dataset), len(dataset.batched(2))) == (5, 3)
    assert pickle.loads(pickle.dumps(dataset.batched(2))).class_names == {"label": names}


def test_a_missing_shard_fails_at_the_start_if_it_is_selected(zoo):
    (shard := next(zoo.glob("*train*00001-of*"))).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks 1 of the shards.*{shard.name}"):
        wt.from_tfds(zoo, "train")
    assert texts(zoo, "train[:1shard]") == TEXTS[:2]
    with pytest.warns(UserWarning, match=shard.name):
        dataset = wt.from_tfds(zoo, "train", handler=wds.ignore_and_continue)
    assert {sample["text"] for sample in dataset} == set(TEXTS[:2])


@pytest.mark.parametrize("bounds", ["-10%:", ":-10%", "-10%:75%", "-0.5%:"])
def test_a_negative_percent_that_rounds_to_no_record_is_refused(zoo, bounds):
    with pytest.raises(ValueError, match=r"% of 4 records rounds to none.*'train\[-1:\]'"):
        wt.from_tfds(zoo, f"test+train[{bounds}]")


def test_a_slice_that_ends_before_the_first_shard_is_not_the_whole_split(zoo):
    with pytest.raises(ValueError, match="ends before the first shard"):
        wt.from_tfds(zoo, "train[:0shard]")


def test_other_percent_slices_round_to_the_nearest_record(zoo):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bounds = [":100%", "0%:", "-100%:", ":90%", ":80%", "-30%:", "30%:-30%"]
        assert [len(wt.from_tfds(zoo, f"train[{b}]")) for b in bounds] == [4, 4, 4, 4, 3, 1, 2]
    with pytest.raises(ValueError, match="selects no records"):  # so it can't overlap [:90%]
        wt.from_tfds(zoo, "train[90%:]")


def test_a_missing_remote_shard_fails_at_the_start(zoo):
    (shard := next(zoo.glob("*train*00001-of*"))).unlink()
    with servers.HttpServer(zoo) as server, pytest.raises(FileNotFoundError, match=shard.name):
        wt.from_tfds(server.url, "train")


def test_a_description_leads_to_no_other_server(zoo):
    with servers.HttpServer(zoo) as other:
        edit_info(zoo, {"filepathTemplate": other.url + "/{SHARD_X_OF_Y}"})
        with pytest.raises(ValueError, match="outside its folder"):
            wt.from_tfds(zoo, "train", storage_options={"headers": {"X-Key": "dummy"}})
    assert not other.log


def test_over_http(zoo, names):
    with servers.HttpServer(zoo.parent) as server:
        assert texts(server.url) == TEXTS
        dataset = wt.from_tfds(f"{server.url}/1.0.0?token=t", "train[1:3]", retries=0)
        assert sorted(sample["text"] for sample in dataset) == TEXTS[1:3]
        assert dataset.class_names == {"label": names}


def test_from_a_bucket(zoo, names, tmp_path):
    with servers.gcs_bucket() as bucket:
        url, options = bucket.upload(zoo.parent, "zoo"), bucket.storage_options
        assert texts(url, storage_options=options, cache_dir=tmp_path / "cache") == TEXTS
        assert any((tmp_path / "cache").iterdir())
        features = wt.tfds_features(f"{url}/1.0.0/features.json", storage_options=options)
        assert features.class_names == {"label": names}


def test_a_manifest_of_the_folder_serves_every_split(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(zoo)
    assert main(["index", "*.tfrecord-*", "-o", f"{tmp_path}/m.json"]) == 0
    with servers.HttpServer(zoo) as server:
        for split in "train", "train[1:3]", "test+train[:2]":
            dataset = wt.from_tfds(server.url, split, index=tmp_path / "m.json").shuffle(5)
            server.log.clear()
            assert "indexed" in repr(dataset) and len(dataset) == len(texts(zoo, split))
            assert server.bytes_served < 100
            assert sorted(sample["text"] for sample in dataset) == sorted(texts(zoo, split))
    shard = next(zoo.glob("*train*00001-of*"))
    shard.write_bytes(shard.read_bytes() * 2)
    assert main(["index", "*.tfrecord-*", "-o", f"{tmp_path}/m.json"]) == 0
    with pytest.raises(
        ValueError, match=f"{shard.name}' 4 records, and the folder's description 2"
    ):
        wt.from_tfds(zoo, "train", index=tmp_path / "m.json")


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_short_epoch_needs_no_index_of_shards_that_tfds_has_shuffled(zoo, monkeypatch, is_sorted):
    monkeypatch.setattr("wds_tfrec.dataset.source.FEW_SHARDS", 1)
    edit_info(zoo, disableShuffling=is_sorted)
    with servers.HttpServer(zoo) as server:
        plan = repr(wt.from_tfds(server.url, "train").shuffle(5).with_epoch(1))
    assert ("indexed" in plan) == is_sorted


def test_compressed_shards(zoo):
    for shard in zoo.glob("*.tfrecord-*"):
        shard.write_bytes(gzip.compress(shard.read_bytes()))
    assert texts(zoo, "train[1:]") == TEXTS[1:]
    features = wt.tfds_features(zoo / "features.json")
    shard = shutil.copy(next(zoo.glob("*train*00001-of*")), zoo.parent.parent / "lone.gz")
    assert [sample["text"] for sample in wt.TFRecordDataset(shard, features=features)] == TEXTS[2:]


def test_only_and_batches(zoo):
    dataset = wt.from_tfds(zoo, "train", only=["pair/en", "target", "steps/is_last"], interleave=1)
    [batch] = dataset.batched(4)
    assert batch.keys() == {"pair", "target", "steps", "__key__", "__url__"}
    assert batch["pair"] == {"en": ["yes"] * 4}
    assert (batch["target"].dtype, batch["target"].shape) == (torch.float16, (4, 2, 3))
    assert batch["steps"][1] == [{"is_last": False}, {"is_last": True}]


def test_images_for_later(zoo):
    dataset = wt.from_tfds(zoo, "train[:1]", decode_images=False)
    assert next(iter(dataset))["image"].startswith(b"\x89PNG")
    assert np.ravel(next(iter(dataset.decode("pil")))["image"]).tolist() == list(range(18))


def test_declared_features_replace_features_json(zoo, names):
    features = {"image": wt.Image(size=2, crop="center"), "label": wt.Feature("int32")}
    dataset = wt.from_tfds(zoo, "train", features=features).batched(4)
    assert next(iter(dataset))["image"].shape == (4, 3, 2, 2)
    assert dataset.class_names == {"label": names}
    (zoo / "features.json").unlink()
    with pytest.raises(FileNotFoundError, match=r'features.json.*parse="example"'):
        wt.from_tfds(zoo, "train")
    assert texts(zoo, parse="example") == [text.encode() for text in TEXTS]


def test_features_inside_dataset_info(zoo):
    edit_info(zoo, features=json.loads((zoo / "features.json").read_text()))
    (zoo / "features.json").unlink()
    assert texts(zoo) == TEXTS


@pytest.mark.parametrize("file_format", ["array_record", "riegeli", "parquet"])
def test_other_file_formats(zoo, file_format):
    edit_info(zoo, fileFormat=file_format)
    with pytest.raises(ValueError, match=f"stored as '{file_format}'.*convert_format"):
        wt.from_tfds(zoo, "train")
    edit_info(zoo, alternativeFileFormats=["TFRecord"])
    assert texts(zoo) == TEXTS


def test_a_template_names_files_and_never_a_command(zoo, monkeypatch):
    monkeypatch.chdir(zoo)
    edit_info(zoo, {"filepathTemplate": "pipe:touch ran {SHARD_INDEX} {NUM_SHARDS}"})
    for number, shard in enumerate(sorted(zoo.glob("*train*"))):
        shard.rename(f"pipe:touch ran 0000{number} 00002")
    assert texts(".") == TEXTS
    assert not (zoo / "ran").exists()


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"filepathTemplate": "{SPLIT:>999999999}"}, "no value for '{SPLIT:>999999999}'"),
        ({"shardLengths": ["-1"]}, "dataset_info.json.*impossible shard length"),
        ({"shardLengths": ["two"]}, "dataset_info.json.*'two'"),
        ({"shardLengths": [2.5]}, "dataset_info.json.*'2.5'"),
        ({"shardLengths": [], "numShards": "2"}, "'shardLengths' is missing"),
    ],
)
def test_bad_dataset_info(zoo, split, message):
    edit_info(zoo, split)
    with pytest.raises(ValueError, match=message):
        wt.from_tfds(zoo, "train")


@pytest.mark.parametrize(
    ("split", "options", "message"),
    [
        ("val", {}, r"no split 'val'.*\['train', 'test'\]"),
        ("train[:5]", {}, "past the 4 records"),
        ("train[:1%]", {}, "selects no records"),
        ("train[3:2]+test", {}, "ends before it starts"),
        ("train[::2]", {}, "not of a form"),
        ("train[1]", {}, "not of a form"),
        ("train[:0.5]", {}, "not of a form"),
        ("all[:50%]", {}, '"all" takes no slice'),
        (["train", "test"], {}, "one string"),
        ("train", {"only": ["imag"]}, "only= has .'imag'.*'objects/bbox'"),
        ("train", {"only": []}, "no names"),
        ("train", {"counts": "scan"}, "drop counts="),
        ("train", {"only": "text", "parse": "raw"}, "can't be combined"),
        ("train", {"steps": "columns", "parse": "raw"}, "can't be combined"),
        ("train", {"steps": "column"}, '"rows" or "columns"'),
    ],
)
def test_bad_arguments(zoo, split, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wt.from_tfds(zoo, split, **options)


def test_a_folder_that_is_not_one_dataset(zoo):
    (zoo.parent / "1.1.0.incomplete7").mkdir()
    assert texts(zoo.parent) == TEXTS
    (zoo.parent / "2.0.0").mkdir()
    with pytest.raises(ValueError, match=r"versions \['1.0.0', '2.0.0'\]"):
        wt.from_tfds(zoo.parent, "train")
    with pytest.raises(FileNotFoundError, match=r"neither dataset_info.*zoo"):
        wt.from_tfds(zoo.parent.parent, "train")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_label_files_as_editors_save_them(zoo, newline):
    text = newline.join(["\ufeffcafé ", "a\u2028b", "", "c", "", ""])
    (zoo / "label.labels.txt").write_bytes(text.encode())
    assert wt.from_tfds(zoo, "train").class_names == {"label": ["café", "a\u2028b", "c"]}


@pytest.mark.parametrize("content", [b"a\nb\n", b"a\nb\ncaf\xe9\n"])
def test_a_label_file_that_does_not_fit(zoo, content):
    (zoo / "label.labels.txt").write_bytes(content)
    with pytest.warns(UserWarning, match="class_names lacks 'label'.*label.labels.txt"):
        assert wt.from_tfds(zoo, "train").class_names == {}
