"""Guesses what the bytes values of a feature hold."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import warnings
from collections import Counter

from ..errors import ParseError
from ..features import dtypes, encodings
from ..features.encodings import Allowance
from ..features.feature import MAX_BYTES
from ..images import may_be_picture, read_layout
from .file_formats import BY_CHANCE, file_format

PICTURES = {"JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000"}

_CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1B), *range(0x1C, 0x20)])
_TENSOR = re.compile(rb"\x08[\x01-\x17]\x12")  # a dtype, then a shape
_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_EXAMPLE_BYTES, _MIDDLE_BYTES = 4096, 32768
_WORK_TO_LOOK, _WORK_TO_OPEN = 600, 16_000


class Span:
    """The least and the greatest value that was added."""

    def __init__(self) -> None:
        self.ends: list = []

    def add(self, *values: float) -> None:
        if known := [*self.ends, *values]:
            self.ends = [min(known), max(known)]

    @property
    def only(self) -> int | None:
        return self.ends[0] if self.ends and self.ends[0] == self.ends[1] else None

    def __str__(self) -> str:
        return " to ".join(map(str, dict.fromkeys(self.ends)))


class Content:
    def __init__(self) -> None:
        self.kinds: Counter[str] = Counter()
        self.sizes, self.inflated = Span(), Span()
        self.types: set[str] = set()  # the modes of pictures, and the dtypes of tensors
        self.shapes: dict[int, list[Span]] = {}  # by rank; a picture's is (height, width)
        self.example = b""  # the start of the first value that isn't empty, inflated
        self.middles = b""  # of the first values, inflated; arrays often start with a blank border
        self.size_divisor = 0  # the greatest that all sizes share, inflated
        self.is_animated = False
        self._formats: Counter[str] = Counter()  # of files that are no picture, or lie within zlib

    def add(self, values: list[bytes]) -> int:
        """Returns the work that it was."""
        self.sizes.add(*set(map(len, values)))
        work = 0
        if values and _is_text(b"\n".join(values)):
            self.kinds["text"] += len(values)
        else:
            work = sum(map(self._add_one, values))
        self.example = self.example or next(filter(None, values), b"")[:_EXAMPLE_BYTES]
        return work

    @property
    def kind(self) -> str:
        """One of "text", "picture", "tensor" and "zlib" if all values are that, else "binary"."""
        kinds = {"picture" if kind in PICTURES else kind for kind in self.kinds}
        return kinds.pop() if len(kinds) == 1 else "binary"

    @property
    def file_formats(self) -> list[str]:
        """Those that the values are known to have. Such values are no raw arrays."""
        half = self.kinds.total() / 2
        return sorted(
            name for name, n in self._formats.items() if name not in BY_CHANCE or n > half
        )

    def describe(self) -> str:
        shapes, files = self.shapes.values(), "".join(f"; {name}" for name in self.file_formats)
        if self.kind == "text":
            text = self.example.decode(errors="ignore")
            return f"text, such as {text[:40]!r}{'...' if text[40:] else ''}"
        if self.kind == "picture":
            height, width = self.shapes[2]
            formats, modes = ", ".join(sorted(self.kinds)), ", ".join(sorted(self.types))
            frames = "; several frames or pages" if self.is_animated else ""
            return f"{formats}; {width} wide, {height} high; {modes}{frames}"
        if self.kind == "tensor":
            shown = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
            return f"serialized tensor of {' or '.join(sorted(self.types))}, shape {shown}"
        if self.kind == "zlib":
            return f"zlib, inflating to {self.inflated} bytes{files}"
        if self.kinds.keys() & {"tensor", "unreadable picture", *PICTURES}:
            return "mixed: " + ", ".join(f"{n} {kind}" for kind, n in self.kinds.most_common())
        return f"binary, {self.sizes} bytes{files}"

    def _add_one(self, value: bytes) -> int:
        kind, work = "binary", _WORK_TO_OPEN
        with contextlib.suppress(ParseError):
            if may_be_picture(value):
                kind = self._add_picture(value)
            elif _TENSOR.match(value) and (dtype := _tensor_dtype(value[:2])):
                tensor = encodings.from_tensor(value, dtype, Allowance(MAX_BYTES))
                self._add_shape(dtype, tensor.shape)
                kind, work = "tensor", work + tensor.nbytes
            elif value.startswith(_ZLIB):
                data = encodings.inflate([value], MAX_BYTES)
                work += MAX_BYTES if data is None else len(data)
                if data is not None:
                    self.inflated.add(len(data))
                    self._add_array(data)
                    kind, self.example = "zlib", self.example or bytes(data[:_EXAMPLE_BYTES])
            else:
                kind, work = "text" if _is_text(value) else "binary", _WORK_TO_LOOK
        if kind in ("binary", "text"):
            self._add_array(value)
        self.kinds[kind] += 1
        return work

    def _add_picture(self, value: bytes) -> str:
        """Reads only the header."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                layout = read_layout(value)
        except ParseError:
            return "unreadable picture"
        self._add_shape(layout.type_name, (layout.height, layout.width))
        self.is_animated |= layout.is_animated
        return layout.format

    def _add_array(self, data: bytes | bytearray) -> None:
        if name := "picture" if may_be_picture(bytes(data[:64])) else file_format(data):
            self._formats[name] += 1
        self.size_divisor = math.gcd(self.size_divisor, len(data))
        if len(self.middles) < _MIDDLE_BYTES:
            # In steps of 8 bytes, so that values of any width stay aligned.
            start = max(0, len(data) - _EXAMPLE_BYTES) // 16 * 8
            piece = bytes(data[start : start + _EXAMPLE_BYTES])
            self.middles += piece + bytes(-len(piece) % 8)

    def _add_shape(self, type_name: str, shape: tuple[int, ...]) -> None:
        self.types.add(type_name)
        spans = self.shapes.setdefault(len(shape), [Span() for _ in shape])
        for span, length in zip(spans, shape, strict=True):
            span.add(length)


def _is_text(value: bytes) -> bool:
    try:
        value.decode()
    except UnicodeDecodeError:
        return False
    return len(value.translate(None, _CONTROL_BYTES)) == len(value)


@functools.cache
def _tensor_dtype(dtype_field: bytes) -> str | None:
    """The field alone is a sound tensor, which reads only as its own dtype."""
    for dtype in dtypes.NAMES:
        with contextlib.suppress(ParseError):
            encodings.from_tensor(dtype_field, dtype, Allowance(MAX_BYTES))
            return dtype
    return None
