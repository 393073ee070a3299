"""Run by TensorFlow's Python: builds datasets with TFDS, and pickles what TFDS reads from them."""

import io
import json
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import tensorflow as tf
import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or builders look themselves up in a bucket
tfds.disable_progress_bar()
F = tfds.features
ROOT = Path(sys.argv[1])
RNG = np.random.default_rng(0)
NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()  # noqa: SIM905


def numbers(dtype, *shape):
    if dtype == "bool":
        return RNG.random(shape) < 0.5
    if "float" in dtype:
        return np.asarray(RNG.normal(size=shape)).astype(tf.as_dtype(dtype).as_numpy_dtype)
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(mode, kind="PNG"):
    image = PIL.Image.fromarray(numbers("uint8", 3, 4, 4)).resize((24, 16), PIL.Image.BICUBIC)
    return saved((image if "A" in mode else image.convert("RGB")).convert(mode), kind)


def deep_png(channels):
    return tf.io.encode_png(numbers("uint16", 3, 5, channels)).numpy()


def animation():
    first, *rest = (PIL.Image.fromarray(numbers("uint8", 4, 5, 3)) for _ in range(3))
    return saved(first, "GIF", save_all=True, append_images=rest)


def tensor(dtype, shape, encoding="none", **options):
    shape = tuple(shape)
    return F.Tensor(shape=shape, dtype=tf.as_dtype(dtype), encoding=encoding, **options)


# Each case is a feature, and a function from the record's number to its value.
def tensors():
    for dtype in NUMBERS:
        yield f"scalar_{dtype}", F.Scalar(np.dtype(dtype).type), lambda i, d=dtype: numbers(d)
        for encoding in ("none", "bytes", "zlib"):
            if (dtype, encoding) in (("uint32", "bytes"), ("uint32", "zlib")):
                continue  # tf.io.decode_raw has no uint32
            feature = tensor(dtype, (2, 3), encoding)
            yield f"{dtype}_{encoding}", feature, lambda i, d=dtype: numbers(d, 2, 3)
    for encoding in ("none", "bytes", "zlib"):
        yield f"one_{encoding}", tensor("int16", (), encoding), lambda i: numbers("int16")
        yield (
            f"rows_{encoding}",
            tensor("int32", (None, 2), encoding),
            lambda i: numbers("int32", i, 2),
        )
        yield (
            f"last_{encoding}",
            tensor("uint64", (2, None), encoding),
            lambda i: numbers("uint64", 2, i),
        )
    for encoding in ("bytes", "zlib"):
        feature = tensor("float64", (None, 2, None), encoding)
        yield f"dynamic_{encoding}", feature, lambda i: numbers("float64", i, 2, 3)
    yield "bfloat16", tensor("bfloat16", (3,), "bytes"), lambda i: numbers("bfloat16", 3)
    feature = tensor("bfloat16", (None, None), "zlib")
    yield "bfloat16_dynamic", feature, lambda i: numbers("bfloat16", 2, i + 1)
    yield "binary", tensor("string", ()), lambda i: b"\xff\x00" * i
    yield "strings", tensor("string", (None, 2)), lambda i: np.full((i, 2), b"ab", object)


def optionals():
    for dtype in NUMBERS:
        for shape in ((), (2,)):
            feature = tensor(dtype, shape, optional=True)
            yield (
                f"{dtype}_{len(shape)}",
                feature,
                lambda i, d=dtype, s=shape: numbers(d, *s) if i % 2 else None,
            )
    yield "bytes", tensor("string", (), optional=True), lambda i: b"x" if i % 2 else None
    yield "text", F.Text(optional=True), lambda i: "x" if i % 2 else None


def images():
    for dtype in ("uint8", "uint16"):
        for channels in (1, 3, 4):  # TensorFlow can't be asked for 2
            feature = F.Image(shape=(None, None, channels), dtype=np.dtype(dtype).type)
            yield (
                f"{dtype}_{channels}",
                feature,
                lambda i, d=dtype, c=channels: numbers(d, i + 1, 4, c),
            )
            for stored in (1, 2, 3, 4) if dtype == "uint16" else ():  # as uint8, we refuse them
                name = "near" if channels < 3 <= stored else "exact"
                yield (
                    f"{name}_deep{stored}_as_{dtype}_{channels}",
                    feature,
                    lambda i, c=stored: deep_png(c),
                )
        feature = F.Image(dtype=np.dtype(dtype).type)
        for mode in ("1", "L", "LA", "P", "RGBA"):
            yield f"{mode}_as_{dtype}", feature, lambda i, m=mode: picture(m)
        yield f"near_jpeg_{dtype}", feature, lambda i: picture("RGB" if i % 2 else "L", "JPEG")
    gray = F.Image(shape=(None, None, 1))
    yield "near_gray", gray, lambda i: picture("RGB")
    yield "near_palette", gray, lambda i: picture("P")
    yield "near_cmyk", F.Image(), lambda i: picture("CMYK", "JPEG")
    yield "bmp", F.Image(), lambda i: picture("RGB", "BMP")
    yield (
        "own_channels",
        F.Image(shape=(None, None, None)),
        lambda i: picture(("L", "P", "LA", "RGBA")[i]),
    )
    yield "own_deep", F.Image(shape=(None, None, None), dtype=np.uint16), lambda i: deep_png(i + 1)
    yield "gif", F.Image(shape=(None, None, None, 3)), lambda i: animation()
    yield "depth", F.Image(shape=(3, 4, 1), dtype=np.float32), lambda i: numbers("float32", 3, 4, 1)
    yield "mask", F.LabeledImage(labels=["sky", "sea"]), lambda i: numbers("uint8", 2, 2, 1) % 2
    yield "video", F.Video((None, 3, 4, 3)), lambda i: list(numbers("uint8", i, 3, 4, 3))
    yield "any_video", F.Video((None, None, None, 1)), lambda i: list(numbers("uint8", i, 2, 4, 1))
    yield (
        "short_video",
        F.Video((2, 3, 4, 1), dtype=np.uint16),
        lambda i: list(numbers("uint16", 2, 3, 4, 1)),
    )


