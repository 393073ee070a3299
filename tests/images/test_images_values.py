"""Pictures of any depth, sign and bands give their values, or an error with the cure."""

import io
import itertools
import random
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile
from pictures import chunk, encode, noise, png, tiff

from wds_tfrec.errors import ParseError
from wds_tfrec.images import Image, open_image, pillow
from wds_tfrec.tfds.pictures import decode_picture

pytestmark = pytest.mark.filterwarnings("error")

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]
UNPACKS_BITS = [int(part) for part in imagecodecs.__version__.split(".")[:3]] >= [2026, 3, 6]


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


@pytest.mark.parametrize("mode", [None, "RGB", "L", "RGBA", "maskRGB"])
@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i4", "f4", "f8"])
def test_numbers_with_no_scale_are_refused(mode, dtype):
    for size in None, 4:
        with pytest.raises(ParseError, match='mode="stored"'):
            decode(tiff(noise(dtype, 1)), size, mode=mode)


@pytest.mark.parametrize("write", [png, tiff, lambda values: tiff(values, ">", planar=True)])
def test_16_bit_colour_is_scaled_for_pictures_and_refused_for_labels(write):
    values = noise("u2", 3)
    assert np.abs(decode(write(values), mode="RGB") - values / 257).max() <= 1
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


def by_tifffile(values, **options):
    if (bits := options.get("bitspersample", 8)) % 8:  # the oldest imagecodecs can't pack them
        each_bit = values[..., None] >> np.arange(bits)[::-1] & 1
        strip = np.packbits(each_bit.reshape(len(values), -1), axis=1).tobytes()
        options |= {"shape": values.shape, "dtype": values.dtype, "rowsperstrip": len(values)}
        values = iter([strip])
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(
    "data",
    [
        png(noise("u2", 1)),
        png(noise("u2", 3)),
        by_tifffile(noise("u2", 3), photometric="rgb"),
        by_tifffile(noise("u2", 1)[..., 0] >> 4, bitspersample=12 if UNPACKS_BITS else 16),
        by_tifffile(noise("u1", 4), photometric="rgb"),  # which calls the fourth band alpha
        tiff(noise("u1", 5)),
        encode(noise("u2", 1)[..., 0], "JPEG2000"),
        b"P6 1 1 65535\n\1\2\3\4\5\6",
    ],
    ids=range(8),
)
def test_more_bits_or_bands_are_flattened_only_in_a_named_mode(data, size):
    with pytest.raises(ParseError, match='mode="stored" to keep its values, or name mode="RGB"'):
        decode(data, size)
    assert decode(data, size, mode="RGB").shape[2] == 3


def test_pictures_that_rgb_holds_need_no_mode():
    colours = noise("u1", 3)
    for data in png(np.dstack([colours, colours[..., 0]])), tiff(colours), encode(colours, "BMP"):
        assert_same(decode(data), colours)
    assert decode(b"P5 1 1 15\n\x0f").tolist() == [[[255] * 3]]


def test_rgb_takes_only_bands_that_the_file_calls_colours():
    values = noise("u1", 5)
    assert_same(decode(tiff(values), mode="RGB"), values[..., :3])
    for bands in 3, 13:
        data = by_tifffile(noise("u1", bands), photometric="minisblack", planarconfig="contig")
        assert_same(decode(data, mode="stored"), noise("u1", bands))
        for mode in None, "RGB", "L", "maskRGB":
            with pytest.raises(ParseError, match='mode="stored"'):
                decode(data, mode=mode)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame_only_as_a_picture_in_a_named_mode(format):
    first, second = (noise("u1", 2)[..., band].copy() for band in (0, 1))
    more = {"save_all": True, "append_images": [PIL.Image.fromarray(second)], "lossless": True}
    data = encode(first, format, **more)
    assert np.array_equal(decode(data, mode="L")[..., 0], first)
    for mode, size in itertools.product([None, "mask", "maskRGB", "stored"], [None, 4]):
        with pytest.raises(ParseError, match=r'several frames.*Feature\("bytes"\)'):
            decode(data, size, mode=mode)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("options", [{}, {"volumetric": True, "tile": (16, 16)}])
def test_a_stack_of_pages_is_always_refused(dtype, options):
    data = by_tifffile(noise(dtype, 16, 6, 16), photometric="minisblack", **options)
    for mode in None, "RGB", "L", "mask16", "stored":
        with pytest.raises(ParseError, match="several frames or pages"):
            decode(data, mode=mode)
    with pytest.raises(ParseError, match="several frames or pages"):
        decode_picture(data, dtype.replace("u1", "uint8").replace("u2", "uint16"), (-1, -1, 1))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_reduced_copies_are_no_pages(dtype):
    values = noise(dtype, 1, 16, 16)
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for step in 1, 2, 4:
            writer.write(values[::step, ::step, 0], subfiletype=int(step > 1))
    assert_same(decode(file.getvalue(), mode="stored"), values)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 12, 16])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_grey_tiffs_give_their_numbers_as_labels_and_their_shades_as_pictures(bits, photometric):
    numbers = (noise("u2", 1) >> 16 - bits).astype("u2" if bits > 8 else "u1")
    stored = numbers[..., 0].astype(bool) if bits == 1 else numbers[..., 0]
    data = by_tifffile(stored, photometric=photometric, bitspersample=bits)
    if bits % 8 and not UNPACKS_BITS and (bits, photometric) != (1, "minisblack"):
        with pytest.raises(ParseError, match=f"of {bits} bits needs imagecodecs 2026.3.6"):
            decode(data, mode="stored")
        return
    assert_same(decode(data, mode="stored"), numbers)
    assert_same(decode(data, mode="mask16"), numbers.astype(np.int32))
    shades = numbers / (2**bits - 1)
    shades = 1 - shades if photometric == "miniswhite" else shades
    assert np.abs(decode(data, mode="L") - 255 * shades).max() <= 0.5


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_grey_png_of_few_bits_gives_its_numbers(bits):
    header = chunk(b"IHDR", struct.pack(">II5B", 2, 1, bits, 0, 0, 0, 0))
    row = (1 << bits | 2**bits - 1) << 8 - 2 * bits
    body = chunk(b"IDAT", zlib.compress(bytes([0, row]))) + chunk(b"IEND", b"")
    data = b"\x89PNG\r\n\x1a\n" + header + body
    assert decode(data, mode="mask").ravel().tolist() == [1, 2**bits - 1]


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


def test_tfds_images_keep_their_values_or_are_refused():
    deep, floats = noise("u2", 3), noise("f4", 1)
    assert_same(decode_picture(tiff(deep), "uint16", (-1, -1, 3)), deep)
    assert_same(decode_picture(tiff(floats), "float32", (-1, -1, 1)), floats)
    for data, dtype in [
        (tiff(floats), "uint8"),
        (tiff(floats), "uint16"),
        (png(deep), "uint8"),
        (png(deep), "float32"),
    ]:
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
