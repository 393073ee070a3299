"""The parser for declared features.

The compiled core fills whole columns where records are as declared. Where it declines, or is
absent, records are taken one by one, and only that path words errors.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from cloudpickle import dumps

from ..errors import ParseError
from ..format import NATIVE, Records
from ..format.core import loops
from ..format.example import decode_example
from ..format.recycling import empty
from ..images import Image, as_packed_floats, seeds_drawn_by
from .dtypes import as_tensors
from .feature import Feature
from .field import Field, pads_natively
from .padding import LENGTH_SUFFIX, Padding
from .parsers import Parser
from .ragged import RaggedParser


class DeclaredParser(Parser):
    batchable = True

    def __init__(
        self,
        features: dict[str, Any],
        padding: Padding | None = None,
        packed_floats: frozenset[str] = frozenset(),
    ) -> None:
        """`packed_floats` names the pictures that are known to be `PackedFloats`."""
        _check_declarations(features)
        self._features, self._padding, self._packed_floats = features, padding, packed_floats
        self._images = {key: kind for key, kind in features.items() if isinstance(kind, Image)}
        self._fields = [
            Field(
                key,
                _stored_as(feature),
                padding if padding and key in padding.lengths else None,
            )
            for key, feature in features.items()
        ]
        self._wanted = {(field.column.name, field.column.is_list) for field in self._fields}
        if len(self._wanted) < len(self._fields):
            raise ValueError('a feature list is declared both with and without "feature_lists/"')
        columns = tuple(field.column for field in self._fields)
        self._schema = loops.Schema(columns) if NATIVE else None
        # Worked out once, since a table of scalars spends much of its time on Python per column.
        self._layouts = [
            (field.row_shape, field.array_dtype) if field.column.kind else None
            for field in self._fields
        ]
        self._unfinished = [pair for pair in enumerate(self._fields) if not pair[1].array_is_final]
        self.picture_seeds = seeds_drawn_by(self._images.values())
        self.heavy = bool(self._images)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeclaredParser, (self._features, self._padding, self._packed_floats)

    def parses_like(self, other: Parser) -> bool:
        return isinstance(other, DeclaredParser) and dumps(self) == dumps(other)

    def padded(self, padding: Padding) -> Parser | None:
        for key in padding.lengths:
            feature = self._features.get(key)
            if not (isinstance(feature, Feature) and pads_natively(feature)):
                return None
            if key + LENGTH_SUFFIX in self._features:
                return None
        try:
            return (
                None
                if self._padding
                else DeclaredParser(self._features, padding, self._packed_floats)
            )
        except ParseError:
            return None  # the value fits no such array, which the stage will say

    def ragged(self, keys: Collection[str]) -> Parser | None:
        fields = [field for field in self._fields if field.key in keys]
        if self.heavy or self._padding or len(fields) < len(keys):
            return None
        if not all(pads_natively(field.feature) for field in fields):
            return None
        others = {key: feature for key, feature in self._features.items() if key not in keys}
        return RaggedParser(self, fields, DeclaredParser(others) if others else None)

    def declared_shape(self, key: str) -> tuple[int, ...] | None:
        if not isinstance(feature := self._features.get(key), Feature):
            return None
        return (-1, *(feature.shape or ())) if feature.sequence else feature.shape

    def without_images(self) -> Parser:
        stored = {key: _stored_as(feature) for key, feature in self._features.items()}
        return DeclaredParser(stored, self._padding, self._packed_floats) if self._images else self

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        seeds = np.array([seed], np.uint64) if self.random else None
        return {
            key: column[0] for key, column in self.columns(Records.of([payload]), seeds).items()
        }

    def columns(self, records: Records, seeds: np.ndarray | None) -> dict[str, Any]:
        columns = self._parse(records)
        for key in self._packed_floats:
            columns[key] = as_packed_floats(columns[key])
        for key, image in self._images.items():
            columns.update(image.columns(key, columns[key], seeds))
            # torchvision's transforms would pass over NumPy arrays in silence.
            columns[key] = as_tensors(columns[key])
        return columns

    def _parse(self, records: Records) -> dict[str, Any]:
        return self._parse_together(records) or self._parse_one_by_one(records)

    def _parse_together(self, records: Records) -> dict[str, Any] | None:
        if self._schema is None:
            return None
        rows = (len(records),)
        try:
            arrays = [layout and empty(rows + layout[0], layout[1]) for layout in self._layouts]
        except MemoryError:
            return None  # the records will show whether the declared shape is to blame
        results = self._schema.fill(records, tuple(arrays))
        if results is None:
            return None
        columns: dict[str, Any] = dict(zip(self._features, arrays, strict=True))
        try:
            for i, field in self._unfinished:
                if field.padding:
                    columns[field.key + LENGTH_SUFFIX] = results[i]
                elif field.column.kind:
                    columns[field.key] = field.from_array(columns[field.key])
                else:
                    values = [field.value(stored, b"") for stored in results[i]]
                    columns[field.key] = field.from_values(values)
        except ParseError:
            return None
        return columns

    def _parse_one_by_one(self, records: Records) -> dict[str, Any]:
        values: dict[str, list[Any]] = {field.key: [] for field in self._fields}
        lengths: dict[str, list[Any]] = {field.key: [] for field in self._fields if field.padding}
        for row, payload in enumerate(records):
            try:
                stored = decode_example(payload, self._wanted)
                for field in self._fields:
                    value = field.value(stored[field.column.is_list].get(field.name), payload)
                    if field.padding:
                        value, length = field.padding.pad(field.key, value)
                        lengths[field.key].append(length)
                    values[field.key].append(value)
            except ParseError as error:
                raise ParseError(str(error), row) from None
        columns = {field.key: field.from_values(values[field.key]) for field in self._fields}
        for key, counts in lengths.items():
            columns[key + LENGTH_SUFFIX] = np.array(counts, np.int64)
        return columns


def _stored_as(declaration: Feature | Image) -> Feature:
    if isinstance(declaration, Feature):
        return declaration
    return Feature("bytes", default=b"" if declaration.missing == "zeros" else None)


def _check_declarations(features: dict[str, Any]) -> None:
    if not features:
        raise ValueError("features is empty; leave it out to get all features of each record")
    for key, feature in features.items():
        if not isinstance(key, str):
            raise TypeError(f"feature names must be str; got {key!r}")
        if key in ("__key__", "__url__", "__mask__"):
            raise ValueError(f"the name {key!r} is reserved, so it can't be declared")
        if not isinstance(feature, (Feature, Image)):
            raise TypeError(
                f"features[{key!r}] must be a wds_tfrec.Feature or Image, such as "
                f'Feature("int64", (-1,)); got {feature!r}'
            )
