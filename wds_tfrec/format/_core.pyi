from collections.abc import Container
from typing import Any

import numpy as np

from .columns import Column

# These are defined above this module, in records.py and extents.py.
Records = Any
Extents = np.ndarray
Chunk = bytes | np.ndarray
File = tuple[bytes, bytes]

CRC_CODE: str
VARINT_CODE: str

class Schema:
    def __init__(self, columns: tuple[Column, ...], is_complete: bool = False, /) -> None:
        """With `is_complete`, `fill` declines records that have other features too."""
    def fill(self, records: Records, arrays: tuple[Any, ...]) -> list[Any] | None:
        """Fills the array of each column that has a kind, with the GIL released.

        The result has, for a padded column, its lengths, and for a column with no kind its values
        as `decode_example` gives them, None where absent. Returns None if it can't do all rows.
        A ragged column takes a function from its total length to an array, and gives that array
        and the lengths, which are None without a unit. One of text gives just a list.
        """

class WordTable:
    repeated: int  # the place of the first word that came before, or -1; none after it is entered
    def __init__(self, text: bytes, borders: bytes, /) -> None:
        """Finds words that lie end to end, between n + 1 borders of uint32."""

def word_ids(words: tuple[bytes, ...], table: WordTable | None, buckets: int, /) -> np.ndarray:
    """Each word's place, or else the number of words plus its bucket, or else -1."""

def crc32c(data: bytes | memoryview, crc: int = 0, /) -> int: ...
def payloads(records: Records, /) -> list[bytes]:
    """Copies, but for those that are a whole chunk."""

def join(pieces: list[bytes], target: np.ndarray, /) -> None:
    """Copies them end to end, without the GIL."""

def copy_table(
    table: np.ndarray,
    chunks: list[Chunk],
    out: np.ndarray,
    kept: list[Chunk],
    places: np.ndarray = ...,
    /,
) -> None:
    """All rows, or those at `places`. The chunks that they use are added to `kept`."""

def payload_bytes(table: np.ndarray, /) -> int: ...
def origins(table: np.ndarray, first_repeat: int, own_pass: int, seed: int, /) -> np.ndarray:
    """The rows that stages/origins.py describes, end to end."""

def permutation(capsule: Any, size: int, /) -> np.ndarray:
    """What `RandomState.permutation` gives with the bit generator of this capsule."""

def frame_extents(
    extents: Extents,
    chunk: Chunk,
    rows: np.ndarray,
    max_size: int,
    verify: bool,
    files: tuple[File, ...] = ...,
    /,
) -> int:
    """Fills in what came of each extent, and a row for each record. Returns the number of rows."""

def announce_extents(extents: Extents, files: tuple[File, ...], /) -> bool:
    """Has the disk start on all of them, unless they seem to be in the page cache. Says if so."""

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
