"""Writes episodes as a folder that TFDS would have prepared, for made-up robot data."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import wds_tfrec as wt

# By path, such as "observation/image": an array with time first, or a list of str or of pictures.
Steps = dict[str, Any]


def write_folder(folder: Path, shards: list[Iterable[Steps]], codec: str = "jpeg") -> None:
    """Writes the split "train". The last episode must have a step, to tell the features' types."""
    folder.mkdir(parents=True, exist_ok=True)
    lengths = [0] * len(shards)
    for number, episodes in enumerate(shards):
        name = f"{folder.name}-train.tfrecord-{number:05}-of-{len(shards):05}"
        with wt.TFRecordWriter(folder / name) as writer:
            for steps in episodes:
                writer.write({f"steps/{path}": values for path, values in steps.items()})
                lengths[number] += 1
    split = {"name": "train", "shardLengths": list(map(str, lengths))}
    info = {"name": folder.name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": [split]}
    sequence = {"feature": _describe_dict(steps, codec), "length": "-1"}
    features = _group({"steps": _feature("dataset_feature.Dataset", sequence=sequence)})
    (folder / "dataset_info.json").write_text(json.dumps(info, indent=1))
    (folder / "features.json").write_text(json.dumps(features, indent=1))


def _describe_dict(steps: Steps, codec: str) -> dict[str, Any]:
    features, branches = {}, dict[str, Steps]()
    for path, values in steps.items():
        name, _, rest = path.partition("/")
        if rest:
            branches.setdefault(name, {})[rest] = values
        else:
            features[name] = _describe(values, codec)
    return _group(features | {name: _describe_dict(b, codec) for name, b in branches.items()})


def _describe(values: Any, codec: str) -> dict[str, Any]:
    if isinstance(values, np.ndarray):
        shape = {"dimensions": list(map(str, values.shape[1:]))}
        tensor = {"shape": shape, "dtype": values.dtype.name, "encoding": "none"}
        return _feature("tensor_feature.Tensor", tensor=tensor)
    if isinstance(values[0], str):
        return _feature("text_feature.Text", text={})
    image = {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8", "encodingFormat": codec}
    return _feature("image_feature.Image", image=image)


def _group(features: dict[str, Any]) -> dict[str, Any]:
    return _feature("features_dict.FeaturesDict", featuresDict={"features": features})


def _feature(kind: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", **content}
