"""Letterboxes, missing pictures, Lanczos3, and the boxes that a seed must keep."""

import json
import os
import subprocess
import zlib

import numpy as np
import PIL.Image
import pytest
import torch
from pictures import encode, noise

import wds_tfrec as wt
from wds_tfrec.errors import ParseError
from wds_tfrec.images import Image, boxes, compiled

SEEDS = np.arange(300, dtype=np.uint64) * np.uint64(0x123456789ABCDEF1)


@pytest.fixture(params=["compiled", "python"])
def decoder(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(compiled, "jpeg", None)
    elif compiled.jpeg is None:
        pytest.skip("the decoder is not compiled")


@pytest.mark.parametrize(
    ("options", "checksum"),
    [
        ({"crop": "random", "flip": True}, 1680805915),
        ({"crop": "random", "scale": (0.9, 0.9), "ratio": (1, 1)}, 1194619303),
        ({"crop": "random", "scale": (0.3, 1.5), "ratio": (0.2, 3)}, 2671057669),
        ({"crop": "center", "crop_fraction": 0.875, "flip": True}, 1077945115),
    ],
)
def test_seeds_keep_their_boxes(decoder, options, checksum):
    sizes = [(1, 1), (7, 9), (256, 256), (375, 500), (700, 60), (33, 901)]
    datas = [encode(np.zeros(size, np.uint8), "JPEG") for size in sizes] * 50
    batch = Image((4, 6), return_box=True, **options).columns("x", datas, SEEDS)
    table = np.column_stack([batch["x/box"], batch["x/size"], batch["x/flipped"]])
    assert zlib.crc32(table.astype("<i8").tobytes()) == checksum


@pytest.mark.skipif(compiled.jpeg is None, reason="the decoder is not compiled")
def test_the_compiled_cuts_equal_pythons():
    rng = np.random.default_rng(0)
    for _ in range(300):
        height, width = rng.integers(1, 13, 2).tolist()
        scale, ratio = np.sort(rng.uniform(0.01, 1.2, 2)), np.sort(rng.lognormal(0, 1, 2))
        numbers = [*scale.tolist(), *ratio.tolist(), float(rng.choice([1, 0.5, 0.875]))]
        framing = boxes.Framing(int(rng.integers(4)), True, height, width, *numbers)
        sizes, seeds = rng.integers(1, 90, (40, 2)).tolist(), rng.integers(0, 2**64, 40, np.uint64)
        out = np.empty((40, 1, height, width), np.uint8)
        cuts = np.empty((40, boxes.CUT_LENGTH), np.int64)
        sources = [np.zeros((*size, 1), np.uint8) for size in sizes]
        assert compiled.jpeg.decode(sources, seeds, out, cuts, framing, 1, False, 1e6) == []
        for (down, across), seed, cut in zip(sizes, seeds.tolist(), cuts.tolist(), strict=True):
            assert tuple(cut) == boxes.choose_cut(framing, across, down, seed)


@pytest.mark.parametrize(
    ("format", "mode"), [("JPEG", "RGB"), ("PNG", "L"), ("PNG", "mask"), ("TIFF", "stored")]
)
@pytest.mark.parametrize(
    ("stored", "size", "window"),
    [
        ((480, 640), 224, [0, 28, 224, 196]),
        ((180, 320), 224, [0, 49, 224, 175]),
        ((100, 30), (20, 41), [17, 0, 23, 20]),
        ((3, 2), 10, [2, 0, 8, 10]),
        ((1, 900), 8, [0, 3, 8, 4]),
        ((16, 16), 8, [0, 0, 8, 8]),
    ],
)
def test_a_letterbox_keeps_the_aspect_and_pads(decoder, format, mode, stored, size, window):
    image = Image(size, crop="letterbox", fill=114, mode=mode, return_box=True)
    sample = image.sample("x", encode(np.full(stored, 200, np.uint8), format), 0)
    expected = np.full_like(sample["x"], 114)
    expected[:, window[1] : window[3], window[0] : window[2]] = 200
    assert np.array_equal(sample["x"], expected) and sample["x/window"].tolist() == window
    assert sample["x/box"].tolist() == [0, 0, stored[1], stored[0]]


def documented(heading):
    """The names that the first program under a heading of the manual defines."""
    path = os.path.join(os.path.dirname(__file__), "../../docs/images.md")
    with open(path) as file:
        source = file.read().split(f"## {heading}\n")[1].split("```python\n")[1].split("```")[0]
    exec(source, names := {"wt": wt})
    return names


@pytest.mark.parametrize(
    "options", [{"crop": "letterbox"}, {"crop": "random", "scale": (0.7, 1)}, {"crop": "center"}]
)
def test_the_documented_function_moves_boxes_with_the_picture(decoder, options):
    pixels = np.zeros((90, 161, 3), np.uint8)
    pixels[30:50, 50:90] = 255
    image = Image((64, 70), flip=True, return_box=True, **options)
    move_boxes = documented("Bounding boxes")["move_boxes"]
    for seed in range(8):
        sample = image.sample("image", encode(pixels), seed)
        sample["boxes"] = np.array([[50, 30, 90, 50]], np.float32)
        rows, columns = np.nonzero(sample["image"][0] > 127)
        seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert np.abs(move_boxes(sample)["boxes"][0] - seen).max() <= 0.6


def test_the_documented_function_makes_torchvision_transform_a_picture_and_its_mask():
    augment = documented("Further augmentation")["augment"]
    labels = np.kron(np.eye(4, dtype=np.uint8), np.ones((16, 16), np.uint8))
    image, mask = (torch.from_numpy(each[None]) for each in (labels * 200, labels))
    torch.manual_seed(0)
    results = [augment({"image": image, "labels": mask}) for _ in range(4)]
    assert not all(torch.equal(result["labels"], mask) for result in results)
    assert all(torch.equal(result["image"] > 80, result["labels"] == 1) for result in results)


@pytest.mark.parametrize(
    "options", [{}, {"mode": "mask16"}, {"mode": "RGBA"}, {"crop": "letterbox", "fill": 9}]
)
def test_missing_pictures_are_zeros_and_marked(decoder, options):
    grey = np.full((6, 8), 77, np.uint8)
    datas = [b"", encode(grey, "JPEG"), b"", encode(grey)]
    batch = Image(4, missing="zeros", **options).columns("x", datas, None)
    assert batch["x/present"].dtype == bool
    assert batch["x/present"].tolist() == [False, True, False, True]
    assert not batch["x"][::2].any()
    assert np.array_equal(
        batch["x"][1::2], Image(4, **options).columns("x", datas[1::2], None)["x"]
    )
    with pytest.raises(ParseError, match='empty.*missing="zeros"') as caught:
        Image(4, **options).columns("x", datas[1:], None)
    assert caught.value.row == 1
    with pytest.raises(ParseError, match="not an image"):
        Image(4, missing="zeros", **options).columns("x", [b"\0"], None)


def test_an_absent_feature_counts_as_missing(tmp_path):
    with wt.TFRecordWriter(tmp_path / "s") as writer:
        for record in {"x": encode(noise("u1", 3))}, {"x": b""}, {"other": 1}:
            writer.write(record)
    dataset = wt.TFRecordDataset(str(tmp_path / "s"), features={"x": Image(4, missing="zeros")})
    assert [sample["x/present"] for sample in dataset] == [True, False, False]
    assert next(iter(dataset.batched(3)))["x/present"].tolist() == [True, False, False]


def test_the_first_bad_row_is_named_whatever_its_format(decoder):
    jpeg, png = encode(noise("u1", 3, 40, 40), "JPEG"), encode(noise("u1", 3, 40, 40))
    for datas in [png, png[:-99], jpeg[:-99]], [jpeg, jpeg[:-99], png[:-99]]:
        with pytest.raises(ParseError) as caught:
            Image(8).columns("x", datas, None)
        assert caught.value.row == 1


def stripes(height, width):
    """Black and white edges, at which Lanczos overshoots, beside noise."""
    pixels = noise("u1", 3, height, width).copy()
    pixels[:, : width // 2] = (
        (np.indices((height, width // 2)) // 5 % 2).sum(0)[..., None] % 2 * 255
    )
    return pixels


TENSORFLOW = """
import json, sys, tensorflow as tf
pixels, sizes = json.load(sys.stdin)
resized = [tf.image.resize(pixels, size, "lanczos3", antialias=True) for size in sizes]
print(json.dumps([tf.clip_by_value(result, 0, 255).numpy().tolist() for result in resized]))
"""


@pytest.mark.skipif(compiled.jpeg is None, reason="the decoder is not compiled")
def test_lanczos3_is_within_a_level_of_tensorflows():
    if not (python := os.environ.get("WDS_TFREC_TENSORFLOW_PYTHON")):
        pytest.skip("needs TensorFlow")
    pixels, sizes = stripes(64, 80), [(56, 56), (64, 80), (17, 21), (5, 3), (100, 131)]
    question = json.dumps([pixels.tolist(), sizes])
    answer = subprocess.check_output([python, "-c", TENSORFLOW], input=question, text=True)
    for size, theirs in zip(sizes, json.loads(answer), strict=True):
        ours = Image(size, filter="lanczos3").sample("x", encode(pixels), 0)["x"]
        assert np.abs(ours.transpose(1, 2, 0) - np.array(theirs)).max() < 0.6, size


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [(56, 56), (9, 11), (100, 131)])
def test_lanczos3_is_close_to_pillows(decoder, format, size):
    data = encode(stripes(64, 80) // 2 + 64, format, quality=95, subsampling=0)
    whole = PIL.Image.fromarray(Image().sample("x", data, 0)["x"].transpose(1, 2, 0))
    ours = Image(size, filter="lanczos3").sample("x", data, 0)["x"].transpose(1, 2, 0)
    assert np.abs(ours.astype(int) - whole.resize(size[::-1], PIL.Image.LANCZOS)).max() <= 3
