"""Pictures of any depth, sign and bands give their values, or say that they don't."""

import itertools
import random
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from pictures import chunk, encode, noise, png, tiff

from wds_tfrec.errors import ParseError
from wds_tfrec.images import Image, open_image, pillow
from wds_tfrec.tfds.pictures import decode_picture

pytestmark = pytest.mark.filterwarnings("error")

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]


def decode(data, *size, **options):
    return Image(*size, **options).sample("x", data, 0)["x"].transpose(1, 2, 0)


def assert_same(got, expected):
    assert got.dtype == expected.dtype and np.array_equal(got, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bands", [1, 2, 3, 4, 13])
def test_every_tiff_gives_its_stored_values(dtype, bands):
    values = noise(dtype, bands)
    for layout in itertools.product("<>", [False, True], [False, True], [0, 1, 2]):
        if layout[3] == 0 or bands in (2, 4):
            assert_same(decode(tiff(values, *layout), mode="stored"), values)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize("interlaced", [False, True])
def test_every_png_gives_its_stored_values(dtype, bands, interlaced):
    for shape in (1, 1), (5, 7), (90, 1), (120, 300):
        values = noise(dtype, bands, *shape)
        assert_same(decode(png(values, interlaced), mode="stored"), values)


def test_stored_values_are_cut_like_the_picture_and_stacked():
    flow, labels = noise("u2", 3, 20, 30), noise("u2", 3, 20, 30)[..., :1]
    options = {"size": (8, 9), "crop": "random", "flip": True}
    seeds = np.arange(6, dtype=np.uint64)
    flows = Image(mode="stored", **options).columns("x", [png(flow)] * 6, seeds)["x"]
    masks = Image(mode="mask16", **options).columns("x", [png(labels)] * 6, seeds)["x"]
    assert flows.shape == (6, 3, 8, 9) and flows.dtype == np.uint16
    assert np.array_equal(flows[:, :1], masks)
    with pytest.raises(ParseError, match="1 x uint16, and can't share a batch") as caught:
        Image(4, mode="stored").columns("x", [png(flow), png(labels)], None)
    assert caught.value.row == 1


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA", "maskRGB"])
@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i4", "f4", "f8"])
def test_numbers_with_no_scale_are_refused(mode, dtype):
    for size in None, 4:
        with pytest.raises(ParseError, match='mode="stored"'):
            decode(tiff(noise(dtype, 1)), size, mode=mode)


@pytest.mark.parametrize("write", [png, tiff, lambda values: tiff(values, ">", planar=True)])
def test_16_bit_colour_is_scaled_for_pictures_and_refused_for_labels(write):
    values = noise("u2", 3)
    assert np.abs(decode(write(values)) - values / 257).max() <= 1
    with pytest.raises(ParseError, match=r'3 x uint16; use mode="stored"'):
        decode(write(values), mode="maskRGB")


def test_labels_keep_their_sign_or_are_refused():
    for dtype in "i1", "i2", "i4":
        values = noise(dtype, 1)
        assert_same(decode(tiff(values, ">", True), mode="mask16"), values.astype(np.int32))
        with pytest.raises(ParseError, match="mask16"):
            decode(tiff(values), mode="mask")
    for values in noise("u4", 1), noise("f4", 1), noise("u1", 2):
        with pytest.raises(ParseError, match='mode="stored"'):
            decode(tiff(values), mode="mask16")


def test_ppm_and_jpeg_2000_give_their_values_or_an_error():
    deep, floats = noise("u2", 1), noise("f4", 1)
    assert_same(decode(b"P5 7 5 65535\n" + deep.byteswap().tobytes(), mode="stored"), deep)
    assert_same(decode(encode(deep[..., 0], "JPEG2000"), mode="stored"), deep)
    assert decode(b"P2 2 1 255\n3 200", mode="stored").ravel().tolist() == [3, 200]
    with pytest.raises(ParseError, match="float32"):
        decode(b"Pf 7 5 -1.0\n" + floats.tobytes())
    twelve_bits = bytearray(encode(deep[..., 0] >> 4, "JPEG2000", no_jp2=True))
    twelve_bits[42] = 11
    for data in b"P5 1 1 1023\n\1\0", b"P6 1 1 65535\n\1\2\3\4\5\6", bytes(twelve_bits):
        with pytest.raises(ParseError, match="would rescale"):
            decode(data, mode="stored")


def test_bands_that_are_left_out_are_a_warning():
    values = noise("u1", 5)
    with pytest.warns(UserWarning, match="5 bands, and only the first 3"):
        assert_same(decode(tiff(values)), values[..., :3])
    assert_same(decode(tiff(values[..., :4], extra=2)), values[..., :3])


@pytest.mark.parametrize(
    ("format", "dtype"), [("GIF", "u1"), ("PNG", "u1"), ("TIFF", "u1"), ("TIFF", "u2")]
)
def test_frames_that_are_left_out_are_a_warning(format, dtype):
    first, second = (noise(dtype, 2)[..., band].copy() for band in (0, 1))
    data = encode(first, format, save_all=True, append_images=[PIL.Image.fromarray(second)])
    with pytest.warns(UserWarning, match="only the first is decoded"):
        assert np.array_equal(decode(data, mode="L"), decode(encode(first), mode="L"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_tiffs_are_turned_like_plain_ones(orientation):
    plain = noise("u1", 1)[..., 0]
    upright = PIL.Image.fromarray(plain)
    upright.getexif()[274] = orientation
    data = encode(plain.astype(np.uint16), "TIFF", tiffinfo={274: orientation})
    assert np.array_equal(decode(data, mode="mask")[..., 0], PIL.ImageOps.exif_transpose(upright))


def test_bands_count_towards_the_pixel_limit(monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ParseError, match="13 bands of 7 x 5 pixels, and the limit is 100"):
        decode(tiff(noise("f4", 13)), mode="stored")


def test_tfds_images_keep_their_values_or_say_so():
    deep, floats = noise("u2", 3), noise("f4", 1)
    assert_same(decode_picture(tiff(deep), "uint16", (-1, -1, 3)), deep)
    assert_same(decode_picture(tiff(floats), "float32", (-1, -1, 1)), floats)
    with pytest.warns(UserWarning, match="loses its low bytes"):
        assert_same(decode_picture(png(deep), "uint8", (-1, -1, 3)), (deep >> 8).astype("u1"))
    for data, dtype in (tiff(floats), "uint8"), (tiff(floats), "uint16"), (png(deep), "float32"):
        with pytest.raises(ParseError, match=f"describes it as {dtype}"):
            decode_picture(data, dtype, (-1, -1, 1))


@pytest.mark.parametrize(
    ("stored", "mode"),
    [("RGB", "RGB"), ("P", "RGB"), ("RGBA", "RGB"), ("RGBA", "RGBA"), ("L", "L"), ("LA", "L")],
)
def test_libpng_gives_pillows_pixels(stored, mode, monkeypatch):
    ramps = np.add.outer(np.arange(150), np.arange(170))[..., None] + noise("u1", 4, 150, 170) // 32
    picture = PIL.Image.fromarray(ramps.astype(np.uint8))
    picture = picture.convert("RGB").convert("P") if stored == "P" else picture.convert(stored)
    data = encode(picture, **{"transparency": 3} if stored in ("P", "L") else {})
    # Chunks that hold no pixels must not change them.
    data = data[:33] + chunk(b"gAMA", struct.pack(">I", 20000)) + data[33:]
    expected = open_image(data, mode)
    monkeypatch.setattr(pillow, "open_image", None)
    assert np.array_equal(decode(data, mode=mode), np.atleast_3d(expected))
    for size in (150, 170), (131, 140), (20, 15), (200, 333):
        resized = np.atleast_3d(expected.resize(size[::-1], PIL.Image.BILINEAR))
        assert np.abs(decode(data, size, mode=mode).astype(int) - resized).max() <= 1


def test_pngs_that_only_pillow_puts_up_with_still_decode():
    values = noise("u1", 3)
    good, rows = png(values), b"".join(b"\0" + row.tobytes() for row in values)
    with_surplus = good[:33] + chunk(b"IDAT", zlib.compress(rows + bytes(10**6))) + good[-12:]
    for data in good[:-12], good + b"more", with_surplus:
        assert_same(decode(data), values)


def test_mutated_pngs_and_tiffs_decode_or_raise_our_error(monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10**5)
    warnings.simplefilter("ignore")
    rng, outcomes = random.Random(0), set()
    goods = [png(noise("u1", 3)), png(noise("u2", 4)), png(noise("u1", 3), filter_type=9)]
    goods += [tiff(noise("f4", 1)), tiff(noise("u2", 5), ">", True, True)]
    for _ in range(1500):
        data = bytearray(rng.choice(goods))
        for _ in range(rng.randint(0, 2)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 9])] = [rng.choice([0, 1, rng.randrange(256)])]
        try:
            picture = decode(bytes(data), 4, mode=rng.choice(["RGB", "stored"]))
            outcomes.add(picture.shape[:2])
        except ParseError:
            outcomes.add("refused")
    assert outcomes == {(4, 4), "refused"}


def test_good_and_bad_pngs_can_be_decoded_on_several_threads():
    values = noise("u1", 3, 60, 60)

    def outcome(data):
        try:
            return np.array_equal(decode(data), values)
        except ParseError:
            return "refused"

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(outcome, [png(values), png(values, filter_type=9)] * 200))
    assert outcomes == [True, "refused"] * 200
