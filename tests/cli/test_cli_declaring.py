"""The declaration that `inspect` prints keeps the values of pictures and raw arrays."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import wave as wav
import zlib

import numpy as np
import PIL.Image
import pytest
import safetensors.numpy
import tifffile
import torch
import wire
from pictures import encode, noise, png, tiff

import wds_tfrec as wt
from wds_tfrec.cli import main, sampling

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def declare(tmp_path, capsys):
    """Gives the declaration for some records, and the samples that it reads from them."""

    def run(records):
        with wt.TFRecordWriter(path := str(tmp_path / "s")) as writer:
            for record in records:
                writer.write(record)
        assert main(["inspect", "--json", path]) == 0
        source = json.loads(capsys.readouterr().out)["declaration"]
        exec(source, names := {})
        return source, list(wt.TFRecordDataset(path, features=names["features"]))

    return run


@pytest.mark.parametrize(
    ("write", "dtype"),
    [(png, "u1"), (png, "u2"), *((tiff, d) for d in ("u1", "i1", "u2", "i2", "u4", "f4", "f8"))],
)
@pytest.mark.parametrize("bands", [1, 3, 4])
def test_pictures_keep_their_values(declare, write, dtype, bands):
    values = noise(dtype, bands)
    _, (sample,) = declare([{"x": write(values)}])
    assert np.array_equal(sample["x"].numpy().transpose(1, 2, 0), values)


def test_pictures_of_several_types_keep_their_values(declare):
    for types in [("u1", 1), ("u2", 1)], [("u1", 3), ("u2", 3)], [("u1", 3), ("u1", 4), ("u1", 2)]:
        arrays = [noise(*kind) for kind in types]
        _, samples = declare([{"x": png(values)} for values in arrays])
        for sample, values in zip(samples, arrays, strict=True):
            got = sample["x"].numpy().transpose(1, 2, 0)
            bands = [0, 3] if values.shape[2] == 2 else slice(values.shape[2])
            assert np.array_equal(got[..., bands], values)


def test_what_no_mode_keeps_stays_bytes(declare):
    page = PIL.Image.fromarray(noise("u1", 3))
    volume = encode(page, "TIFF", save_all=True, append_images=[page])
    unreadable = b"II*\0" + np.linspace(1, 2, 31, dtype="f4").tobytes()
    deep_ppm, packed = b"P6 7 5 65535\n" + noise("u2", 3).tobytes(), zlib.compress(encode(page))
    mixed = [encode(page.convert("P")), png(noise("u2", 1))]
    for datas in [volume], mixed, [unreadable], [deep_ppm], [packed]:
        _, samples = declare([{"x": data} for data in datas])
        assert [sample["x"] for sample in samples] == datas


def test_a_sample_does_not_resize_the_pictures_that_it_did_not_see(declare, monkeypatch):
    monkeypatch.setattr(sampling, "_LOCAL", (1 << 20, 4, 1 << 14))
    source, samples = declare([{"x": png(noise("u1", 3))}] * 900 + [{"x": png(noise("u1", 3, 9))}])
    assert samples[-1]["x"].shape == (3, 9, 7) and "quicker with size=(5, 7)" in source


def arrays():
    rng = np.random.default_rng(0)
    wave = np.sin(np.add.outer(np.arange(40) / 9, np.arange(48) / 7)) + rng.normal(
        0, 0.02, (40, 48)
    )
    normal = rng.normal(size=wave.shape)
    for dtype in "float16", "float32", "float64":
        for values in normal, normal / 50, rng.random(wave.shape), wave * 100:
            yield values.astype(dtype)
    yield rng.integers(0, 256, wave.shape).astype("float64")
    yield normal.astype("float32").astype("float64")
    yield (wave * 1500 + 2000).astype("uint16")
    yield (wave * 900 + 32768).astype("uint16")
    yield np.where(wave > 0.99, 65535, wave * 900 + 1500).astype("uint16")
    yield (wave * 900).astype("int16")
    yield rng.integers(0, 50_000, wave.shape).astype("int32")
    yield rng.integers(-1, 50_000, wave.shape)
    yield (wave * 20 + 70).astype("uint8") | 128 * (normal > 3).astype("uint8")
    yield rng.integers(0, 256, wave.shape).astype("uint8")


@pytest.mark.parametrize("values", list(arrays()), ids=lambda values: values.dtype.name)
@pytest.mark.parametrize("shape", [{}, {"height": 40, "width": 48}], ids=["flat", "shaped"])
def test_the_dtype_of_a_raw_array_is_guessed(declare, values, shape):
    _, (sample,) = declare([{"x": values.tobytes(), **shape}])
    assert sample["x"].dtype == values.dtype
    assert np.array_equal(sample["x"], values if shape else values.ravel())


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def write_wav(file):
    with wav.open(file, "wb") as clip:
        clip.setparams((1, 2, 16_000, 0, "NONE", ""))
        clip.writeframes(SOUND.tobytes())


SOUND = (1000 * np.sin(np.arange(4000) / 9)).astype(np.int16)
FILES = [
    ("WAV", saved(write_wav)),
    ("NumPy", saved(lambda file: np.save(file, SOUND))),
    ("ZIP", saved(lambda file: np.savez(file, SOUND))),
    ("ZIP", saved(lambda file: torch.save(torch.from_numpy(SOUND), file))),
    ("safetensors", safetensors.numpy.save({"x": SOUND})),
    *(("pickle", pickle.dumps(SOUND, protocol)) for protocol in (2, 3, 4, 5)),
    ("gzip", gzip.compress(SOUND.tobytes())),
    ("bzip2", bz2.compress(SOUND.tobytes())),
    ("xz", lzma.compress(SOUND.tobytes())),
    ("QOI", encode(noise("u1", 3), "QOI")),
    ("DICOM", bytes(128) + b"DICM" + SOUND.tobytes()),
    ("MPEG audio", b"\xff\xfb\x90\0" + SOUND.tobytes()),
    ("tf.train.Example", wire.example({"x": wire.texts(SOUND.tobytes())})),
]


@pytest.mark.parametrize(("name", "data"), FILES, ids=[name for name, _ in FILES])
@pytest.mark.parametrize("pack", [bytes, zlib.compress])
def test_a_known_file_is_named_and_stays_bytes(declare, name, data, pack):
    source, samples = declare([{"x": pack(data)}] * 3)
    assert [sample["x"] for sample in samples] == [pack(data)] * 3
    assert f"# {name}" in source and "encoding" not in source


def test_one_array_that_starts_like_mpeg_audio_is_chance(declare):
    sounds = [SOUND] * 9 + [np.r_[np.int16(-1025), SOUND[1:]]]
    _, samples = declare([{"x": sound.tobytes()} for sound in sounds])
    assert np.array_equal([sample["x"] for sample in samples], sounds)


def test_rarer_pictures_keep_their_values(declare):
    colours, labels = noise("u1", 3), noise("u1", 1)
    inverted = saved(lambda file: tifffile.imwrite(file, labels[..., 0], photometric="miniswhite"))
    pairs = [(encode(colours, kind), colours) for kind in ("PPM", "JPEG2000")]
    for data, values in [
        *pairs,
        (inverted, labels),
        (tiff(noise("u1", 4), extra=2), noise("u1", 4)),
    ]:
        _, (sample,) = declare([{"x": data}])
        assert np.array_equal(sample["x"].permute(1, 2, 0), values)


def test_arrays_of_varying_size_point_to_raw(declare):
    datas = [np.linspace(1, 2, length, dtype="float32").tobytes() for length in (30, 41)]
    source, samples = declare([{"x": data, "z": zlib.compress(data)} for data in datas])
    assert '"float32", (-1,), encoding="raw"' in source
    assert [sample["x"] for sample in samples] == datas
    assert [sample["z"].shape for sample in samples] == [(30,), (41,)]


def test_objects_are_lists_even_where_each_record_has_one(declare):
    mask = png(noise("u1", 1))
    values = {"bbox/xmin": 0.5, "class/label": 3, "class/text": "cat", "mask": mask}
    source, (sample,) = declare([{f"image/object/{key}": value for key, value in values.items()}])
    assert {key: list(sample[f"image/object/{key}"]) for key in values} == {
        key: [value] for key, value in values.items()
    }
    assert source.count("(-1,), default=[]") == 4


def test_preview_stretches_a_depth_map(declare, tmp_path):
    depth = np.repeat(np.array([[[0.05], [np.nan], [0.95]]], "f4"), 3, 0)
    declare([{"x": tiff(depth)}])
    assert main(["preview", str(tmp_path / "s"), "-o", str(tmp_path / "o.png"), "--size=60"]) == 0
    assert np.array(PIL.Image.open(tmp_path / "o.png"))[30, [15, 60], 0].tolist() == [0, 255]


@pytest.mark.parametrize("options", [{}, {"planarconfig": "contig"}], ids=["pages", "bands"])
def test_preview_draws_a_stack_and_many_bands(declare, tmp_path, options):
    values = noise("u1", 13)
    declare([{"x": saved(lambda f: tifffile.imwrite(f, values, photometric=1, **options))}])
    assert main(["preview", str(tmp_path / "s"), "-o", str(tmp_path / "o.png")]) == 0


def test_a_table_is_told_where_ids_and_ragged_lists_fit(declare):
    def row(n):
        return {
            "site": f"site{n % 30}",
            "code": bytes([255, n % 3]),
            "tags": ["a", "b", "c"][: 1 + n % 3],
            "history": list(range(2 + n % 4)),
            "price": np.float32([0.5] * (n % 2)),
            "id": f"row{n}",
            "version": "v1",
            "review": f"It was number {n % 2}. " * 9,
        }

    source, samples = declare(map(row, range(100)))
    lines = {line.split('"')[1]: line for line in source.splitlines() if "Feature" in line}
    assert {key for key in lines if "hash_buckets" in lines[key]} == {"site", "code", "tags"}
    assert {key for key in lines if "ragged=True" in lines[key]} == {"tags", "history"}
    assert lines["code"].endswith("hash_buckets=100")
    assert lines["site"].endswith("hash_buckets=1_000_000")  # new ones kept coming
    assert np.array_equal([s["price"] for s in samples[:2]], [np.nan, 0.5], equal_nan=True)
    wider, _ = declare({**row(n), "country": "ab"[n % 2]} for n in range(100))
    assert '"id": wt.Feature("str"),  # to embed it' in wider
