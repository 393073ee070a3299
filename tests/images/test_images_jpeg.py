"""Pixels against Pillow's on the same box, and damaged JPEGs, on every decoder."""

import functools
import io
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest

from wds_tfrec.errors import ParseError
from wds_tfrec.images import Image, active_paths, boxes, compiled, open_image

NATIVE = compiled.jpeg
needs_native = pytest.mark.skipif(NATIVE is None, reason="the JPEG decoder is not compiled")

KINDS = {
    "4:2:0": {"subsampling": 2},
    "4:2:2": {"subsampling": 1},
    "4:4:4": {"subsampling": 0},
    "grey": {"mode": "L"},
    "progressive": {"progressive": True},
    "progressive grey": {"progressive": True, "mode": "L"},
    "optimised": {"optimize": True},
    "quality 100": {"quality": 100},
    "quality 20": {"quality": 20},
    "restarts": {"restart_marker_blocks": 3},
}


@pytest.fixture(params=["vector", "portable", "pillow"])
def decoder(request, monkeypatch):
    if request.param == "pillow":
        monkeypatch.setattr(compiled, "jpeg", None)
    elif NATIVE is None:
        pytest.skip("the JPEG decoder is not compiled")
    elif request.param == "portable":
        portable = SimpleNamespace(decode=functools.partial(NATIVE.decode, portable=True))
        monkeypatch.setattr(compiled, "jpeg", portable)


