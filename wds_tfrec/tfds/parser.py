"""The parser that a `features.json` describes."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..errors import ParseError, printable
from ..features import Padding, Parser, make_parser
from ..features.declared import DeclaredParser
from ..features.padding import LENGTH_SUFFIX
from ..format import Records
from ..format.example import feature_names
from ..storage import Storage, parent, resolve
from ..storage.urls import shown
from .leaf import Leaf
from .schema import Steps, build, leaves, map_leaves

_MAX_LABEL_BYTES = 128 << 20

StepForm = Literal["rows", "columns"]


def tfds_features(
    json_path: str | os.PathLike[str],
    *,
    only: str | Iterable[str] | None = None,
    decode_images: bool = True,
    steps: StepForm = "rows",
    storage_options: Mapping[str, Any] | None = None,
) -> TfdsParser:
    """A `features.json` as a value for `features=`, with `class_names` from the files beside it."""
    storage, url = Storage(storage_options=storage_options), os.fspath(json_path)
    tree = read_tree(storage.read_json(url), url)
    class_names = read_class_names(storage, parent(url), tree)
    return TfdsParser(tree, only, decode_images, class_names, steps)


def read_tree(description: Any, url: str) -> dict[str, Any]:
    try:
        tree = build(description)
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        reason = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{shown(url)} is not a features.json as TFDS writes it: {printable(reason)}."
        ) from error
    if not (isinstance(tree, dict) and any(leaves(tree))):
        raise ValueError(f"{shown(url)} must describe a dict of features, as a sample is one.")
    return tree


def read_class_names(storage: Storage, folder: str, tree: Any) -> dict[str, list[str]]:
    found = {}
    for leaf in leaves(tree):
        if leaf.classes is None:
            continue
        url = resolve(folder, "-".join(leaf.path).replace("/", ".") + ".labels.txt")
        try:
            content = io.BytesIO(storage.read_bytes(url, limit=_MAX_LABEL_BYTES))
            names = [
                line.strip() for line in io.TextIOWrapper(content, "utf-8-sig") if line.strip()
            ]
            if leaf.classes not in (0, len(names)):
                raise ValueError(f"it has {len(names)} names for {leaf.classes} classes")
            found[leaf.key] = names
        except FileNotFoundError:
            pass  # the classes have only numbers
        except (OSError, ValueError) as error:  # the records are of use without the names
            warnings.warn(
                f"class_names lacks {leaf.key!r}, since {shown(url)} can't be used ({error}). "
                "It should be UTF-8 text with one name on each line.",
                stacklevel=3,
            )
    return found


def declared_within(tree: dict[str, Any], features: Any) -> Any:
    """The user's own `features=`, with what only `features.json` knows: which images are floats."""
    floats = [leaf for leaf in leaves(tree) if leaf.left_encoded().packs_floats]
    if not (floats and isinstance(features, Mapping)):
        return features
    keys = {key for leaf in floats for key in leaf.declare(lenient=False)}
    return DeclaredParser(dict(features), packed_floats=frozenset(keys & features.keys()))


