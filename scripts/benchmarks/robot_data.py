"""Two made-up RLDS datasets, shaped like Bridge and a kitchen dataset of Open X-Embodiment."""

from __future__ import annotations

import io
import json
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from workloads import CACHE


class Source(NamedTuple):
    episodes: int
    steps: int  # on average
    shards: int
    weight: float
    cameras: tuple[str, ...]  # only the first is used
    start: int  # the first step that counts: Bridge's first action is void
    is_open_high: bool  # whether an open gripper is stored as over 0.5

    @property
    def used(self) -> list[str]:
        names = f"observation/{self.cameras[0]}", "observation/state", "action"
        return [f"steps/{name}" for name in (*names, "language_instruction")]


class Pictures(NamedTuple):
    codec: str
    stored: int
    size: int


SOURCES = {
    "bridge": Source(240, 38, 16, 0.7, ("image_0", "image_1", "image_2"), 1, True),
    "kitchen": Source(60, 60, 4, 0.3, ("image", "wrist_image"), 0, False),
}
PICTURES = {
    "jpeg": Pictures("jpeg", 256, 224),
    "png": Pictures("png", 256, 224),
    "small": Pictures("jpeg", 32, 28),
}
_FILM_STEPS = 90
_WRITER = Path(__file__).resolve().parents[1] / "examples" / "rlds_folder.py"


def folder_of(data: str) -> Path:
    return CACHE / f"robot-{data}"


def make(data: str) -> None:
    from photos import photographs

    rng, pictures = np.random.default_rng(0), PICTURES[data]
    # Episodes draw on a few films, since encoding a picture for each step takes many minutes.
    films = [_film(photo, pictures, rng) for photo in photographs() * 2]
    unfinished = CACHE / f"robot-{data}.unfinished"
    for name, source in SOURCES.items():
        write_source(unfinished / name, source, films, pictures.codec, rng)
    unfinished.rename(folder_of(data))


def write_source(
    folder: Path, source: Source, films: list[list[bytes]], codec: str, rng: np.random.Generator
) -> None:
    """Also writes the q01 and q99 of the actions, for tf.data."""
    write_folder = runpy.run_path(str(_WRITER))["write_folder"]
    episodes = [_episode(number, source, films, rng) for number in range(source.episodes)]
    write_folder(
        folder, [episodes[shard :: source.shards] for shard in range(source.shards)], codec
    )
    actions = np.concatenate([episode["action"][source.start :] for episode in episodes])
    bounds = np.quantile(actions, [0.01, 0.99], axis=0)
    (folder / "bounds.json").write_text(json.dumps(bounds.tolist()))


def _film(photo: Any, pictures: Pictures, rng: np.random.Generator) -> list[bytes]:
    """A camera that drifts across a photograph."""
    photo, side = photo.resize((480, 360)), pictures.stored
    ends = rng.integers(0, (480 - side, 360 - side), (2, 2))
    film = []
    for left, top in np.linspace(*ends, _FILM_STEPS, dtype=int).tolist():
        file = io.BytesIO()
        photo.crop((left, top, left + side, top + side)).save(file, pictures.codec, quality=95)
        film.append(file.getvalue())
    return film


def _episode(
    number: int, source: Source, films: list[list[bytes]], rng: np.random.Generator
) -> dict[str, Any]:
    length = int(rng.integers(source.steps // 2, source.steps * 3 // 2, endpoint=True))
    motion, gripper = rng.normal(0, 0.02, (length, 6)), rng.random((length, 1))
    steps = {
        "action": np.hstack([motion, gripper], dtype=np.float32),
        "observation/state": rng.standard_normal((length, 7), np.float32),
        "language_embedding": rng.standard_normal((1, 512), np.float32).repeat(length, 0),
        "language_instruction": [f"move block {number} to the drawer"] * length,
        "reward": np.eye(length, dtype=np.float32)[-1],
        "is_first": np.eye(length, dtype=bool)[0],
        "is_last": np.eye(length, dtype=bool)[-1],
    }
    for camera in source.cameras:
        steps[f"observation/{camera}"] = films[rng.integers(len(films))][:length]
    return steps


if __name__ == "__main__":
    make(sys.argv[1].removeprefix("robot-"))
