import io
import json
import shutil

import numpy as np
import PIL.Image
import pytest

import wds_tfrec as wt
from wds_tfrec.cli import main

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


def png(colour, size=(20, 20)):
    PIL.Image.new("RGB", size, colour).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


@pytest.fixture
def preview(tmp_path, capsys):
    """The report, and the colour in the middle of each tile of the first row."""

    def run(records, *options, status=0):
        with wt.TFRecordWriter(tmp_path / "shard") as writer:
            for record in records:
                writer.write(record)
        sheet = tmp_path / "sheet.png"
        arguments = [str(tmp_path / "shard"), "-o", str(sheet), "--size", "64", "--json", *options]
        assert main(["preview", *arguments]) == status
        output = capsys.readouterr()
        if status == 2:
            assert not sheet.exists()
            return output.err
        with PIL.Image.open(sheet) as image:
            colours = [image.getpixel((x, 40)) for x in range(40, image.width, 72)]
        return json.loads(output.out), colours

    return run


def labelled():
    return [
        {"image": png(c), "mask": png("black", (2, 2)), "class/label": n, "width": 20, "id": "名\n"}
        for n, c in enumerate(COLOURS)
    ]


def test_the_picture_and_labels_are_found(preview):
    report, colours = preview(labelled())
    assert (report["image"], colours) == ("image", COLOURS)
    assert report["tiles"][2] == {"key": "0:2", "labels": {"class/label": "2", "id": "名\n"}}


def test_flags_override_the_choice(preview):
    report, colours = preview(labelled(), "--image", "mask", "--label", "width")
    assert colours == [(0, 0, 0)] * 3
    assert report["tiles"][0]["labels"] == {"width": "20"}


def test_tiles_come_from_all_over_a_sorted_shard(preview):
    assert preview([{"x": png(c)} for c in COLOURS for _ in range(50)], "-n", "3")[1] == COLOURS


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_raw_pixels_with_a_stated_shape(preview, order):
    arrays = [np.full((8, 9, 3), colour, np.uint8).transpose(order) for colour in COLOURS]
    assert preview([{"data": a.tobytes(), "shape": a.shape} for a in arrays])[1] == COLOURS


def test_a_broken_picture_is_marked_and_named(preview):
    records = [
        {"x": png(COLOURS[0])},
        {"x": png(COLOURS[1])[:50]},
        {"y": 1},
        {"x": png(COLOURS[2])},
    ]
    report, colours = preview(records, status=1)
    assert colours == [COLOURS[0], (238, 238, 238), COLOURS[2]]
    assert ["record 1, " in problem for problem in report["problems"]] == [True]


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"x": 1}], [], "No feature seems to hold pictures"),
        ([{"x": 1}], ["--image", "x"], "'x' does not hold pictures"),
        ([{"x": 1}], ["--label", "y"], "feature 'y'. There are: ['x']"),
        ([{"x": 1}], ["--count", "0"], "from 1 to 400"),
        ([{"x": 1}], ["--size", "100000"], "from 32 to 512"),
        ([b"plain text"], [], "no Example"),
        ([], [], "no Example"),
    ],
)
def test_mistakes(preview, records, options, message):
    assert message in preview(records, *options, status=2)


def test_every_kind_of_picture_and_never_over_a_shard(data, tmp_path, capsys):
    shard = str(shutil.copy(data / "images.tfrecord", tmp_path / "shard.png"))
    assert main(["preview", shard, "-o", shard]) == 2
    assert "is one of the shards" in capsys.readouterr().err
    assert main(["preview", shard, "-o", str(tmp_path / "sheet.jpg")]) == 0
    assert "11 pictures of 'image/encoded'" in capsys.readouterr().out