class TfdsParser(Parser):
    """Parses the stored features as declared ones, and then nests and decodes them."""

    batchable = True

    def __init__(
        self,
        tree: dict[str, Any],
        only: str | Iterable[str] | None,
        decode_images: bool,
        class_names: dict[str, list[str]],
        steps: StepForm = "rows",
    ) -> None:
        if steps not in ("rows", "columns"):
            raise ValueError(f'steps must be "rows" or "columns"; got {steps!r}.')
        self._steps: StepForm = steps
        self.class_names = class_names
        self._described = [leaf.key for leaf in leaves(tree)]
        if only is not None:
            tree = _narrowed(tree, [only] if isinstance(only, str) else list(only))
        if not decode_images:
            tree = map_leaves(tree, Leaf.left_encoded)
        self._tree = tree
        self._has_steps = any(isinstance(node, Steps) for node in tree.values())
        strict, lenient = _declare(tree, lenient=False), _declare(tree, lenient=True)
        self._expected = {key for key, feature in strict.items() if feature.default is None}
        self._required = {key for key, feature in lenient.items() if feature.default is None}
        self._strict, self._lenient = make_parser(strict), make_parser(lenient)
        self._added: list[str] = []
        self.heavy = any(leaf.encoding == "image" for leaf in leaves(tree))

    def sample(self, payload: bytes, seed: int) -> dict[str, Any]:
        return {key: column[0] for key, column in self.columns(Records.of([payload]), None).items()}

    def columns(self, records: Records, seeds: np.ndarray | None) -> dict[str, Any]:
        stored = self._stored(records)
        columns = {}
        for name, node in self._tree.items():
            if isinstance(node, Leaf) and node.is_column:
                columns[name] = node.finish(stored[name])
                continue
            columns[name] = column = []
            try:
                for row in range(len(records)):
                    column.append(_read(node, stored, row, self._steps))
            except ParseError as error:
                raise ParseError(str(error), len(column)) from None
        return columns | {key: stored[key] for key in self._added}

    def padded(self, padding: Padding) -> Parser | None:
        for key in padding.lengths:
            node = self._tree.get(key)
            if not (isinstance(node, Leaf) and node.is_column) or node.dtype == "uint64":
                return None
        strict, lenient = self._strict.padded(padding), self._lenient.padded(padding)
        if not (strict and lenient):
            return None
        parser = copy.copy(self)
        parser._strict, parser._lenient = strict, lenient
        parser._added = [key + LENGTH_SUFFIX for key in padding.lengths]
        return parser

    def declared_shape(self, key: str) -> tuple[int, ...] | None:
        for leaf in leaves(self._tree):
            if leaf.key == key:  # a sequence is one of steps, also if its length is fixed
                return (-1,) * len(leaf.lengths) + leaf.shape
        return None

    def without_images(self) -> Parser:
        if not self.heavy:
            return self
        parser = TfdsParser(self._tree, None, False, self.class_names, self._steps)
        parser._described = self._described
        return parser

    def _stored(self, records: Records) -> dict[str, Any]:
        # Episodes are checked first: it costs them little, while a failed try copies all cameras.
        if not self._has_steps:
            with contextlib.suppress(ParseError):
                return self._strict.columns(records, None)
        # Optional text and empty sequences may be left out, and features.json doesn't say where.
        # But with the wrong features.json, that would give empty samples and no error.
        for row, payload in enumerate(records):
            try:
                names = feature_names(payload)
            except ParseError as error:
                raise ParseError(str(error), row) from None
            if missing := self._expected - names:
                others = [n for n in names if not any(_is_under(n, k) for k in self._described)]
                if others or missing & self._required:
                    raise ParseError(
                        f"features.json does not fit the record, which lacks {sorted(missing)[:10]}"
                        f" and has {sorted(others or names)[:10]}; only= can leave features out",
                        row,
                    )
        return self._lenient.columns(records, None)


def _is_under(key: str, branch: str) -> bool:
    return key == branch or key.startswith(f"{branch}/")


def _narrowed(tree: dict[str, Any], names: list[str]) -> dict[str, Any]:
    keys = [leaf.key for leaf in leaves(tree)]
    unknown = [name for name in names if not any(_is_under(key, name) for key in keys)]
    if unknown or not names:
        raise ValueError(f"only= has {unknown or 'no names'}, but the features are {keys}.")
    return map_leaves(tree, lambda x: x if any(_is_under(x.key, name) for name in names) else None)


def _declare(tree: dict[str, Any], lenient: bool) -> dict[str, Any]:
    features = {}
    for leaf in leaves(tree):
        try:
            features.update(leaf.declare(lenient))
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"The TFDS feature {leaf.key!r} can't be read: {error}. Leave it out with only=, "
                "or declare the stored features with features=."
            ) from None
    return features


def _read(node: Any, stored: dict[str, Any], row: int, steps: StepForm) -> Any:
    if isinstance(node, dict):
        return {name: _read(child, stored, row, steps) for name, child in node.items()}
    if not isinstance(node, Steps):
        return node.read(stored, row)
    values = _read(node.step, stored, row, steps)
    if steps == "rows":
        return _as_rows(values, node.key, node.depth)
    _count_steps(list(leaves(values)), node.key, node.depth)
    return values


def _count_steps(columns: Sequence[Any], key: str, depth: int = 0) -> int:
    """The length that all columns must share, as they must theirs `depth` levels further in."""
    counts = set(map(len, columns))
    if len(counts) > 1:
        raise ParseError(f"the features under {key!r} differ in length: {sorted(counts)}")
    if depth:
        for inner in zip(*columns, strict=True):
            _count_steps(inner, key, depth - 1)
    return max(counts, default=0)


def _as_rows(values: Any, key: str, depth: int) -> list[Any]:
    """From dicts of sequences to sequences of dicts, through `depth` + 1 levels."""
    steps = _unzip(values, _count_steps(list(leaves(values)), key))
    return [_as_rows(step, key, depth - 1) for step in steps] if depth else steps


def _unzip(values: Any, count: int) -> list[Any]:
    if not isinstance(values, dict):
        return list(values)
    columns = {name: _unzip(child, count) for name, child in values.items()}
    return [{name: column[i] for name, column in columns.items()} for i in range(count)]