def structures():
    yield "text", F.Text(), lambda i: ["größe", "", "a\0", b"caf\xe9"][i]
    yield "class/label", F.ClassLabel(names=["cat", "größe", "sea lion"]), lambda i: i - 1
    yield "unnamed", F.ClassLabel(num_classes=9), lambda i: i
    yield "box", F.BBoxFeature(), lambda i: F.BBox(0.0, 0.1, 0.5, 1.0)
    yield "audio", F.Audio(shape=(None, 2), dtype=np.int16), lambda i: numbers("int16", i, 2)
    yield "flac", F.Audio(file_format="mp3", lazy_decode=True), lambda i: io.BytesIO(b"ID3\xff")
    yield "pair", F.Translation(["en", "de"]), lambda i: {"en": "yes", "de": "ja"}
    yield (
        "many",
        F.TranslationVariableLanguages(["en", "fr"]),
        lambda i: {"en": "a", "fr": ["b"] * i},
    )
    yield "empty", F.FeaturesDict({}), lambda i: {}
    feature = F.FeaturesDict({"features": {"type": np.int32, "camelCase": F.Text()}})
    yield "deep", feature, lambda i: {"features": {"type": i, "camelCase": "x"}}
    yield "words", F.Sequence(F.Text()), lambda i: ["w"] * i
    yield "three", F.Sequence(np.float32, length=3), lambda i: numbers("float32", 3)
    feature = F.Sequence({"kind": F.ClassLabel(names=["a", "b"]), "box": F.BBoxFeature()})
    yield "objects", feature, lambda i: [{"kind": 1, "box": F.BBox(0.0, 0.0, 0.5, 0.5)}] * i
    for encoding in ("bytes", "zlib"):
        for name, shape in {"fixed": (2, 3), "rows": (None, 3), "dynamic": (None, None)}.items():
            feature = F.Sequence(tensor("int16", shape, encoding))
            yield f"{name}_{encoding}", feature, lambda i: list(numbers("int16", i + 1, 2, 3))
    yield (
        "packed",
        F.Sequence(tensor("int16", (2,), "zlib")),
        lambda i: list(numbers("int16", i, 2)),
    )
    feature = F.Sequence(F.Sequence(tensor("uint64", (2,))))
    yield "ragged", feature, lambda i: [list(numbers("uint64", n, 2)) for n in range(i)]
    feature = F.Sequence(F.Sequence(F.Sequence(F.Text())))
    yield "ragged_3", feature, lambda i: [[["w"] * k for k in range(n)] for n in range(i + 1)]
    feature = F.Sequence({"id": np.int32, "frames": F.Sequence(F.Image(shape=(2, 2, 3)))})
    yield (
        "clips",
        feature,
        lambda i: [
            {"id": n, "frames": list(numbers("uint8", n + 1, 2, 2, 3))} for n in range(i + 1)
        ],
    )


