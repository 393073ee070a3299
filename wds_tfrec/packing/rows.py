"""Packs one chunk of documents: which piece goes where, and then the rows."""

from __future__ import annotations

import contextlib
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..features.ragged import Ragged
from ..format import NATIVE
from ..format.recycling import empty
from . import fallback
from .dtypes import handed_out
from .options import POSITIONS, SEGMENTS, Packing

if TYPE_CHECKING:
    from . import _loops as loops
else:
    loops = fallback

    if NATIVE:
        with contextlib.suppress(ImportError):
            from . import _loops as loops

_SEGMENT, _POSITION = np.dtype("int32"), np.dtype("int64")


class Arrangement(NamedTuple):
    """The pieces of documents, in the order in which the rows hold them."""

    documents: np.ndarray
    offsets: np.ndarray  # where each starts in its document
    lengths: np.ndarray  # with a column for each key
    bounds: np.ndarray  # each row's first piece, and then the number of pieces


class Chunk:
    """Documents, all of which must fit, and the rows that they will make."""

    def __init__(self, packing: Packing, documents: dict[str, Ragged]) -> None:
        arrange = _end_to_end if packing.split else _best_fit
        pieces = arrange(lengths_of(documents), packing.capacities)
        self.first_documents = pieces.documents[pieces.bounds[:-1]]  # of each row
        self.tokens = np.add.reduceat(pieces.lengths.sum(axis=1), pieces.bounds[:-1])
        self.pieces = dict[str, tuple[np.ndarray, ...]]()  # as `fill_rows` takes them
        self.form = dict[str, tuple[tuple[int, ...], np.dtype]]()
        self.row_bytes = 0
        for place, (key, column) in enumerate(documents.items()):
            starts = column.starts[pieces.documents] + pieces.offsets
            shape, values = (packing.lengths[key], *column.values.shape[1:]), column.values
            if values.dtype.hasobject:  # whether it is text or bytes shows only in the values
                padding = np.full(shape, packing.padding(key, values))
            else:
                padding = _empty_row(packing, key, values.dtype, shape)
            lengths = pieces.lengths[:, place].copy()
            self.pieces[key] = column.values, starts, lengths, pieces.bounds, padding
            self.form[key] = shape, padding.dtype
            self.row_bytes += padding.nbytes + shape[0] * (_SEGMENT.itemsize + _POSITION.itemsize)


@lru_cache(maxsize=64)
def _empty_row(packing: Packing, key: str, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, packing.padding(key, np.empty(0, dtype)))


def written(chunks: list[Chunk], numbers: np.ndarray) -> dict[str, Any]:
    """The columns of some rows, from each row's chunk and its number in that."""
    places = {chunk: place for place, chunk in enumerate(dict.fromkeys(chunks))}
    owners = np.fromiter(map(places.__getitem__, chunks), np.int64, len(chunks))
    columns = dict[str, Any]()
    for key, (shape, dtype) in chunks[0].form.items():
        slots = len(chunks), shape[0]
        rows = empty((len(chunks), *shape), dtype)
        segments, positions = empty(slots, _SEGMENT), empty(slots, _POSITION)
        pieces = tuple(chunk.pieces[key] for chunk in places)
        fill_rows = fallback.fill_rows if dtype.hasobject else loops.fill_rows  # C copies bytes
        fill_rows(pieces, owners, np.ascontiguousarray(numbers), rows, segments, positions)
        columns |= {key: handed_out(rows), key + SEGMENTS: segments, key + POSITIONS: positions}
    return columns


def lengths_of(documents: dict[str, Ragged]) -> np.ndarray:
    return np.concatenate([column.lengths[:, None] for column in documents.values()], axis=1)


def _end_to_end(lengths: np.ndarray, capacities: np.ndarray) -> Arrangement:
    ends = np.cumsum(lengths[:, 0])
    starts, row_starts = ends - lengths[:, 0], np.arange(0, ends[-1], capacities[0])
    cuts = np.sort(np.concatenate([starts, row_starts, ends[-1:]]))
    sizes = np.diff(cuts)
    cuts, sizes = cuts[:-1][sizes > 0], sizes[sizes > 0]  # a document may start with its row
    documents = np.searchsorted(ends, cuts, side="right")
    return Arrangement(
        documents,
        cuts - starts[documents],
        np.repeat(sizes[:, None], len(capacities), axis=1),
        np.append(np.searchsorted(cuts, row_starts), len(cuts)),
    )


def _best_fit(lengths: np.ndarray, capacities: np.ndarray) -> Arrangement:
    """Best fit, longest first."""
    by_size = np.argsort(-lengths.sum(axis=1), kind="stable")
    rows = np.empty_like(by_size)
    loops.best_fit(lengths[by_size], capacities, rows)
    # Rows are opened from long documents to short ones, and a model should not see that. So they
    # come in the input's order of the documents that opened them.
    opened = np.maximum.accumulate(rows)
    openers = by_size[opened.searchsorted(np.arange(opened[-1] + 1))]
    opener_of = np.empty_like(rows)
    opener_of[by_size] = openers[rows]
    documents = np.argsort(opener_of, kind="stable")
    firsts = np.searchsorted(opener_of[documents], np.sort(openers))
    return Arrangement(
        documents, np.zeros_like(documents), lengths[documents], np.append(firsts, len(documents))
    )
