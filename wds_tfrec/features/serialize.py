"""From Python values to the bytes of an Example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..format.protos import message_classes
from .dtypes import cast


def serialize(record: Any) -> bytes:
    if isinstance(record, (bytes, bytearray, memoryview)):
        return bytes(record)
    if hasattr(record, "SerializeToString"):
        return record.SerializeToString()
    if not isinstance(record, Mapping):
        raise TypeError(
            f"a record is a dict, bytes or a protobuf message, not {type(record).__name__}"
        )
    example = message_classes()["Example"]()
    for name, value in record.items():
        if not isinstance(name, str):
            raise TypeError(f"feature names must be str; got {name!r}")
        try:
            feature = encode_feature(value)
        except (TypeError, ValueError, OverflowError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"feature {name!r} can't be written: {error}") from None
        example.features.entries.add(name=name.encode(), parts=[feature])
    return example.SerializeToString()


def encode_feature(value: Any) -> bytes:
    kind, values = _flatten(value)
    return message_classes()["Feature"](
        **{kind: {"values": values}} if kind else {}
    ).SerializeToString()


def _flatten(value: Any) -> tuple[str | None, list[Any]]:
    """The kind of list that holds `value`, None for an empty Python list, and its items."""
    if isinstance(value, str):
        return "bytes", [value.encode()]
    if isinstance(value, (bytes, bytearray, memoryview)):
        return "bytes", [bytes(value)]
    if isinstance(value, int):
        return _flatten_integers([int(value)])
    if isinstance(value, (list, tuple, range)):
        return _flatten_list(value)
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        is_small_float = tensor.is_floating_point() and tensor.element_size() < 4
        value = (tensor.float() if is_small_float else tensor).numpy()
    if not isinstance(value, (float, np.ndarray, np.generic)):
        raise TypeError(f"an Example holds numbers, text and bytes, not {type(value).__name__}")
    if np.ma.is_masked(value):
        raise ValueError("an Example has no masked values; fill them first")
    array = np.asarray(value).reshape(-1)
    if array.dtype.kind in "biu":
        return _flatten_integers(
            array.astype(int).tolist() if array.dtype == bool else array.tolist()
        )
    if array.dtype.kind == "f":
        return "float32", cast(array, "float32").tolist()
    if array.dtype.kind in "SUOT":
        return _flatten_list(array.tolist())
    raise TypeError(f"an Example has no list of {array.dtype}; store the array's .tobytes()")


def _flatten_integers(values: list[int]) -> tuple[str, list[int]]:
    for extreme in min(values, default=0), max(values, default=0):
        if not -(2**63) <= extreme < 2**63:
            raise ValueError(f"holds {extreme}, which does not fit int64; store it as bytes")
    return "int64", values


def _flatten_list(items: Any) -> tuple[str | None, list[Any]]:
    types = set(map(type, items))
    if types == {int}:
        return _flatten_integers(list(items))
    if types == {float}:
        return _flatten(np.array(items))
    parts = [_flatten(item) for item in items]
    if len({len(values) for _, values in parts}) > 1:
        raise ValueError("its rows differ in length, which a flat list would lose")
    kinds = {kind for kind, _ in parts if kind}
    values = [value for _, part in parts for value in part]
    if kinds == {"int64", "float32"}:
        if any(isinstance(value, int) and int(np.float32(value)) != value for value in values):
            raise ValueError("it mixes floats with integers that float32 would change")
        return "float32", values
    if len(kinds) > 1:
        raise TypeError("it mixes numbers with text")
    return next(iter(kinds), None), values
