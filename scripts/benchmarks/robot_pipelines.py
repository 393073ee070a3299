"""OpenVLA's kind of input pipeline, in wds_tfrec and in tuned tf.data.

A frame holds 2 pictures, cropped alike to 90% of their area and resized, 2 states, an instruction
and 9 normalised actions, with masks. Two sources are mixed, and shuffled as encoded frames.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from robot_data import SOURCES, Pictures, Source

BATCH, BUFFER, AREA = 64, 10_000, 0.9
HISTORY, CHUNK = np.arange(-1, 1), np.arange(-1, 8)
WINDOWS = {"image": HISTORY, "state": HISTORY, "action": CHUNK, "text": 0}
IS_ABSOLUTE = np.arange(7) == 6  # the gripper, which is neither normalised nor zeroed at the end
WEIGHTS = [source.weight for source in SOURCES.values()]


def our_frames(wt: Any, folder: Path, source: Source) -> Any:
    def normalise(action: Any) -> Any:
        scaled = np.clip(2 * (action - low) / (high - low + 1e-8) - 1, -1, 1)
        return np.where(IS_ABSOLUTE, (action > 0.5) == source.is_open_high, scaled)

    episodes = wt.from_tfds(folder, "train", steps="columns", decode_images=False, only=source.used)
    episodes = episodes.rename(**dict(zip(WINDOWS, source.used, strict=True)))
    episodes = episodes.map(lambda episode: {key: episode[key][source.start :] for key in WINDOWS})
    found = wt.statistics(episodes, "action")["action"]
    low, high = np.array([found["q01"], found["q99"]], np.float32)
    return episodes.map_dict(action=normalise).frames(WINDOWS).counted(folder / "counts")


def still_after_the_end(batch: dict[str, Any]) -> dict[str, Any]:
    is_after = ~batch["action/mask"].numpy() & (CHUNK > 0)
    batch["action"].numpy()[is_after[..., None] & ~IS_ABSOLUTE] = 0
    return batch


def our_batches(folder: Path, pictures: Pictures) -> Any:
    import wds_tfrec as wt

    sources = [our_frames(wt, folder / name, source) for name, source in SOURCES.items()]
    image = wt.Image(pictures.size, crop="random", scale=(AREA, AREA), ratio=(1, 1))
    frames = wt.mix(sources, WEIGHTS).shuffle(BUFFER).repeat()
    return frames.batched(BATCH).decode({"image": image})


def ours(folder: Path, pictures: Pictures) -> Any:
    import wds_tfrec as wt

    return map(still_after_the_end, wt.Loader(our_batches(folder, pictures)))


def tf_frames(folder: Path, source: Source, calls: int | None) -> Any:
    """Endless. It parses only the features that it uses, and its quantiles are already known."""
    import tensorflow as tf

    low, high = np.array(json.loads((folder / "bounds.json").read_text()), np.float32)
    text = tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True)
    vector = tf.io.FixedLenSequenceFeature([7], tf.float32, allow_missing=True)
    features = dict(zip(source.used, [text, vector, vector, text], strict=True))

    def windows(record: Any) -> dict[str, Any]:
        stored = tf.io.parse_single_example(record, features)
        image, state, action, words = (stored[key][source.start :] for key in source.used)
        scaled = tf.clip_by_value(2 * (action - low) / (high - low + 1e-8) - 1, -1, 1)
        is_open = tf.cast(tf.equal(action > 0.5, source.is_open_high), tf.float32)
        action = tf.where(IS_ABSOLUTE, is_open, scaled)
        steps = tf.shape(action, tf.int64)[0]
        history, chunk = (tf.range(steps)[:, None] + offsets for offsets in (HISTORY, CHUNK))
        seen, is_before_end = tf.maximum(history, 0), chunk < steps
        actions = tf.gather(action, tf.clip_by_value(chunk, 0, steps - 1))
        return {
            "image": tf.gather(image, seen),
            "image/mask": history >= 0,
            "state": tf.gather(state, seen),
            "action": tf.where(is_before_end[..., None] | IS_ABSOLUTE, actions, 0.0),
            "action/mask": is_before_end & (chunk >= 0),
            "text": words,
        }

    files = tf.data.Dataset.list_files(f"{folder}/*.tfrecord-*").repeat()
    records = tf.data.TFRecordDataset(files, buffer_size=1 << 20)
    return records.map(windows, num_parallel_calls=calls).unbatch()


def tf_data(folder: Path, pictures: Pictures, is_parallel: bool) -> Any:
    """It crops JPEGs while it decodes them, and resizes once, without antialiasing."""
    import tensorflow as tf

    calls = tf.data.AUTOTUNE if is_parallel else None
    side = round(pictures.stored * AREA**0.5)

    def cropped(data: Any, corner: Any) -> Any:
        if pictures.codec == "jpeg":
            return tf.io.decode_and_crop_jpeg(data, tf.concat([corner, [side, side]], 0), 3)
        return tf.slice(tf.io.decode_png(data, 3), tf.concat([corner, [0]], 0), [side, side, 3])

    def resized(pixels: Any) -> Any:
        size = pictures.size, pictures.size  # tf.image.resize would first make floats of them all
        floats = tf.raw_ops.ResizeBilinear(images=pixels[None], size=size, half_pixel_centers=True)
        return tf.cast(floats[0], tf.uint8)

    def decoded(frame: dict[str, Any]) -> dict[str, Any]:
        corner = tf.random.uniform([2], 0, pictures.stored - side + 1, tf.int32)
        history = [resized(cropped(frame["image"][i], corner)) for i in range(len(HISTORY))]
        return {**frame, "image": tf.stack(history)}

    sources = [tf_frames(folder / name, source, calls) for name, source in SOURCES.items()]
    frames = tf.data.Dataset.sample_from_datasets(sources, WEIGHTS).shuffle(BUFFER)
    options = tf.data.Options()
    options.deterministic = False
    options.autotune.ram_budget = 1 << 30
    batches = frames.map(decoded, num_parallel_calls=calls).batch(BATCH).prefetch(2)
    return batches.with_options(options).as_numpy_iterator()
