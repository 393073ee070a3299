"""Robot episodes whose steps carry their own numbers, in TFDS folders."""

import io
import runpy

import numpy as np
import PIL.Image
from conftest import ROOT

import wds_tfrec as wt

write_folder = runpy.run_path(ROOT / "scripts" / "examples" / "rlds_folder.py")["write_folder"]


def encoded(pixels, codec="png"):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), codec)
    return file.getvalue()


def noise(rng, shape=(12, 16), codec="png"):
    return encoded(rng.integers(0, 256, (*shape, 3), np.uint8), codec)


def make_episodes(lengths, codec="png"):
    """A step's `id` is 1000 times its episode's number, plus its own."""
    rng = np.random.default_rng(0)
    return [
        {
            "id": 1000 * number + np.arange(length),
            "action": rng.normal(size=(length, 7)).astype(np.float32),
            "is_moving": rng.random(length) < 0.7,
            "language": [f"task {number}"] * length,
            "observation/state": rng.normal(size=(length, 3)).astype(np.float32),
            "observation/image": [noise(rng, codec=codec) for _ in range(length)],
            "observation/wrist": [noise(rng, codec=codec) for _ in range(length)],
        }
        for number, length in enumerate(lengths)
    ]


def write_episodes(folder, lengths, shards=2, codec="png"):
    episodes = make_episodes(lengths, codec)
    parts = np.array_split(np.arange(len(episodes)), shards)
    write_folder(folder, [[episodes[number] for number in part] for part in parts], codec)
    return episodes


def read_episodes(folder, **options):
    return wt.from_tfds(folder, "train", **{"steps": "columns", "decode_images": False, **options})
