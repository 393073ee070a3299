"""`pack`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import ParseError
from ..features import Parser
from ..features.ragged import Ragged
from ..format import Records
from ..packing import LEAST_ROWS, Chunk, DocumentReader, Packing, lengths_of
from ..plan.passes import Pass
from ..stages.columns import Columns
from ..stages.meanings import Meaning, Meanings
from ..stages.origins import IS_REPEAT, ITEM, SIZE, Item, joined
from ..stages.packed_rows import PackedRows
from ..stages.tally import Handler, is_strict
from .base import Node, Traits
from .each_item import goes_on_after
from .makes_items import MakesItems

_SAMPLES_A_BLOCK = 64
_BLOCK_BYTES = 8 << 20  # a later verb may write all rows of a block out at once


class Pack(MakesItems):
    """Packs chunk by chunk. Only the documents' lengths decide where a chunk ends.

    Between its steps, documents travel as `Columns` with a `Ragged` for each key. A row has the
    origin of its first document, and as its ITEM the number of rows before it.
    """

    name = "pack"
    gives_columns = True
    least_block_items = LEAST_ROWS

    def __init__(
        self, handler: Handler, lengths: Mapping[str, int], split: bool, value: Any, overflow: str
    ) -> None:
        self._handler = handler
        self._packing = Packing(lengths, split, value, overflow)

    @property
    def traits(self) -> Traits:
        return Traits(drops=not is_strict(self._handler), reorders=True, runs_user_code=False)

    @property
    def row_tokens(self) -> int:
        return int(self._packing.capacities.sum())

    def describe(self) -> str:
        return repr(self._packing)

    def meaning_of(self, key: str, before: Meanings) -> Meaning:
        return Meaning(padded_by=self.name)  # it leaves out the keys that it does not pad

    def column_parser(self, parser: Parser) -> Parser | None:
        ragged = parser.ragged(list(self._packing.lengths))
        if ragged:  # it knows the dtypes, so a value that fits none fails where it is written
            for key, column in ragged.columns(Records.of([]), None).items():
                self._packing.padding(key, column.values)
        return ragged

    def outputs(self, node: Node, pass_: Pass, inputs: Iterator[Any]) -> Iterator[Columns]:
        blocks = inputs if node.inputs.gives_columns else self._blocks_of(node, inputs)
        made = 0
        for chunk in self._chunks(self._usable(node, blocks)):
            # Repeats that fill an epoch get rows of their own, so that a mask can tell them apart.
            are_due = _are_due(chunk)
            parts = [chunk] if are_due.all() else [_where(chunk, are_due), _where(chunk, ~are_due)]
            for documents in filter(len, parts):
                rows = Chunk(self._packing, documents.values)
                origins = documents.origins[rows.first_documents]
                origins[:, ITEM] = np.arange(made, made + len(origins))
                origins[:, SIZE] = rows.tokens
                made += len(origins)
                packed, step = PackedRows.of(rows, origins), _BLOCK_BYTES // rows.row_bytes or 1
                yield from (packed[at : at + step] for at in range(0, len(packed), step))

    def _blocks_of(self, node: Node, samples: Iterator[Item]) -> Iterator[Columns]:
        """Gathers samples into what the fast path's parser gives."""
        reader, gathered = DocumentReader(self._packing.lengths), list[Item]()

        def flush() -> Iterator[Columns]:
            if gathered:
                origins, documents = zip(*gathered, strict=True)
                gathered.clear()
                columns = map(Ragged.of, zip(*documents, strict=True))
                values = dict(zip(self._packing.lengths, columns, strict=True))
                yield Columns(values, joined(origins))

        for origin, sample in samples:
            if isinstance(origin, np.ndarray):
                raise ValueError("pack takes samples, so put it before batched or after unbatched")
            failure = None
            try:
                gathered.append((origin, reader.read(sample)))
            except ParseError as error:
                failure = error
            if failure or len(gathered) == _SAMPLES_A_BLOCK:
                yield from flush()  # first, so that errors come in the order of their records
            if failure and not goes_on_after(failure, origin, node, self._handler):
                return
        yield from flush()

    def _usable(self, node: Node, blocks: Iterator[Columns]) -> Iterator[Columns]:
        """Truncates or drops long documents, leaves out empty ones, and counts all of these."""
        packing, counts = self._packing, node.consumer.tally.counts

        def without(documents: Columns, are_out: np.ndarray, counter: str) -> Columns:
            counts[counter] += int((are_out & _are_due(documents)).sum())
            return _where(documents, ~are_out)

        def with_tokens(documents: Columns) -> Columns:
            are_empty = lengths_of(documents.values).sum(axis=1) == 0
            return without(documents, are_empty, "empty_documents")

        for block in blocks:
            # In the order of the capacities.
            block = Columns({key: block.values[key] for key in packing.lengths}, block.origins)
            lengths = lengths_of(block.values)
            if lengths.all() and not packing.are_unfit(lengths).any():
                yield block
                continue
            if packing.overflow == "truncate":
                block = self._truncated(block, counts)
            elif packing.overflow == "drop":
                are_long = packing.are_unfit(lengths_of(block.values))
                block = without(block, are_long, "dropped_documents")
            lengths, start = lengths_of(block.values), 0
            for unfit in np.flatnonzero(packing.are_unfit(lengths)).tolist():
                yield with_tokens(block[start:unfit])
                error = ParseError(packing.why_unfit(lengths[unfit]))
                if not goes_on_after(error, block.origins[unfit].tolist(), node, self._handler):
                    return
                start = unfit + 1
            yield with_tokens(block[start:])

    def _truncated(self, documents: Columns, counts: Counter[str]) -> Columns:
        packing = self._packing
        excess = (lengths_of(documents.values) - packing.capacities).clip(min=0).sum(axis=1)
        counts["truncated_documents"] += int(np.count_nonzero(excess[_are_due(documents)]))
        counts["truncated_tokens"] += int(excess[_are_due(documents)].sum())
        values = {key: documents.values[key].truncated(n) for key, n in packing.lengths.items()}
        return Columns(values, documents.origins)

    def _chunks(self, blocks: Iterator[Columns]) -> Iterator[Columns]:
        """Each ends with the document that brings some key to its share of tokens."""
        parts, lacking = list[Columns](), self._packing.chunk_tokens
        for block in blocks:
            while len(block):
                tokens = np.cumsum(lengths_of(block.values), axis=0)
                is_enough = (tokens >= lacking).any(axis=1)
                if not is_enough[-1]:
                    parts.append(block)
                    lacking = lacking - tokens[-1]
                    break
                end = int(is_enough.argmax()) + 1
                chunk, block = _concat([*parts, block[:end]]), block[end:]
                parts, lacking = [], self._packing.chunk_tokens
                yield chunk
        if parts:
            yield _concat(parts)


def _are_due(documents: Columns) -> np.ndarray:
    """Not so the repeats that fill an epoch."""
    return documents.origins[:, IS_REPEAT] == 0


def _where(documents: Columns, mask: np.ndarray) -> Columns:
    values = {key: column[mask] for key, column in documents.values.items()}
    return Columns(values, documents.origins[mask])


def _concat(parts: list[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    values = {key: Ragged.concat([part.values[key] for part in parts]) for key in parts[0].values}
    return Columns(values, np.concatenate([part.origins for part in parts]))