def scene(width, height, seed=0):
    """Like a photograph: colours that change slowly, under brightness with edges and grain."""
    rng = np.random.default_rng(seed)

    def patches(side, channels, resample):
        coarse = rng.integers(0, 256, (height // side + 2, width // side + 2, channels), np.uint8)
        return np.atleast_3d(
            PIL.Image.fromarray(coarse.squeeze()).resize((width, height), resample)
        )

    pixels = 0.6 * patches(24, 3, PIL.Image.BICUBIC) + 0.3 * patches(9, 1, PIL.Image.NEAREST)
    return PIL.Image.fromarray((pixels + rng.integers(0, 16, (height, width, 1))).astype(np.uint8))


def jpeg(picture, mode="RGB", **options):
    stream = io.BytesIO()
    picture.convert(mode).save(stream, "JPEG", **{"quality": 90, **options})
    return stream.getvalue()


def seeds(count):
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64)


def run_native(sources, shape, seed, lanczos=False, **switches):
    """The result and pictures of one call, with a box of any shape that is the same for all."""
    out = np.zeros((len(sources), *shape), np.uint8)
    cuts = np.zeros((len(sources), boxes.CUT_LENGTH), np.int64)
    framing = boxes.Framing(boxes.RANDOM, True, *shape[1:], 0.001, 1, 0.02, 50, 1)
    same = np.full(len(sources), seed, np.uint64)
    options = framing, shape[0], lanczos, 10**6
    return NATIVE.decode(sources, same, out, cuts, *options, **switches), out


def assert_like_pillow(data, size, count=6, *, mean=1.0, worst=16, mode="RGB", crop="random"):
    image = Image(size, crop=crop, flip=True, mode=mode, return_box=True)
    batch = image.columns("x", [data] * count, seeds(count))
    whole = PIL.Image.open(io.BytesIO(data)).convert(mode)
    for pixels, box, flipped in zip(batch["x"], batch["x/box"], batch["x/flipped"], strict=True):
        expected = np.atleast_3d(whole.crop(tuple(box)).resize(size[::-1], PIL.Image.BILINEAR))
        expected = (expected[:, ::-1] if flipped else expected).transpose(2, 0, 1)
        assert pixels.shape == expected.shape
        difference = np.abs(pixels.astype(int) - expected)
        assert difference.mean() <= mean and difference.max() <= worst, box


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("kind", KINDS)
def test_pixels_are_within_one_level_of_pillow_on_average(decoder, kind, mode):
    assert_like_pillow(jpeg(scene(203, 157), **KINDS[kind]), (96, 101), mode=mode)


@pytest.mark.parametrize("kind", ["4:2:0", "4:2:2", "4:4:4", "grey", "progressive"])
@pytest.mark.parametrize("size", [(200, 250), (90, 120), (40, 50), (3, 2), (1, 1), (400, 7)])
def test_reduced_scales_are_within_four_levels(decoder, kind, size):
    data = jpeg(scene(811, 603), **KINDS[kind])
    assert_like_pillow(data, size, 3, mean=4, worst=32)


@pytest.mark.parametrize("stored", [(1, 1), (2, 1), (1, 9), (7, 7), (17, 15), (33, 47), (900, 3)])
@pytest.mark.parametrize("crop", [None, "center", "random"])
def test_small_and_odd_pictures_are_enlarged(decoder, stored, crop):
    for kind in ("4:4:4", "grey", "progressive grey"):
        assert_like_pillow(jpeg(scene(*stored), **KINDS[kind]), (50, 67), 3, crop=crop)
    # With a few colour samples in all, it shows that we interpolate once and Pillow twice.
    assert_like_pillow(jpeg(scene(*stored)), (50, 67), 3, crop=crop, mean=8, worst=40)


@pytest.mark.parametrize(
    ("kind", "factors"), [("4:2:2", 0x12), ("4:2:0", 0x41), ("4:2:0", 0x14), ("grey", 0x22)]
)
def test_subsamplings_that_pillow_does_not_write(decoder, kind, factors):
    """Other factors with as many blocks make a valid JPEG of the same blocks, rearranged."""
    tinted = PIL.Image.blend(scene(96, 96).convert("L").convert("RGB"), scene(96, 96), 0.1)
    data = bytearray(jpeg(tinted, **KINDS[kind]))
    data[data.index(b"\xff\xc0") + 11] = factors
    assert_like_pillow(bytes(data), (64, 64))


def test_a_flat_colour_survives_the_widest_filter(decoder):
    data = jpeg(PIL.Image.new("L", (60_000, 2), 201), "L")
    assert Image((2, 1)).sample("x", data, 0)["x"].tolist() == [[[201], [201]]] * 3


@needs_native
@pytest.mark.parametrize("quality", [5, 75, 100])
def test_all_codings_and_both_instruction_sets_give_the_same_bytes(quality):
    """A progressive JPEG has the same coefficients, and libjpeg's own Huffman decoder reads it."""
    rng = random.Random(quality)
    noise = PIL.Image.frombytes("RGB", (150, 70), rng.randbytes(150 * 70 * 3))
    picture = scene(150, 130)
    picture.paste(noise, (0, 30))  # long codes, and blocks that use all their coefficients
    for subsampling in range(3):
        datas = [
            jpeg(picture, quality=quality, subsampling=subsampling, **KINDS[kind])
            for kind in ("progressive", "optimised", "restarts")
        ] + [jpeg(picture, quality=quality, subsampling=subsampling)]
        for seed in range(25):
            shape = rng.choice([1, 3]), *rng.choices([1, 5, 16, 33, 70, 200], k=2)
            runs = [
                run_native(datas, shape, seed, lanczos=seed % 3 == 0, **switch)
                for switch in ({}, {"portable": True}, {"public": True})
            ]
            for undone, outs in runs:
                assert undone == [] and (outs == runs[0][1][0]).all(), (seed, shape)


@needs_native
def test_the_boxes_do_not_depend_on_the_decoder(monkeypatch):
    image = Image(32, crop="random", flip=True, return_box=True)
    datas = [jpeg(scene(40 + 7 * i, 90)) for i in range(20)]
    ours = image.columns("x", datas, seeds(20))
    monkeypatch.setattr(compiled, "jpeg", None)
    pillows = image.columns("x", datas, seeds(20))
    for key in ("x/box", "x/size", "x/flipped"):
        assert ours[key].tolist() == pillows[key].tolist()


def test_samples_batches_and_threads_agree(decoder):
    image = Image(48, crop="random", flip=True)
    datas = [jpeg(scene(90, 70), **options) for options in [*KINDS.values(), {"mode": "CMYK"}]]
    row_seeds = seeds(len(datas))
    expected = [image.sample("x", d, int(s))["x"] for d, s in zip(datas, row_seeds, strict=True)]
    with ThreadPoolExecutor(4) as pool:
        for batch in pool.map(lambda _: image.columns("x", datas, row_seeds)["x"], range(8)):
            assert np.array_equal(batch, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_jpeg_is_an_error_with_its_row(decoder, kind, capfd):
    good = jpeg(scene(120, 90), **KINDS[kind])
    for cut in [*range(0, 700, 37), *range(700, len(good) - 20, 211)]:
        with pytest.raises(ParseError, match="feature 'x'") as caught:
            Image(32).columns("x", [good, jpeg(scene(8, 8), "CMYK"), good[:cut], good], seeds(4))
        assert caught.value.row == 2
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("options", [{}, {"mode": "L"}, {"mode": "CMYK"}, KINDS["restarts"]])
def test_an_early_end_marker_does_not_give_a_half_grey_picture(decoder, options):
    good = jpeg(scene(120, 90), **options)
    for share in (0.4, 0.6, 0.8):
        cut = int(len(good) * share)
        for data in (good[:cut] + b"\xff\xd9", good[:cut] + b"\xff\xd9" + good[cut:]):
            with pytest.raises(ParseError, match="JPEG"):
                Image(32).sample("x", data, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_picture_that_really_ends_in_grey_is_accepted(kind):
    picture = scene(120, 90)
    picture.paste((128, 128, 128), (0, 40, 120, 90))
    assert open_image(jpeg(picture, **KINDS[kind]), "RGB").getpixel((119, 89)) == (128, 128, 128)


def test_harmless_oddities_are_accepted_in_silence(decoder, capfd):
    good = jpeg(scene(60, 40))
    tables = good.index(b"\xff\xdb")
    expected = Image(32).sample("x", good, 0)["x"]
    for data in (
        good + b"trailing bytes",
        good[:-2] + b"\0\0\0\xff\xff\xd9",
        good[:tables] + b"\0\0" + good[tables:],
        good.replace(b"JFIF\0\1", b"JFIF\0\7"),
    ):
        assert np.array_equal(Image(32).sample("x", data, 0)["x"], expected)
    assert capfd.readouterr() == ("", "")


@needs_native
def test_damage_that_libjpeg_would_paint_over_is_named():
    good = jpeg(scene(120, 90))
    with pytest.raises(ParseError, match="corrupt"):
        Image(32).sample("x", good[:1500] + b"\xff\x00" * 8 + good[1516:], 0)
    progressive = jpeg(PIL.Image.new("L", (16, 16)), "L", progressive=True)
    first = progressive.index(b"\xff\xda")
    scan = progressive[first : progressive.index(b"\xff\xc4", first)].replace(b"\0\0\1", b"\0\0\0")
    with pytest.raises(ParseError, match="more than 256 scans"):
        Image(8).sample("x", progressive[:first] + scan * 300 + b"\xff\xd9", 0)


@needs_native
def test_mutated_jpegs_fail_or_decode_alike_in_silence(capfd):
    rng = random.Random(0)
    goods = [jpeg(scene(45, 37), **options) for options in KINDS.values()]
    outcomes = set()
    for _ in range(4000):
        data = bytearray(rng.choice(goods))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 1, 9])] = [
                rng.choice([0, 255, rng.randrange(256)])
            ]
        shape, seed = (3, rng.randint(1, 40), rng.randint(1, 40)), rng.getrandbits(64)
        (undone, out), other = (run_native([data], shape, seed, portable=p) for p in (0, 1))
        assert undone == other[0] and np.array_equal(out, other[1])
        outcomes.add("done" if not undone else "failed" if undone[0][1] else "declined")
    assert outcomes == {"done", "failed", "declined"}
    assert capfd.readouterr() == ("", "")