def episodes():
    feature = F.Dataset(
        {
            "observation": {
                "image": F.Image(),
                "state": tensor("float64", (3,), "zlib"),
                "cloud": tensor("float32", (None, 3), "bytes"),
                "grid": tensor("uint8", (None, None), "zlib"),
            },
            "action": tensor("float32", (2,)),
            "instruction": F.Text(),
            "is_last": np.bool_,
            "tokens": F.Sequence(np.int32),
            "tries": F.Dataset({"reward": np.float32, "note": F.Text()}),
        }
    )

    def step(n):
        return {
            "observation": {
                "image": numbers("uint8", n + 1, 2, 3),
                "state": numbers("float64", 3),
                "cloud": numbers("float32", n, 3),
                "grid": numbers("uint8", n + 1, 2),
            },
            "action": numbers("float32", 2),
            "instruction": f"step {n}",
            "is_last": n == 2,
            "tokens": list(range(n)),
            "tries": [{"reward": k / 2, "note": "n" * k} for k in range(n)],
        }

    yield "steps", feature, lambda i: [step(n) for n in range(i)]
    feature = F.Dataset(
        {
            "camera": F.Image(shape=(2, 3, 3)),
            "joints": tensor("float64", (2,), "bytes"),
            "id": np.uint64,
            "goal": F.Text(),
            "blob": tensor("string", ()),
        }
    )

    def even_step(n):
        arrays = {"camera": numbers("uint8", 2, 3, 3), "joints": numbers("float64", 2)}
        return arrays | {"id": numbers("uint64"), "goal": b"caf\xe9", "blob": b"\0" * n}

    yield "even_steps", feature, lambda i: [even_step(n) for n in range(i)]
    yield "two_steps", F.Dataset({"x": np.int32}, length=2), lambda i: [{"x": i}, {"x": -i}]
    yield "plain_steps", F.Dataset(np.int64), lambda i: list(range(i))
    yield "metadata", F.FeaturesDict({"file": F.Text()}), lambda i: {"file": f"f{i}"}


def flat():
    yield "id", F.Scalar(np.int64), lambda i: i
    yield "tokens", F.Sequence(np.int32), lambda i: list(range(i % 5))
    yield "label", F.ClassLabel(names=["even", "odd"]), lambda i: i % 2
    yield "image", F.Image(shape=(4, 6, 3)), lambda i: np.full((4, 6, 3), i % 256, np.uint8)
    yield (
        "about",
        F.FeaturesDict({"name": F.Text(), "half": np.float32}),
        lambda i: {"name": f"n{i}", "half": i / 2},
    )


def prepare(cases, splits, shards=2):
    rows = list(cases())

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = cases.__name__
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = ROOT

        def _info(self):
            features = F.FeaturesDict({name: feature for name, feature, _ in rows})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, downloads):
            return {name: self._generate_examples(ids) for name, ids in splits.items()}

        def _generate_examples(self, ids):
            for i in ids:
                yield i, {name: value(i) for name, _, value in rows}

    builder = Builder(data_dir=ROOT)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=config)
    (ROOT / f"{builder.name}.to_json.json").write_text(json.dumps(builder.info.features.to_json()))
    return builder


def plain(value):
    """In types that unpickle without TensorFlow."""
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, (tf.data.Dataset, tf.RaggedTensor)):
        return [plain(item) for item in value]
    array = np.asarray(value.numpy(), object if value.dtype == tf.string else None)
    if value.dtype == tf.string:
        return array.tolist()
    return value.dtype.name, array.shape, array.tobytes()


def read(builder, split="train", **options):
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return [plain(sample) for sample in builder.as_dataset(split, read_config=config, **options)]


def random_splits(count):
    rng = random.Random(0)
    bounds = {
        "%": lambda: rng.choice([rng.randint(-101, 101), rng.randint(0, 1000) / 10]),
        "": lambda: rng.randint(-255, 255),
        "shard": lambda: rng.randint(-9, 9),
    }
    for _ in range(count):
        unit, name = rng.choice(["%", "%", "", "shard"]), rng.choice(["train", "test"])
        low, high = (f"{bounds[unit]()}{unit}" for _ in range(2))
        yield f"{name}[{rng.choice([f'{low}:{high}', f'{low}:', f':{high}', low])}]"


def selected(builder, split):
    try:
        parts = builder.info.splits[split].file_instructions
    except (ValueError, NotImplementedError):
        return []
    [bounds] = tfds.core.splits.AbstractSplit.from_spec(split).to_absolute(builder.info.splits)
    if bounds.to is not None and bounds.to < (bounds.from_ or 0):
        return []  # TFDS gets a negative count, which it may take for "the rest of the shard"
    return [(part.basename(), part.skip, part.take) for part in parts]


results = {}
for cases in (tensors, optionals, images, structures, episodes):
    options = {"decoders": {"flac": tfds.decode.SkipDecoding()}} if cases is structures else {}
    results[cases.__name__] = read(prepare(cases, {"train": range(4)}), **options)
results["even_steps"] = [
    [plain(steps) for steps in episode["even_steps"].batch(99)]
    for episode in tfds.builder_from_directory(ROOT / "episodes/1.0.0").as_dataset(
        "train", read_config=tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    )
]
builder = prepare(flat, {"train": range(250), "test": range(1000, 1037)}, shards=7)
results["ids"] = {
    split: [int(np.frombuffer(sample["id"][2], np.int64)[0]) for sample in read(builder, split)]
    for split in ("all", "train[:1%]", "train[33%:67%]", "train[-40:] + test[:50%]+train[2shard]")
}
fixed = ["train[10:50%]", "train[1_0:2_0]", "train[:0shard]", "train[:-0.1%]", "all[:1]", "val"]
results["slices"] = {split: selected(builder, split) for split in [*fixed, *random_splits(1500)]}
(ROOT / "results.pickle").write_bytes(pickle.dumps(results))
