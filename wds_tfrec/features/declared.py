"""The parser for declared features.

The compiled core fills whole columns where records are as declared. Where it declines, or is
absent, records are taken one by one, and only that path words errors.
"""

from __future__ import annotations

import io
from collections.abc import Collection
from typing import Any

import cloudpickle
import numpy as np

from ..errors import ParseError
from ..format import NATIVE, Records
from ..format.core import loops
from ..format.example import decode_example
from ..format.recycling import empty
from ..images import Image, as_packed_floats, seeds_drawn_by
from .dtypes import as_tensors
from .feature import OFFSETS_SUFFIX, Feature
from .field import Field, pads_natively
from .padding import LENGTH_SUFFIX, Padding
from .parsers import Parser
from .words import Vocabulary


class DeclaredParser(Parser):
    batchable = True

    def __init__(
        self,
        features: dict[str, Any],
        paddings: dict[str, Padding] | None = None,
        packed_floats: frozenset[str] = frozenset(),
        documents: tuple[str, ...] = (),
    ) -> None:
        """`packed_floats` names the pictures that are known to be `PackedFloats`.

        With `documents`, the columns are just these, each as a `Ragged`. The other features are
        still parsed, so that the same records are bad on every path.
        """
        _check_declarations(features)
        self._features, self._paddings = features, paddings or {}
        self._packed_floats, self._documents = packed_floats, documents
        self._images = {key: kind for key, kind in features.items() if isinstance(kind, Image)}
        self._fields = [
            Field(key, _stored_as(feature), self._paddings.get(key), key in documents)
            for key, feature in features.items()
        ]
        self._wanted = {(field.column.name, field.column.is_list) for field in self._fields}
        if len(self._wanted) < len(self._fields):
            raise ValueError('a feature list is declared both with and without "feature_lists/"')
        columns = tuple(field.column for field in self._fields)
        self._schema = loops.Schema(columns) if NATIVE else None
        # Worked out once, since a table of scalars spends much of its time on Python per column.
        self._layouts = [field.layout for field in self._fields]
        self._unfinished = [pair for pair in enumerate(self._fields) if not pair[1].array_is_final]
        self.picture_seeds = seeds_drawn_by(self._images.values())
        self.heavy = bool(self._images)
        self.ragged_features = {f.key: f.feature for f in self._fields if f.feature.ragged}

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._features, self._paddings, self._packed_floats, self._documents
        return DeclaredParser, arguments

    def parses_like(self, other: Parser) -> bool:
        return isinstance(other, DeclaredParser) and _Outline.of(self) == _Outline.of(other)

    def padded(self, padding: Padding) -> Parser | None:
        for key in padding.lengths:
            if key in self._paddings or key + LENGTH_SUFFIX in self._features:
                return None
        if not (padding.suits_parser and self._are_lists(padding.lengths)):
            return None
        paddings = self._paddings | dict.fromkeys(padding.lengths, padding)
        try:
            return DeclaredParser(self._features, paddings, self._packed_floats)
        except ParseError:
            return None  # the value fits no such array, which the stage will say

    def ragged(self, keys: Collection[str]) -> Parser | None:
        if self.heavy or self._paddings or not self._are_lists(keys):
            return None
        return DeclaredParser(self._features, documents=tuple(keys))

    def _are_lists(self, keys: Collection[str]) -> bool:
        features = map(self._features.get, keys)
        return all(isinstance(each, Feature) and pads_natively(each) for each in features)

    def declared_shape(self, key: str) -> tuple[int, ...] | None:
        if not isinstance(feature := self._features.get(key), Feature):
            return None
        return (-1, *(feature.shape or ())) if feature.sequence else feature.shape

    def without_images(self) -> Parser:
        stored = {key: _stored_as(feature) for key, feature in self._features.items()}
        return DeclaredParser(stored, self._paddings, self._packed_floats) if self._images else self

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        seeds = np.array([seed], np.uint64) if self.random else None
        columns = self.columns(Records.of([payload]), seeds)
        return {key: column[0] for key, column in columns.items()}

    def columns(self, records: Records, seeds: np.ndarray | None) -> dict[str, Any]:
        columns = self._parse_together(records) or self._parse_one_by_one(records)
        if self._documents:
            return {key: columns[key] for key in self._documents}
        for key in self._packed_floats:
            columns[key] = as_packed_floats(columns[key])
        for key, image in self._images.items():
            columns.update(image.columns(key, columns[key], seeds))
            # torchvision's transforms would pass over NumPy arrays in silence.
            columns[key] = as_tensors(columns[key])
        return columns

    def _parse_together(self, records: Records) -> dict[str, Any] | None:
        if self._schema is None:
            return None
        rows = (len(records),)
        try:
            arrays = [
                empty(rows + layout[0], layout[1]) if layout else field.new_values
                for layout, field in zip(self._layouts, self._fields, strict=True)
            ]
        except MemoryError:
            return None  # the records will show whether the declared shape is to blame
        results = self._schema.fill(records, tuple(arrays))
        if results is None:
            return None
        columns: dict[str, Any] = dict(zip(self._features, arrays, strict=True))
        try:
            for i, field in self._unfinished:
                columns.update(field.from_filled(arrays[i], results[i]))
        except ParseError:
            return None
        return columns

    def _parse_one_by_one(self, records: Records) -> dict[str, Any]:
        values: dict[str, list[Any]] = {field.key: [] for field in self._fields}
        for row, payload in enumerate(records):
            try:
                stored = decode_example(payload, self._wanted)
                for field in self._fields:
                    value = stored[field.column.is_list].get(field.name)
                    values[field.key].append(field.value(value, payload))
            except ParseError as error:
                raise ParseError(str(error), row) from None
        columns: dict[str, Any] = dict.fromkeys(values)
        for field in self._fields:
            columns.update(field.from_values(values[field.key]))
        return columns


class _Outline(cloudpickle.Pickler):
    """Pickles all but the words of vocabularies, of which equal ones are one object."""

    @classmethod
    def of(cls, parser: Parser) -> bytes:
        cls(file := io.BytesIO()).dump(parser)
        return file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        return id(value) if isinstance(value, Vocabulary) else None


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
        if isinstance(feature, Feature) and feature.ragged and key + OFFSETS_SUFFIX in features:
            raise ValueError(
                f"ragged=True would overwrite {key + OFFSETS_SUFFIX!r}; leave that feature out"
            )