@needs_native
def test_the_compiled_decoder_checks_its_arguments():
    pixels = np.zeros((4, 4, 3), np.uint8)
    for wrong in (pixels[0], pixels[..., :2], pixels[:, :0], pixels.astype(np.int16)):
        with pytest.raises(ValueError, match="pixels must be"):
            run_native([wrong], (3, 4, 4), 0)
    arrays = [np.zeros(1, np.uint64), pixels.copy(), np.zeros(boxes.CUT_LENGTH, np.int64)]
    framing = boxes.Framing(boxes.RANDOM, True, 4, 4, *[float("nan")] * 5)
    assert NATIVE.decode([pixels], *arrays, framing, 3, False, 100) == []
    for short in range(3):
        wrong = [array[:-1] if i == short else array for i, array in enumerate(arrays)]
        with pytest.raises(ValueError, match="don't fit"):
            NATIVE.decode([pixels], *wrong, framing, 3, False, 100)


@needs_native
def test_our_scan_passes_its_check_against_the_loaded_libjpeg():
    assert "public calls only" not in NATIVE.describe()


def test_the_active_paths_name_the_decoder(monkeypatch):
    assert ("libjpeg-turbo" in active_paths()["jpeg"]) == (NATIVE is not None)
    monkeypatch.setenv("WDS_TFREC_NO_NATIVE", "1")
    source = "from wds_tfrec.images import active_paths; print(active_paths()['jpeg'])"
    assert PIL.__version__ in subprocess.check_output([sys.executable, "-c", source], text=True)


BESIDE_OTHERS = """
import os, sys, numpy
# The worst case: Pillow's libjpeg offers its symbols to everything that is loaded later.
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
import PIL.Image
sys.setdlopenflags(os.RTLD_NOW)
import torch, torchvision.io
from wds_tfrec.images import Image
data = open(sys.argv[1], "rb").read()
torchvision.io.decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8))
PIL.Image.open(sys.argv[1]).load()
print(Image(32).sample("x", data, 0)["x"].tobytes().hex())
"""


@needs_native
def test_it_works_beside_the_libjpegs_of_pillow_and_torchvision(tmp_path):
    pytest.importorskip("torchvision")
    data = jpeg(scene(60, 40))
    (tmp_path / "a.jpg").write_bytes(data)
    command = [sys.executable, "-c", BESIDE_OTHERS, tmp_path / "a.jpg"]
    pixels = subprocess.check_output(command, text=True).strip()
    assert pixels == Image(32).sample("x", data, 0)["x"].tobytes().hex()
