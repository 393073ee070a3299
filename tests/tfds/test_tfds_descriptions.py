"""Older forms of features.json, and records that don't fit theirs."""

import io
import json
import tracemalloc
import zlib

import numpy as np
import PIL.Image
import pytest
import webdataset as wds
from shards import plain

import wds_tfrec as wt
from wds_tfrec.features.serialize import serialize
from wds_tfrec.format import NATIVE, Records

PACKAGE = "tensorflow_datasets.core.features."


def old(name, **content):
    return {"type": PACKAGE + name, "content": content}


def old_dict(**features):
    return old("features_dict.FeaturesDict", **features)


def old_tensor(dtype, shape=(), **content):
    return old("feature.Tensor", dtype=dtype, shape=shape, **content)


def old_sequence(feature, kind="sequence_feature.Sequence"):
    return old(kind, feature=feature, length=None)


def old_image(shape=(None, None, 3), dtype="uint8"):
    return old("image_feature.Image", shape=shape, dtype=dtype, encoding_format=None)


def old_steps(length=None, **features):
    return old("dataset_feature.Dataset", feature=old_dict(**features), length=length)


def ragged(key, lengths):
    return {f"{key}/ragged_flat_values": [1] * sum(lengths), f"{key}/ragged_row_lengths_0": lengths}


def png(pixels):
    file = io.BytesIO()
    PIL.Image.fromarray(np.array(pixels, np.uint8)).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(description, *records, handler=wds.reraise_exception, **options):
        (tmp_path / "features.json").write_text(json.dumps(description))
        with wt.TFRecordWriter(tmp_path / "shard") as writer:
            for record in records:
                writer.write(record)
        features = wt.tfds_features(tmp_path / "features.json", **options)
        return wt.TFRecordDataset(tmp_path / "shard", features=features, handler=handler)

    return load


def test_the_form_without_protobuf(load):
    description = old_dict(
        type=old("class_label_feature.ClassLabel", num_classes=None),
        rows=old_tensor("int16", [None, 2]),
        packed=old_tensor("uint8", [2], encoding="zlib"),
        text=old("text_feature.Text"),
        tokens=old("text_feature.Text", use_encoder=True),
        image=old_image(),
        mask=old("labeled_image.LabeledImage", labels=2, shape=[None, None, 1], dtype="uint8"),
        video=old("video_feature.Video", shape=[None, 1, 1, 1], encoding_format="png"),
        audio=old("audio_feature.Audio", shape=[None], dtype="int64", file_format="wav"),
        box=old("bounding_boxes.BBoxFeature"),
        pair=old("translation_feature.Translation", languages=["de"]),
        many=old("translation_feature.TranslationVariableLanguages", languages=None),
        steps=old_sequence(old_dict(done=old_tensor("bool")), "dataset_feature.Dataset"),
    )
    record = {"type": 1, "rows": [1, 2], "packed": zlib.compress(b"\1\2"), "text": "é"}
    record |= {"tokens": [5], "image": png([[7]]), "mask": png([[1]]), "video": [png([[3]])] * 2}
    record |= {"audio": [-1], "box": [0.5] * 4, "pair/de": "ja", "steps/done": [1]}
    [sample] = load(description, record | {"many/language": "fr", "many/translation": "oui"})
    assert plain({key: sample[key] for key in description["content"]}) == {
        "type": ("int64", 1),
        "rows": ("int16", [[1, 2]]),
        "packed": ("uint8", [1, 2]),
        "text": "é",
        "tokens": ("int64", [5]),
        "image": ("uint8", [[[7, 7, 7]]]),
        "mask": ("uint8", [[[1]]]),
        "video": ("uint8", [[[[3]]], [[[3]]]]),
        "audio": ("int64", [-1]),
        "box": ("float32", [0.5] * 4),
        "pair": {"de": "ja"},
        "many": {"language": ["fr"], "translation": ["oui"]},
        "steps": [{"done": True}],
    }


def test_json_inside_json_and_field_names_as_in_the_proto(load):
    audio = {"shape": {"dimensions": ["-1"]}, "dtype": "int16", "encoding": "BYTES"}
    inner = {
        "audio": {"python_class_name": PACKAGE + "audio_feature.Audio", "audio": audio},
        "tokens": {
            "pythonClassName": PACKAGE + "text_feature.Text",
            "jsonFeature": {"json": '{"use_encoder": true}'},
        },
        "mine": {"pythonClassName": "my.Image", "tensor": {"dtype": "int8", "shape": {}}},
    }
    description = {
        "type": PACKAGE + "features_dict.FeaturesDict",
        "content": json.dumps({"features": inner}),
        "proto_cls": "tensorflow_datasets.FeaturesDict",
    }
    [sample] = load(description, {"audio": b"\xff\xff", "tokens": [4], "mine": 3})
    assert [plain(sample[key]) for key in inner] == [("int16", [-1]), ("int64", [4]), ("int8", 3)]


def test_a_class_of_the_users_own_is_never_imported_and_can_be_left_out(load):
    description = old_dict(id=old_tensor("int64"), mesh={"type": "this.Mesh", "content": {}})
    with pytest.raises(ValueError, match=r"'mesh'.*'this.Mesh'.*only="):
        load(description)
    assert [s["id"] for s in load(description, {"id": 4, "mesh/faces": 1}, only="id")] == [4]


