"""Boxes, flips, modes, masks, formats and limits of `Image` and `open_image`."""

import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
from pictures import encode

from wds_tfrec.errors import ParseError
from wds_tfrec.format import RecordReader, parse_example
from wds_tfrec.images import Image, open_image, sniff
from wds_tfrec.images.boxes import random_box, uniform_draws

SEEDS = np.random.default_rng(0).integers(0, 2**64, 4000, np.uint64)


def decode(data, *size, **options):
    return Image(*size, **options).sample("x", data, 0)["x"]


@pytest.fixture(scope="module")
def samples(data):
    with RecordReader(open(data / "images.tfrecord", "rb"), "images") as reader:
        return {s["kind"].decode(): s for s in map(parse_example, reader)}


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1), ("RGBA", 4)])
def test_every_sample_decodes_unrotated(samples, mode, channels):
    datas = [sample["image/encoded"] for sample in samples.values()]
    pictures = Image(mode=mode).columns("x", datas, SEEDS[:11])["x"]
    resized = Image((24, 40), mode=mode).columns("x", datas, SEEDS[:11])["x"]
    assert resized.shape == (11, channels, 24, 40) and resized.dtype == np.uint8
    for kind, picture, same_size in zip(samples, pictures, resized, strict=True):
        assert picture.shape == ((channels, 1, 1) if kind == "one-pixel" else (channels, 24, 40))
        assert picture.dtype == np.uint8 and picture.flags.c_contiguous and picture.flags.writeable
        assert np.abs(picture.astype(int) - same_size).mean() <= 1, kind


def test_the_colour_samples_show_the_same_picture(samples):
    expected = decode(samples["png"]["image/encoded"]).astype(int)
    for kind in ("rgb", "cmyk", "progressive", "exif-rotated", "png-alpha", "webp"):
        assert np.abs(decode(samples[kind]["image/encoded"]) - expected).mean() < 12, kind


def test_16_bits_are_scaled_not_clipped(samples):
    data = samples["png-16-bit"]["image/encoded"]
    stored = np.asarray(open_image(data, None))
    assert stored.max() == 65535
    assert np.array_equal(decode(data, mode="RGB"), [np.rint(stored / 257)] * 3)
    assert np.array_equal(open_image(data, "L"), np.rint(stored / 257))


def test_only_strong_signatures_are_images(samples):
    kinds = [sniff(sample["image/encoded"]) for sample in samples.values()]
    assert kinds == ["jpeg"] * 6 + ["png"] * 4 + ["webp"]
    assert sniff(encode(np.zeros((2, 2), np.uint8), "GIF")) == "gif"
    for data in (samples["rgb"]["caption"], b"", b"\xff\xd8", b"GIFT", b"RIFF\0\0\0\0WAVEfmt "):
        assert sniff(data) is None


@pytest.mark.parametrize(
    ("width", "height", "scale", "ratio"),
    [
        (500, 375, (0.08, 1.0), (3 / 4, 4 / 3)),
        (60, 700, (0.08, 1.0), (3 / 4, 4 / 3)),  # often ends in the central box
        (9, 7, (0.3, 0.9), (0.5, 3.0)),
    ],
)
def test_boxes_are_distributed_as_torchvisions(width, height, scale, ratio):
    torch = pytest.importorskip("torch")
    get_params = pytest.importorskip("torchvision.transforms").RandomResizedCrop.get_params
    torch.manual_seed(0)
    blank = torch.empty(1, height, width)
    top, left, down, across = np.array([get_params(blank, scale, ratio) for _ in SEEDS]).T
    theirs = np.array([left, top, left + across, top + down])
    boxes = [random_box(width, height, scale, ratio, uniform_draws(s)) for s in SEEDS.tolist()]

    def measures(left, top, right, bottom):
        across, down = right - left, bottom - top
        return np.sort([left, top, right, bottom, across, down, across * down, across / down])

    for a, b in zip(measures(*np.array(boxes).T), measures(*theirs), strict=True):
        points = np.concatenate([a, b])
        gap = np.abs(a.searchsorted(points, "right") - b.searchsorted(points, "right")).max()
        assert gap / len(SEEDS) < 0.044  # Kolmogorov-Smirnov at p = 0.001


