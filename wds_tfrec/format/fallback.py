"""What `_core.pyi` describes, but for Schema, on protobuf and crc32c."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError

from .checksum import mask
from .protos import message_classes

CRC_CODE = "crc32c package"
VARINT_CODE = "protobuf"

_Item = tuple[bytes, int, int, int]


class Records:
    def __init__(
        self, payloads: list[bytes], shard: int = 0, number: int = 0, offset: int = 0
    ) -> None:
        self._items: list[_Item] = []
        for i, payload in enumerate(payloads):
            self._items.append((payload, shard, number + i, offset))
            offset += len(payload) + 16
        self.nbytes = sum(map(len, payloads))

    @staticmethod
    def _of(items: Iterable[_Item]) -> Records:
        records = Records([])
        records._items = list(items)
        records.nbytes = sum(map(len, records))
        return records

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[bytes]:
        return (item[0] for item in self._items)

    def __getitem__(self, index: int | slice) -> bytes | Records:
        return self._of(self._items[index]) if isinstance(index, slice) else self._items[index][0]

    def take(self, indices: np.ndarray) -> Records:
        if (indices < 0).any():
            raise IndexError("record index out of range")
        return self._of(self._items[i] for i in indices.tolist())

    @staticmethod
    def concat(parts: list[Records]) -> Records:
        return Records._of(item for part in parts for item in part._items)

    def places(self) -> np.ndarray:
        rows = [(*place, len(payload)) for payload, *place in self._items]
        return np.array(rows, np.int64).reshape(-1, 4)


def _checksum_follows(data: memoryview, start: int, end: int) -> bool:
    return mask(crc32c(data[start:end])) == struct.unpack_from("<I", data, end)[0]


def walk_frames(data: memoryview, limit: int, max_size: int) -> np.ndarray:
    bounds = [start := 0]
    while len(bounds) <= limit and (room := len(data) - start - 16) >= 0:
        (size,) = struct.unpack_from("<Q", data, start)
        if size > min(room, max_size) or not _checksum_follows(data, start, start + 8):
            break
        bounds.append(start := start + size + 16)
    return np.array(bounds, np.int64)


def split_frames(
    data: memoryview, limit: int, max_size: int, verify: bool, shard: int, number: int, offset: int
) -> Records:
    bounds = walk_frames(data, limit, max_size).tolist()
    payloads = []
    for start, end in itertools.pairwise(bounds):
        if verify and not _checksum_follows(data, start + 12, end - 4):
            break
        payloads.append(bytes(data[start + 12 : end - 4]))
    return Records(payloads, shard, number, offset)


def read_runs(
    paths: tuple[bytes, ...], requests: np.ndarray, max_size: int, verify: bool
) -> tuple[Records, np.ndarray]:
    """It may always leave a run to the reader, and without C nothing is gained by trying."""
    return Records([]), np.empty(0, np.int64)


def find_frame(data: memoryview) -> int:
    # Twelve zeros are no header, and passing over them here keeps zero-filled holes quick.
    for match in re.finditer(rb"(?s)(?=.{5}\0{3}.{4})(?!\0{12})", data):
        if _checksum_follows(data, match.start(), match.start() + 8):
            return match.start()
    return -1


def decode_example(
    payload: bytes, wanted: Container[tuple[bytes, bool]] | None
) -> tuple[dict[str, Any], dict[str, list[Any]]] | None:
    try:
        example = message_classes()["Example"].FromString(payload)
        if not (example.features.entries or example.feature_lists.entries):
            # Anything but empty maps shows it to be some other message.
            size = example.ByteSize()
            example.DiscardUnknownFields()
            return ({}, {}) if example.ByteSize() == size else None
        features = _decode_map(example.features, False, wanted)
        return features, _decode_map(example.feature_lists, True, wanted)
    except (DecodeError, UnicodeDecodeError):
        return None


def _decode_map(
    encoded: Any, is_list: bool, wanted: Container[tuple[bytes, bool]] | None
) -> dict[str, Any]:
    decoded = {}
    for entry in encoded.entries:
        if not entry.parts and entry.name[:1] in (b"", b"\n"):
            raise DecodeError("an inner message stands in place of a name")
        if wanted is None or (entry.name, is_list) in wanted:
            value = message_classes()["FeatureList" if is_list else "Feature"]()
            for part in entry.parts:
                value.MergeFromString(part)
            name = entry.name.decode()
            decoded[name] = list(map(_values, value.steps)) if is_list else _values(value)
    return decoded


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind in ("int64", "float32"):
        return np.array(getattr(feature, kind).values, kind)
    values = list(feature.bytes.values)
    return values[0] if len(values) == 1 else values
