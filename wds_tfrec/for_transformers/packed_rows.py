"""Turns packed rows into a batch in which transformers keeps their documents apart.

A collator may add an attention mask, pad further, join rows or make the labels. So it runs first,
the rows are found again in its result, and the borders are put in last.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..packing import POSITIONS, SEGMENTS
from .packed_models import TO_LET_THEM_MIX, ModelNeeds

_IGNORED = -100  # the label that counts for nothing


class PackedBatch(dict[str, Any]):
    """A model's inputs, whose rows hold several documents."""


class _Row(NamedTuple):
    tokens: Any
    starts: np.ndarray  # true for the first token of each document
    is_padding: np.ndarray
    first_position: int
    is_packed: bool


@dataclass(frozen=True)
class PackedCollator:
    """Samples that are not packed go through `collate` alone."""

    collate: Callable[[list[Any]], Any]
    model: ModelNeeds
    removes_columns: bool

    def __call__(self, samples: list[Any]) -> Any:
        if not any(map(_has_positions, samples)):
            return self.collate(samples)
        rows = [_row_of(sample, self.model.input_name) for sample in samples]
        batch = self.collate(samples)
        if not any(row and row.is_packed for row in rows):
            return batch
        has_tokens = isinstance(batch, Mapping) and self.model.input_name in batch
        if has_tokens and self.model.takes_positions and all(rows):
            return self._with_borders(PackedBatch(batch), [row for row in rows if row])
        if self.model.is_users_own and not self.removes_columns:
            return batch  # the user's collator and model have had all that pack gives
        raise ValueError(
            f"These rows are packed, but {self.model.name} does not take {self.model.input_name} "
            f"with position_ids, so their documents would see each other. {TO_LET_THEM_MIX} For "
            "a model of your own that reads the segments, pass remove_unused_columns=False."
        )

    def _with_borders(self, batch: PackedBatch, rows: list[_Row]) -> PackedBatch:
        tokens = torch.as_tensor(batch[self.model.input_name])
        labels = _beside(tokens, batch.get("labels"))
        starts, is_padding = _layout(rows, tokens, labels)
        batch |= self.model.inputs_for(starts, batch, rows[0].first_position)
        if np.ndim(batch.get("attention_mask", ())) < 3:  # a square one has its own borders
            batch.pop("attention_mask", None)
        if labels is not None:
            # No token is predicted from the document before it. Where the labels are the tokens,
            # a model can only be predicting the next.
            are_tokens = bool(((labels == tokens) | (labels == _IGNORED) | is_padding).all())
            is_shifted = self.model.shifts_labels or (self.model.is_users_own and are_tokens)
            batch["labels"] = _without(labels, is_padding | starts if is_shifted else is_padding)
        if (shifted := _beside(tokens, batch.get("shift_labels"))) is not None:
            batch["shift_labels"] = _without(shifted, is_padding | starts.roll(-1, dims=1))
        return batch


def _has_positions(sample: Any) -> bool:
    keys = map(str, sample) if isinstance(sample, Mapping) else ()
    return any(key == "position_ids" or key.endswith(POSITIONS) for key in keys)


