"""Example and SequenceExample records, as they are stored."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from ..errors import ParseError
from .core import loops

LIST_PREFIX = "feature_lists/"


def decode_example(
    payload: bytes, wanted: Container[tuple[bytes, bool]] | None = None
) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The features and the feature lists. `wanted` holds (name, whether it is a feature list)."""
    decoded = loops.decode_example(payload, wanted)
    if decoded is None:
        raise ParseError(
            f"the record is not an Example or SequenceExample (it starts {payload[:16]!r}); "
            'pass parse="raw" for its bytes, or a protobuf class or a function as parse='
        )
    return decoded


def feature_names(payload: bytes) -> set[str]:
    """The names of the features, with none of their values copied."""
    asked = _NoneWanted()
    decode_example(payload, asked)
    return {name.decode(errors="replace") for name, is_list in asked.keys if not is_list}


class _NoneWanted:
    """Notes what it is asked for."""

    def __init__(self) -> None:
        self.keys: list[Any] = []

    def __contains__(self, key: object) -> bool:
        self.keys.append(key)
        return False


def parse_example(payload: bytes) -> dict[str, Any]:
    """All values in one dict. A feature list whose name is taken gets LIST_PREFIX."""
    sample, feature_lists = decode_example(payload)
    for name, steps in feature_lists.items():
        key = name
        while key in sample or (key != name and key in feature_lists):
            key = LIST_PREFIX + key
        sample[key] = steps
    return sample
