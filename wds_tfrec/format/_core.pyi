from collections.abc import Container, Iterator
from typing import Any, overload

import numpy as np

from .columns import Column

CRC_CODE: str
VARINT_CODE: str

class Records:
    """An immutable sequence of payloads. Each is freed once no Records holds it."""

    def __init__(
        self, payloads: list[bytes], shard: int = 0, number: int = 0, offset: int = 0
    ) -> None:
        """Payloads that follow each other in a shard, from the given place on."""
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[bytes]: ...
    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> Records: ...
    @property
    def nbytes(self) -> int: ...
    def take(self, indices: np.ndarray) -> Records: ...
    @staticmethod
    def concat(parts: list[Records]) -> Records: ...
    def places(self) -> np.ndarray:
        """One int64 row for each record: shard, number, offset of the frame, payload size."""

class Schema:
    def __init__(self, columns: tuple[Column, ...], is_complete: bool = False, /) -> None:
        """With `is_complete`, `fill` declines records that have other features too."""
    def fill(self, records: Records, arrays: tuple[Any, ...]) -> list[Any] | None:
        """Fills the array of each column that has a kind, with the GIL released.

        The result has, for a padded column, its lengths, and for a column with no kind its values
        as `decode_example` gives them, None where absent. Returns None if it can't do all rows.
        A ragged column takes a function from its total length to an array, and gives that array
        and the lengths.
        """

def crc32c(data: bytes | memoryview, crc: int = 0, /) -> int: ...
def split_frames(
    data: memoryview, limit: int, max_size: int, verify: bool, shard: int, number: int, offset: int
) -> Records:
    """The whole, sound frames that `data` starts with."""

def read_runs(
    paths: tuple[bytes, ...], requests: np.ndarray, max_size: int, verify: bool, /
) -> tuple[Records, np.ndarray]:
    """The records of the first requests that go as expected, and the offset at which each ended.

    A request is a row of int64: the place of its path; the shard, number and offset of a record;
    how many to skip from there, and then to read; a guess of the bytes of both; and the offset at
    which they must end, or -1 for any, or -2 for the end of the file.
    """

def walk_frames(data: memoryview, limit: int, max_size: int) -> np.ndarray:
    """The starts of the whole frames with sound lengths that `data` starts with, and their end."""

def find_frame(data: memoryview) -> int:
    """Where the first sound length under 2**40 is, or -1."""

def decode_example(
    payload: bytes, wanted: Container[tuple[bytes, bool]] | None
) -> tuple[dict[str, Any], dict[str, list[Any]]] | None:
    """Features and feature lists, or None for a payload that is no Example.

    `wanted` holds (name, whether it is a feature list); other values are not even checked.
    """

def use_portable_code(portable: bool) -> None:
    """For tests: runs the code for processors without CRC and vector instructions."""
