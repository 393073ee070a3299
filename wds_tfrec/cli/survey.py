"""What was seen of each feature."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from ..errors import ParseError
from ..format import Records
from ..format.example import decode_example
from .content import Content, Span
from .guessing import guess_dtype, guess_dtype_of_width

_WORK_PER_VALUE, _WORK_PER_COLUMN = 300, 6000
_LONGEST_DIGEST = 32  # Bytes values up to this size are more likely hashes than arrays.
_LONGEST_CATEGORY, _MOST_CATEGORIES = 64, 1 << 16
_FEWEST_REPEATS, _FEWEST_IN_A_TABLE = 10, 4
_SIDES = [re.compile(rf"(^|[/_])({name})$") for name in ("height", "width", "depth|channels")]


class Categories:
    """Tells short values that come again, as a model embeds them, from ids and from prose."""

    def __init__(self) -> None:
        self._distinct, self._seen, self._are_short = set[int](), 0, True

    def add(self, values: list[bytes]) -> None:
        self._are_short &= max(map(len, values)) <= _LONGEST_CATEGORY
        if self._are_short and len(self._distinct) < _MOST_CATEGORIES:
            self._distinct.update(map(hash, values))
            self._seen += len(values)

    @property
    def are_words(self) -> bool:
        return self._are_short and len(self._distinct) > 1

    @property
    def come_again(self) -> bool:
        repeats = self._seen - len(self._distinct)
        return self.are_words and repeats >= max(_FEWEST_REPEATS, self._seen // 100)

    @property
    def buckets(self) -> int:
        """A power of ten at which few share one. If new ones kept coming, many more may follow."""
        distinct = len(self._distinct)
        have_ended = 10 * distinct <= self._seen and distinct < _MOST_CATEGORIES
        return 10 ** max(len(str(distinct)) + 1, 0 if have_ended else 6)


class Profile:
    """One feature or feature list. Lengths are those of a value, or of one step."""

    def __init__(self, name: str, is_list: bool) -> None:
        self.name, self.is_list = name, is_list
        self.present = 0  # records that have it, with a kind or with steps
        self.kinds: set[str] = set()
        self.steps, self.lengths, self.numbers = Span(), Span(), Span()
        self.content, self.categories = Content(), Categories()
        self.constant: list[int] | None = None  # a few integers that all records share

    def add(self, values: list[Any]) -> int:
        """Takes the values of some records, and returns the work that it was."""
        if self.is_list:
            self.steps.add(*map(len, values))
            self.present += len(values)
            values = [step for steps in values for step in steps]
        else:
            values = [value for value in values if not isinstance(value, list) or value]
            self.present += len(values)
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        texts = [value for value in values if isinstance(value, bytes)]
        lists = [value for value in values if isinstance(value, list)]
        self.lengths.add(*set(map(len, arrays + lists)), *[1] * bool(texts))
        texts += [text for value in lists for text in value]
        work = _WORK_PER_COLUMN + _WORK_PER_VALUE * (len(values) + len(texts))
        if arrays:
            self._add_numbers(arrays)
        if texts:
            self.kinds.add("bytes")
            work += self.content.add(texts)
            self.categories.add(texts)
        return work

    def _add_numbers(self, arrays: list[np.ndarray]) -> None:
        is_first = not self.kinds
        self.kinds.update(dtype.name for dtype in {array.dtype for array in arrays})
        numbers = np.concatenate(arrays)
        if numbers.dtype.kind == "f":
            numbers = numbers[np.isfinite(numbers)]
        if len(numbers):
            ends = numbers.min(), numbers.max()
            self.numbers.add(*(int(n) if n.dtype == "int64" else float(f"{n:.6g}") for n in ends))
        if self.kinds == {"int64"} and self.lengths.only in range(1, 6):
            first = arrays[0].tolist()
            agrees = (is_first or first == self.constant) and (
                numbers.reshape(-1, len(first)) == first
            ).all()
            self.constant = first if agrees else None
        else:
            self.constant = None


class RawArray(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Survey:
    def __init__(self) -> None:
        self.profiles: dict[tuple[bool, str], Profile] = {}
        self.examples = 0
        self.others = Content()  # records that are no Example

    def add(self, records: Records) -> int:
        """Returns the work that it was."""
        columns: dict[tuple[bool, str], list[Any]] = defaultdict(list)
        others = []
        for payload in records:
            try:
                features, feature_lists = decode_example(payload)
            except ParseError:
                others.append(payload)
                continue
            for name, value in features.items():
                columns[False, name].append(value)
            for name, value in feature_lists.items():
                columns[True, name].append(value)
        self.examples += len(records) - len(others)
        work = records.nbytes + _WORK_PER_VALUE * len(records) + self.others.add(others)
        for (is_list, name), values in columns.items():
            if (is_list, name) not in self.profiles:
                self.profiles[is_list, name] = Profile(name, is_list)
            work += self.profiles[is_list, name].add(values)
        return work

    def in_order(self) -> list[Profile]:
        return [self.profiles[key] for key in sorted(self.profiles)]

    def categorical(self) -> list[Profile]:
        """In a table of categories, those with too many to come again in a sample count too."""
        found = [profile for profile in self.in_order() if profile.categories.come_again]
        if len(found) < _FEWEST_IN_A_TABLE:
            return found
        return [profile for profile in self.in_order() if profile.categories.are_words]

    def stated_shapes(self) -> list[list[int]]:
        """What features such as "shape", or "height" and "width", say in all records."""
        fixed = {p.name.lower(): p.constant for p in self.in_order() if p.constant}
        shapes = [value for name, value in fixed.items() if name.endswith("shape")]
        sides = [next((v for n, v in fixed.items() if side.search(n)), []) for side in _SIDES]
        if sides[0] and sides[1]:
            shapes.append([length for side in sides for length in side])
        return [shape for shape in shapes if min(shape) > 0]


def raw_array(profile: Profile, stated_shapes: list[list[int]]) -> RawArray | None:
    """A guess at the array in values of one size."""
    content = profile.content
    size = (content.inflated if content.kind == "zlib" else content.sizes).only
    if not size or not may_be_array(profile):
        return None
    for shape in stated_shapes:
        width, rest = divmod(size, math.prod(shape))
        if not rest and width in (1, 2, 4, 8):
            return RawArray(guess_dtype_of_width(content.middles, width), tuple(shape))
    if size <= _LONGEST_DIGEST and content.kind != "zlib":
        return None
    dtype = guess_dtype(content.middles, size)
    return RawArray(dtype, (size // np.dtype(dtype).itemsize,))


def may_be_array(profile: Profile) -> bool:
    kinds = profile.content.kinds.keys()
    is_plain = profile.content.kind in ("binary", "zlib") and kinds <= {"binary", "text", "zlib"}
    return is_plain and profile.lengths.only == 1 and not profile.content.file_formats


def varying_array_dtype(profile: Profile) -> str | None:
    """A guess at the dtype in values of several sizes."""
    content = profile.content
    if content.kind != "zlib" and content.sizes.ends[1] <= _LONGEST_DIGEST:
        return None
    return guess_dtype(content.middles, content.size_divisor) if may_be_array(profile) else None