def test_images_of_several_sizes_are_a_list(load):
    description = old_dict(views=old_sequence(old_image([None, None, 1])))
    [sample] = load(description, {"views": [png([[1]]), png([[2, 3]])]})
    assert [view.tolist() for view in sample["views"]] == [[[[1]]], [[[2], [3]]]]


def test_an_absent_sequence_is_empty_unless_the_record_is_of_another_dataset(load):
    description = old_dict(rows=old_sequence(old_tensor("int32", [2])), id=old_tensor("int64"))
    [sample] = load(description, {"id": 1})
    assert sample["rows"].shape == (0, 2)
    with pytest.raises(wt.DataError, match=r"record 0.*lacks \['rows'\] and has \['lines'\]"):
        list(load(description, {"id": 1, "lines": [1, 2]}))


@pytest.mark.parametrize(
    ("feature", "good", "bad", "message"),
    [
        (old_image(), {"x": png([[1]])}, {"x": b"no"}, "'x'.*not an image"),
        (old_tensor("int8"), {"x": 1}, {"x": 300}, "'x'.*300"),
        (old_tensor("int8"), {"x": 1}, {}, "does not fit the record, which lacks .'x'"),
        (old_tensor("int8"), {"x": 1}, b"\xff", "not an Example"),
        (
            old_tensor("int8", [None, None], encoding="bytes"),
            {"x/value": b"ab", "x/shape": [1, 2]},
            {"x/value": b"ab", "x/shape": [2**40, 2**40]},
            "'x'",
        ),
        (
            old_sequence(old_sequence(old_tensor("int8"))),
            {"x/ragged_flat_values": [1], "x/ragged_row_lengths_0": [1]},
            {"x/ragged_flat_values": [1], "x/ragged_row_lengths_0": [2, -1]},
            "'x'.*row lengths",
        ),
        (
            old_sequence(
                old_dict(a=old_tensor("int8"), b=old_tensor("int8")), "dataset_feature.Dataset"
            ),
            {"x/a": [1], "x/b": [1]},
            {"x/a": [1], "x/b": [1, 2]},
            "'x'.*differ in length",
        ),
        (
            old_sequence(old_steps(a=old_tensor("int8"), b=old_tensor("int8"))),
            ragged("x/a", [1, 1]) | ragged("x/b", [1, 1]),
            ragged("x/a", [1, 1]) | ragged("x/b", [2, 0]),
            "'x'.*differ in length",
        ),
    ],
)
@pytest.mark.parametrize("steps", ["rows", "columns"])
def test_a_bad_record_is_named_and_can_be_skipped(load, feature, good, bad, message, steps):
    dataset = load(old_dict(x=feature), good, bad, good, steps=steps)
    for chain in (dataset, dataset.batched(3)):
        with pytest.raises(wt.DataError, match=f"shard, record 1, .*{message}"):
            list(chain)
    [batch] = load(old_dict(x=feature), good, bad, good, handler=wds.ignore_and_continue).batched(3)
    assert batch["__key__"] == ["0:0", "0:2"]


@pytest.mark.parametrize(
    "description",
    [
        [],
        {"name": "mnist", "splits": []},
        old_dict(),
        old_tensor("int8"),
        old_dict(x=old_tensor("int8", ["wide"])),
        old_dict(x=old_tensor("int8", [1.5])),
        old_dict(x=old_tensor("int8", encoding="lz4")),
        old_dict(x=old_image(dtype="int64")),
        old_dict(x={"type": PACKAGE + "text_feature.Text", "content": "[" * 100_000}),
    ],
)
def test_what_is_no_description_names_the_file(load, description):
    with pytest.raises(ValueError, match=r"features\.json (is not|must describe)"):
        load(description)


def robot_parser(folder, length=None, **options):
    steps = old_steps(length, used=old_image(), unused=old_image(), x=old_tensor("float32", [500]))
    description = old_dict(steps=steps, note=old("text_feature.Text"))
    (folder / "features.json").write_text(json.dumps(description))
    return wt.tfds_features(
        folder / "features.json", steps="columns", decode_images=False, **options
    )


def robot_record(**others):
    cameras = {"steps/used": [bytes(1000)] * 4, "steps/unused": [bytes(500_000)] * 4}
    return serialize(cameras | {"steps/x": np.zeros((4, 500))} | others)


@pytest.mark.parametrize("length", [None, 4])
@pytest.mark.parametrize(("name", "size"), [("used", 4000), ("x", 8000)])
def test_a_column_keeps_nothing_else_alive(tmp_path, length, name, size):
    parser = robot_parser(tmp_path, length)
    parser.sample(robot_record(note="x"), 0)  # so that what is made once is not counted
    tracemalloc.start()
    try:
        records = Records.of([robot_record(note="x") for _ in range(10)])
        kept = parser.columns(records, None)["steps"][3][name]
        del records
        assert len(kept) == 4
        assert size < tracemalloc.get_traced_memory()[0] < size + 30_000
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(not NATIVE, reason="protobuf copies the whole record")
@pytest.mark.parametrize("others", [{"note": "x"}, {}], ids=["complete", "lacking its text"])
def test_a_camera_that_only_leaves_out_is_never_copied(tmp_path, others):
    parser, payload = robot_parser(tmp_path, only=["steps/used", "note"]), robot_record(**others)
    tracemalloc.start()
    try:
        assert parser.sample(payload, 0)["steps"] == {"used": [bytes(1000)] * 4}
        assert tracemalloc.get_traced_memory()[1] < 400_000
    finally:
        tracemalloc.stop()
