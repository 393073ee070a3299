"""Packs one chunk of documents: which piece goes where, and then the rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..features.ragged import Ragged
from ..features.recycling import empty
from ..format import NATIVE
from .options import POSITIONS, SEGMENTS, Packing

if TYPE_CHECKING:
    from . import _loops as loops
else:
    from . import fallback as loops

    if NATIVE:
        with contextlib.suppress(ImportError):
            from . import _loops as loops

_BLOCK_TOKENS = 1 << 17  # rows are made this few at a time, and so are still cached when used


class Arrangement(NamedTuple):
    """The pieces of documents, in the order in which the rows hold them."""

    documents: np.ndarray
    offsets: np.ndarray  # where each starts in its document
    lengths: np.ndarray  # with a column for each key
    bounds: np.ndarray  # each row's first piece, and then the number of pieces


def packed(
    packing: Packing, chunk: dict[str, Ragged]
) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
    """Blocks of rows, after their first documents and real tokens. All documents must fit."""
    arrange = _end_to_end if packing.split else _best_fit
    pieces = arrange(lengths_of(chunk), packing.capacities)
    sources, tokens = {}, np.cumsum(np.append(0, pieces.lengths.sum(axis=1)))
    for place, (key, column) in enumerate(chunk.items()):
        starts = column.starts[pieces.documents] + pieces.offsets
        shape = (packing.lengths[key], *column.values.shape[1:])
        padding = np.full(shape, packing.padding(key, column.values.dtype))
        sources[key] = column.values, starts, pieces.lengths[:, place].copy(), padding
    step = max(_BLOCK_TOKENS // int(packing.capacities.max()), 1)
    for first in range(0, len(pieces.bounds) - 1, step):
        bounds = pieces.bounds[first : first + step + 1]
        block = dict[str, np.ndarray]()
        for key, (values, starts, lengths, padding) in sources.items():
            slots = len(bounds) - 1, len(padding)
            rows = empty((*slots, *values.shape[1:]), values.dtype)
            segments, positions = empty(slots, np.dtype("int32")), empty(slots, np.dtype("int64"))
            loops.fill_rows(values, starts, lengths, bounds, padding, rows, segments, positions)
            block |= {key: rows, key + SEGMENTS: segments, key + POSITIONS: positions}
        yield pieces.documents[bounds[:-1]], np.diff(tokens[bounds]), block


def lengths_of(documents: dict[str, Ragged]) -> np.ndarray:
    return np.stack([column.lengths for column in documents.values()], axis=1)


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
    openers = by_size[np.unique(rows, return_index=True)[1]]
    opener_of = np.empty_like(rows)
    opener_of[by_size] = openers[rows]
    documents = np.argsort(opener_of, kind="stable")
    firsts = np.searchsorted(opener_of[documents], np.sort(openers))
    return Arrangement(
        documents, np.zeros_like(documents), lengths[documents], np.append(firsts, len(documents))
    )