def test_half_are_flipped_whatever_the_box():
    datas = [encode(np.zeros((30, 40), np.uint8), "JPEG")] * 1000
    batch = Image(1, crop="random", flip=True, return_box=True).columns("x", datas, SEEDS[:1000])
    unflipped = Image(1, crop="random", return_box=True).columns("x", datas, SEEDS[:1000])
    assert 450 < batch["x/flipped"].sum() < 550 and not unflipped["x/flipped"].any()
    assert np.array_equal(batch["x/box"], unflipped["x/box"])


@pytest.mark.parametrize(
    ("size", "options", "box"),
    [
        (224, {}, [0, 0, 500, 376]),
        (224, {"crop": "center"}, [62, 0, 438, 376]),
        (224, {"crop": "center", "crop_fraction": 224 / 256}, [85, 23, 414, 352]),
        ((100, 200), {"crop": "center"}, [0, 63, 500, 313]),
        (None, {}, [0, 0, 500, 376]),
    ],
)
def test_fixed_boxes(size, options, box):
    image = Image(size, return_box=True, **options)
    sample = image.sample("x", encode(np.zeros((376, 500), np.uint8), "JPEG"), 5)
    assert sample["x/box"].tolist() == box and sample["x/size"].tolist() == [376, 500]
    assert not sample["x/flipped"] and not image.random


def test_an_image_and_its_mask_stay_aligned():
    labels = np.random.default_rng(0).integers(0, 4, (6, 8), np.uint8).repeat(32, 0).repeat(32, 1)
    photo, mask = encode(labels * 80, "JPEG", quality=95), encode(labels)
    options = {"crop": "random", "flip": True}
    photos = Image(64, mode="L", **options).columns("a", [photo] * 30, SEEDS[:30])["a"]
    masks = Image(64, mode="mask", **options).columns("b", [mask] * 30, SEEDS[:30])["b"]
    assert (np.rint(photos / 80) == masks).mean((1, 2, 3)).min() > 0.9
    assert len({mask.tobytes() for mask in masks}) == 30


@pytest.mark.parametrize("factor", [2, 5])
def test_a_mask_of_a_lower_resolution_gets_the_box_of_its_picture(factor):
    def boxes(data, **options):
        image = Image(1, crop="random", return_box=True, **options)
        return image.columns("x", [data] * 1500, SEEDS[:1500])["x/box"]

    small = boxes(encode(np.zeros((64, 80), np.uint8)), mode="mask")
    large = boxes(encode(np.zeros((64 * factor, 80 * factor), np.uint8), "JPEG"))
    assert np.abs(large / factor - small).max() <= 2


