"""What `_core.pyi` describes, but for Schema and permutation, on protobuf and crc32c."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import struct
from collections.abc import Container
from typing import Any

import numpy as np
from crc32c import crc32c
from google.protobuf.message import DecodeError

from .checksum import mask
from .protos import message_classes

CRC_CODE = "crc32c package"
VARINT_CODE = "protobuf"


def payloads(records: Any) -> list[bytes]:
    chunks, spans = records.chunks, records.table[:, 3:].tolist()
    return [bytes(chunks[chunk][start : start + size]) for size, chunk, start in spans]


def join(pieces: list[bytes], target: np.ndarray) -> None:
    target.data[:] = b"".join(pieces)


def copy_table(
    table: np.ndarray, chunks: list[Any], out: np.ndarray, kept: list[Any], places: Any = None
) -> None:
    out[:] = table if places is None else table[places]
    used, numbers = np.unique(out[:, 4], return_inverse=True)
    out[:, 4] = numbers + len(kept)
    kept.extend(chunks[number] for number in used.tolist())


def payload_bytes(table: np.ndarray) -> int:
    return int(table[:, 3].sum())


def origins(table: np.ndarray, first_repeat: int, own_pass: int, seed: int) -> np.ndarray:
    passes, shards = np.divmod(table[:, 0], 1 << 24)
    draws = (passes - own_pass) << 32 ^ seed - (seed >> 63 << 64)  # as a signed number
    rest = np.full(len(table), -1), passes, passes >= first_repeat, draws, np.zeros_like(draws)
    return np.column_stack([shards, table[:, 1:4], *rest]).ravel()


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


def frame_extents(
    extents: np.ndarray, chunk: Any, rows: np.ndarray, max_size: int, verify: bool, files: Any = ()
) -> int:
    done = 0
    for extent in extents:
        file, tag, number, offset, skip, count, length, start, got, _, _ = extent.tolist()
        if files:
            got = _read(files[file], offset, memoryview(chunk)[start : start + length])
        data = memoryview(chunk)[start : start + got]
        bounds = walk_frames(data, skip + count, max_size).tolist()
        found, end = 0, bounds[min(skip, len(bounds) - 1)]
        for at, stop in itertools.pairwise(bounds[skip:]):
            if done == len(rows) or (verify and not _checksum_follows(data, at + 12, stop - 4)):
                break
            rows[done] = tag, number + skip + found, offset + at, stop - at - 16, 0, start + at + 12
            done, found, end = done + 1, found + 1, stop
        extent[-3:] = got, found, offset + end
    return done


def _read(source: tuple[bytes, bytes], offset: int, target: memoryview) -> int:
    path, version = source
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(offset)
        got, found = file.readinto(target), os.fstat(file.fileno())
        return got * (struct.pack("=qq", found.st_size, found.st_mtime_ns) == version)
    return 0


def announce_extents(extents: np.ndarray, files: Any) -> bool:
    """It is only a hint, and without C the disk is not what is slow."""
    return False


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