def _row_of(sample: Any, input_name: str) -> _Row | None:
    """None if it has no tokens, or positions of a kind that tells nothing of documents."""
    packed = [key.removesuffix(POSITIONS) for key in map(str, sample) if key.endswith(POSITIONS)]
    packed = [key for key in packed if key == input_name or key + SEGMENTS in sample]
    key = input_name if input_name in packed or not packed else packed[0]  # as after a rename
    tokens = sample.get(input_name, sample.get(key))
    if not (shape := np.shape(tokens)[:1]) or not len(tokens):
        return None
    positions = np.asarray(sample.get("position_ids", sample.get(key + POSITIONS, range(*shape))))
    is_from_pack = bool(packed) and "position_ids" not in sample
    if positions.shape != shape:
        if is_from_pack:
            raise ValueError(
                f"{key + POSITIONS!r} does not fit the row's {len(tokens)} tokens, so documents "
                "would see each other. Give the row position_ids that do."
            )
        return None

    is_padding = np.zeros(shape, bool)
    if np.shape(mask := sample.get("attention_mask")) == shape:
        is_padding |= np.asarray(mask) == 0
    first = int(positions.min())
    starts = positions == first
    if not (starts | is_padding | (np.diff(positions, prepend=first) == 1)).all():
        return None
    if not is_from_pack and np.count_nonzero(starts & ~is_padding) <= 1:
        return _Row(tokens, starts, is_padding, first, False)

    if np.shape(segments := sample.get(key + SEGMENTS)) != shape:
        return _Row(tokens, starts, is_padding | _repeated_end(tokens, starts), first, True)
    if not np.array_equal(sample.get("labels" + SEGMENTS, segments), segments):
        raise ValueError(
            f"The labels of a packed row have other lengths than its {key}, so position_ids can't "
            "keep the documents apart. Use pad_to in place of pack."
        )
    return _Row(tokens, starts, is_padding | (np.asarray(segments) == 0), first, True)


def _repeated_end(tokens: Any, starts: np.ndarray) -> np.ndarray:
    """Without segments, padding shows as one token over and over, each time at position 0."""
    is_last_token = (np.asarray(tokens) == np.asarray(tokens[-1])).reshape(len(tokens), -1).all(1)
    return np.logical_and.accumulate((starts & is_last_token)[::-1])[::-1]


def _layout(
    rows: list[_Row], tokens: torch.Tensor, labels: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the batch's sequences start, and its padding, of which each stretch is one of them."""
    starts, is_padding = np.zeros(tokens.shape, bool), np.ones(tokens.shape, bool)
    for row, offset in zip(rows, _offsets(rows, tokens, labels), strict=True):
        place = slice(offset, offset + len(row.tokens))
        starts.reshape(-1)[place] = row.starts & ~row.is_padding
        starts.reshape(-1)[offset] = True
        is_padding.reshape(-1)[place] = row.is_padding
    starts[:, 0] = True
    starts[:, 1:] |= is_padding[:, 1:] != is_padding[:, :-1]
    return torch.from_numpy(starts), torch.from_numpy(is_padding)


def _offsets(rows: list[_Row], tokens: torch.Tensor, labels: torch.Tensor | None) -> np.ndarray:
    """Where each row lies in the flattened batch: padded on either side, or joined to others."""
    lengths, guesses = np.array([len(row.tokens) for row in rows]), []
    if tokens.ndim == 2 and len(tokens) == len(rows) and lengths.max() <= tokens.shape[1]:
        ends = np.arange(1, len(rows) + 1) * tokens.shape[1]
        guesses += [ends - tokens.shape[1], ends - lengths]
    if tokens.ndim == 2 and len(tokens) == 1 and lengths.sum() <= tokens.shape[1]:
        guesses.append(lengths.cumsum() - lengths)
    # A masked language model has the tokens that it hides as its labels.
    places = [each.flatten().numpy() for each in (tokens, labels) if each is not None]

    def lies_at(row: _Row, offset: int) -> bool:
        own = np.asarray(row.tokens)
        found = [each[offset : offset + len(own)] == own for each in places]
        return bool(np.logical_or.reduce(found).all())

    for offsets in guesses:
        if all(map(lies_at, rows, offsets.tolist())):
            return offsets
    raise ValueError(
        "The data_collator has cut or changed the tokens of packed rows, so their positions no "
        "longer fit, and documents would see each other. Make such changes in a map before pack."
    )


def _beside(tokens: torch.Tensor, labels: Any) -> torch.Tensor | None:
    """The labels, if there is one for each token."""
    has_shape = getattr(labels, "shape", None) == tokens.shape
    return torch.as_tensor(labels) if has_shape else None


def _without(labels: torch.Tensor, are_ignored: torch.Tensor) -> torch.Tensor:
    labels = labels if labels.is_floating_point() else labels.long()  # as the loss needs them
    return labels.masked_fill(are_ignored, _IGNORED)