def test_masks_keep_their_values():
    indices = np.array([[0, 7, 255], [21, 1, 0]], np.uint8)
    palette = PIL.Image.fromarray(indices).convert("P")
    palette.putpalette(np.random.default_rng(0).bytes(768))
    deep = indices.astype(np.uint16) * 250
    colours = np.dstack([indices, 255 - indices, indices // 2])
    for data, mode, expected, dtype in [
        (encode(indices), "mask", [indices], np.uint8),
        (encode(palette), "mask", [indices], np.uint8),
        (encode(indices > 5), "mask", [indices > 5], np.uint8),
        (encode(indices.astype(np.uint16)), "mask", [indices], np.uint8),
        (encode(palette), "mask16", [indices], np.int32),
        (encode(deep), "mask16", [deep], np.int32),
        (encode(colours), "maskRGB", colours.transpose(2, 0, 1), np.uint8),
    ]:
        stored, enlarged = decode(data, mode=mode), decode(data, (6, 12), mode=mode)
        assert stored.dtype == enlarged.dtype == dtype
        assert np.array_equal(stored, expected)
        assert np.array_equal(enlarged, np.repeat(np.repeat(expected, 3, 1), 4, 2))
    assert decode(encode(deep), 1, mode="mask16").tolist() == [[[250]]]


def test_a_mask_that_would_lose_values_names_the_mode_to_use():
    with pytest.raises(ParseError, match=r"feature 'x'.*mask16"):
        decode(encode(np.array([[256]], np.uint16)), mode="mask")
    with pytest.raises(ParseError, match=r"stored as RGB.*maskRGB"):
        decode(encode(np.zeros((2, 2, 3), np.uint8)), mode="mask")


@pytest.mark.filterwarnings("error")
def test_a_palette_with_transparency_converts_without_a_warning():
    image = PIL.Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([10, 20, 30, 40, 50, 60])
    data = encode(image, transparency=b"\x80\x40")
    assert decode(data).tolist() == [[[10, 40]], [[20, 50]], [[30, 60]]]
    assert decode(data, mode="RGBA")[3].tolist() == [[128, 64]]


@pytest.mark.parametrize("format", ["PNG", "GIF", "BMP", "PPM", "TIFF"])
def test_other_formats_decode_and_are_refused_when_cut(format):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8)
    data = encode(pixels, format)
    assert np.array_equal(decode(data, mode="L"), [pixels])
    with pytest.raises(ParseError, match="feature 'x'"):
        decode(data[:-300], 8)


@pytest.mark.parametrize("data", [b"", b"BMW on a road", b"%!PS-Adobe-3.0 EPSF-3.0\n\x1b[2J"])
def test_what_is_no_image_is_an_error(data):
    with pytest.raises(ParseError, match="feature 'x'") as caught:
        decode(data, 8)
    assert str(caught.value).isprintable()


def claiming(side, format, **options):
    data = bytearray(encode(np.zeros((8, 8, 3), np.uint8), format, **options))
    if format == "PNG":
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    elif format == "GIF":
        data[6:10] = struct.pack("<HH", side, side)
    else:
        at = data.index(b"\xff\xc2" if options else b"\xff\xc0") + 5
        data[at : at + 4] = struct.pack(">HH", side, side)
    return bytes(data)


UNDER_A_CAP = """
import pickle, resource, sys
from wds_tfrec.images import Image
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 80 * 2**20,) * 2)
for data in pickle.load(sys.stdin.buffer):
    for image in (Image(), Image(8)):
        try:
            image.sample("x", data, 0)
        except ValueError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_too_many_pixels_are_refused_before_memory_is_taken():
    kinds = [("PNG", {}), ("GIF", {}), ("JPEG", {}), ("JPEG", {"progressive": True})]
    datas = [
        claiming(side, kind, **options) for side in (10_000, 65_000) for kind, options in kinds
    ]
    command = [sys.executable, "-c", UNDER_A_CAP]
    lines = subprocess.check_output(command, input=pickle.dumps(datas)).decode().splitlines()
    assert len(lines) == 16
    for line in lines:
        assert "the limit is 89,478,485" in line and "PIL.Image.MAX_IMAGE_PIXELS" in line


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_the_pixel_limit_can_be_set(format, monkeypatch):
    data = encode(np.zeros((10, 10), np.uint8), format)
    for limit in (100, None):
        monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", limit)
        assert decode(data, 4).shape == (3, 4, 4)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 99)
    with pytest.raises(ParseError, match="10 x 10 pixels, and the limit is 99"):
        decode(data, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"size": size}, "size must") for size in (0, 2.5, True, "8", (8,), (8, 0), 10**6)],
        ({"crop": "centre"}, "crop must"),
        ({"size": None, "crop": "random"}, "needs a size"),
        ({"flip": 0.5}, "flip must"),
        ({"seed": None}, "seed must"),
        ({"mode": "rgb"}, "mode must"),
        ({"filter": "lanczos"}, "filter must"),
        ({"filter": "lanczos3", "mode": "mask"}, "filter needs"),
        ({"missing": "zero"}, "missing must"),
        ({"missing": "zeros", "size": None}, "needs a size"),
        ({"missing": "zeros", "mode": "stored"}, "other than"),
        ({"crop": "letterbox", "fill": 256}, "fill must"),
        ({"fill": 114}, 'needs crop="letterbox"'),
        ({"crop": "random", "scale": (1, 0.5)}, "scale must"),
        ({"crop": "random", "ratio": 1}, "ratio must"),
        ({"crop": "center", "crop_fraction": 256}, "crop_fraction must"),
        ({"scale": (0.5, 1)}, 'need crop="random"'),
        ({"crop": "random", "crop_fraction": 0.9}, 'needs crop="center"'),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Image(**{"size": 8, **options})


def test_a_declaration_pickles_and_takes_an_empty_batch():
    image = pickle.loads(pickle.dumps(Image((4, 6), flip=True, return_box=True)))
    shapes = {key: column.shape for key, column in image.columns("x", [], SEEDS[:0]).items()}
    assert shapes == {"x": (0, 3, 4, 6), "x/box": (0, 4), "x/size": (0, 2), "x/flipped": (0,)}
    assert image.random
