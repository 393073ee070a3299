"""From any form of `features.json` to a tree of dicts, Steps and Leaves."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .leaf import Leaf

# A class that we don't know is read by the kind of its description, which is one of these.
_KINDS = {
    "features_dict": "FeaturesDict",
    "sequence": "Sequence",
    "tensor": "Tensor",
    "class_label": "ClassLabel",
    "image": "Image",
    "video": "Video",
    "audio": "Audio",
    "bounding_box": "BBoxFeature",
    "text": "Text",
    "translation": "Translation",
}
_CLASSES = {*_KINDS.values(), "Dataset", "Scalar", "LabeledImage", "TranslationVariableLanguages"}
_ENCODINGS = {"none": None, "bytes": "raw", "zlib": "zlib"}


@dataclass(frozen=True)
class Steps:
    """A nested Dataset, inside `depth` other sequences."""

    key: str
    step: Any
    depth: int


def snake_keys(message: dict[str, Any]) -> dict[str, Any]:
    """Protobuf's JSON has two spellings for each field."""
    return {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in message.items()}


def integer(value: Any) -> int:
    """Protobuf's JSON has integers as numbers or strings. `int` alone would cut off a fraction."""
    return int(str(value).removesuffix(".0"))


def build(description: Any, path: tuple[str, ...] = (), lengths: tuple[int, ...] = ()) -> Any:
    """`lengths` are those of the sequences around this feature, with -1 where one varies."""
    kind, content, is_proto = _unwrap(description)
    if kind == "FeaturesDict":
        children = content.get("features", {}) if is_proto else content
        return {name: build(children[name], (*path, name), lengths) for name in sorted(children)}
    fields = snake_keys(content)
    if kind in ("Sequence", "Dataset"):
        inner = build(fields["feature"], path, (*lengths, integer(fields.get("length") or -1)))
        return Steps("/".join(path), inner, len(lengths)) if kind == "Dataset" else inner
    if kind == "TranslationVariableLanguages" or fields.get("variable_languages_per_example"):
        names = ("language", "translation")
        return {name: Leaf((*path, name), (*lengths, -1), "str") for name in names}
    if kind == "Translation":
        return {name: Leaf((*path, name), lengths, "str") for name in sorted(fields["languages"])}
    return _leaf(kind, fields, Leaf(path, lengths))


def _unwrap(description: dict[str, Any]) -> tuple[str, Any, bool]:
    """The TFDS class, its arguments, and whether those are a protobuf message."""
    fields = snake_keys(description)
    if "type" in fields:
        name, content = fields["type"], fields["content"]
        message = (fields.get("proto_cls") or "").rpartition(".")[2].removesuffix("Feature")
        [field] = snake_keys({message[:1].lower() + message[1:]: None})
    else:
        name = fields["python_class_name"]
        field = next((field for field in _KINDS if field in fields), "")
        content = fields[field] if field else fields["json_feature"]["json"]
    kind = name.rpartition(".")[2]
    if not (name.startswith("tensorflow_datasets.") and kind in _CLASSES):
        kind = _KINDS.get(field, name)
    return kind, json.loads(content) if isinstance(content, str) else content, bool(field)


def _leaf(kind: str, fields: dict[str, Any], leaf: Leaf) -> Leaf:
    if kind == "Text":
        has_tokens = fields.get("use_encoder")
        return (
            replace(leaf, dtype="int64", shape=(-1,)) if has_tokens else replace(leaf, dtype="str")
        )
    if kind == "ClassLabel":
        return replace(leaf, dtype="int64", classes=integer(fields.get("num_classes") or 0))
    if kind == "BBoxFeature":
        return replace(leaf, dtype="float32", shape=(4,))
    if kind == "Audio" and fields.get("lazy_decode"):
        return leaf
    if kind in ("Tensor", "Scalar", "Audio"):
        dtype = fields["dtype"]
        return replace(
            leaf,
            dtype="bytes" if dtype in ("string", "object", "str") else dtype,
            shape=_shape(fields),
            encoding=_ENCODINGS[(fields.get("encoding") or "none").lower()],
            optional=bool(fields.get("optional")),
        )
    if kind not in ("Image", "LabeledImage", "Video"):
        return replace(leaf, unknown_class=kind)
    shape = _shape(fields) or (-1, -1, 1 if kind == "LabeledImage" else 3)
    if kind == "Video" and len(shape) == 4:
        leaf, shape = replace(leaf, lengths=(*leaf.lengths, shape[0])), shape[1:]
    if kind == "LabeledImage":
        classes = snake_keys(fields.get("label", {})).get("num_classes")
        leaf = replace(leaf, classes=integer(classes or 0))
    dtype = fields.get("dtype") or "uint8"
    if dtype not in ("uint8", "uint16", "float32") or shape[-1] > 4:
        raise ValueError(f"the image {leaf.key!r} can't be {dtype!r} with the shape {shape}")
    return replace(leaf, dtype=dtype, shape=shape, encoding="image")


def _shape(fields: dict[str, Any]) -> tuple[int, ...]:
    shape = fields.get("shape") or ()
    dimensions = shape.get("dimensions", ()) if isinstance(shape, dict) else shape
    return tuple(-1 if size is None else integer(size) for size in dimensions)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict):
        for child in tree.values():
            yield from leaves(child)
    else:
        yield from leaves(tree.step) if isinstance(tree, Steps) else [tree]


def map_leaves(tree: Any, function: Any) -> Any:
    """Where `function` gives None the leaf goes, and so does a branch that lost all its leaves."""
    if isinstance(tree, Steps):
        step = map_leaves(tree.step, function)
        return None if step is None else replace(tree, step=step)
    if not isinstance(tree, dict):
        return function(tree)
    children = {name: map_leaves(child, function) for name, child in tree.items()}
    kept = {name: child for name, child in children.items() if child is not None}
    return kept if kept or not tree else None
