"""`statistics`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ..compile.compiler import joins_of
from ..dataset import TFRecordDataset
from ..errors import DataError, ParseError
from ..features.paths import required, value_at
from ..plan.state import State
from ..plan.steps import Layout
from ..stages.origins import Origin, as_rows, located, rows_in
from .plain_pass import plain_pass
from .rows import RowCutter, meanings_of
from .summary import Summary

_MAX_COMPONENTS = 1024  # each takes up to a few megabytes


def statistics(dataset: TFRecordDataset, keys: str | Iterable[str]) -> dict[str, dict[str, Any]]:
    """For each key: count, mean, std, min, max, q01 and q99 over all steps, as JSON types.

    It reads the whole dataset once, on whichever rank calls it, and decodes no picture. Quantiles
    are exact below 32,768 rows. Up to a billion, their rank is within 0.05% of the rows.
    """
    if not isinstance(dataset, TFRecordDataset):
        raise TypeError(f"statistics takes a TFRecordDataset, not {type(dataset).__name__}")
    keys = [keys] if isinstance(keys, str) else list(dict.fromkeys(keys))
    if not keys or not all(isinstance(key, str) for key in keys):
        raise TypeError(f'statistics takes keys such as ["action"]; got {keys!r}')
    meanings = meanings_of(dataset._recipe)
    cutters = {key: RowCutter(key, meanings(key)) for key in keys}
    recipe = plain_pass(dataset._recipe)
    joins = joins_of(dataset._recipe)
    ragged = joins.ragged if joins.depth == 1 else {}
    summaries: dict[str, Summary] = {}
    for origin, item in dataset._with(recipe)._run(Layout(0, 1), State()):
        try:
            for key, cutter in cutters.items():
                numbers = _numbers(item, key)
                if key in ragged and ragged[key].offsets in item:
                    _add(summaries, key, numbers, np.asarray(item[ragged[key].offsets]))
                else:
                    _add(summaries, key, cutter.rows(numbers, origin), rows_in(origin))
        except ParseError as error:
            raise _naming_the_record(error, origin, recipe.catalog.names) from None
    for cutter in cutters.values():
        cutter.check_guesses()
    if empty := [key for key in keys if key not in summaries]:
        raise ValueError(f"The dataset has no values for {empty}, so they have no statistics.")
    return {key: summaries[key].finish() for key in keys}


def _numbers(item: Any, key: str) -> np.ndarray:
    if not isinstance(item, Mapping):
        raise ValueError("statistics takes dicts: give it the dataset before to_tuple and listed.")
    value = value_at(item, required(item, key))
    if isinstance(value, torch.Tensor):
        value = (value.double() if value.is_floating_point() else value).detach()
    try:
        rows = np.asarray(value)
    except ValueError:
        raise ParseError(f"the rows of {key!r} differ in shape") from None
    if rows.dtype.kind not in "biuf":
        raise ParseError(
            f"statistics needs real numbers, and {key!r} has {rows.dtype.type.__name__}"
        )
    return rows


def _add(
    summaries: dict[str, Summary], key: str, rows: np.ndarray, samples: int | np.ndarray
) -> None:
    """`samples` is how many share the rows evenly, or else the borders of their rows."""
    if not len(rows):
        return
    shape = rows.shape[1:]
    if math.prod(shape) > _MAX_COMPONENTS:
        raise ParseError(
            f"the rows of {key!r} have the shape {shape}, and statistics takes at most "
            f"{_MAX_COMPONENTS:,} numbers in a row; reshape them in a map, as to (-1, channels)"
        )
    if key not in summaries:
        summaries[key] = Summary(shape)
    if shape != summaries[key].shape:
        raise ParseError(f"the rows of {key!r} were {summaries[key].shape}, and are now {shape}")
    if not (is_finite := np.isfinite(rows)).all():
        row = int(np.nonzero(~is_finite)[0][0])
        if isinstance(samples, int):
            sample = row * samples // len(rows)
        else:
            sample = int(np.searchsorted(samples, row, "right")) - 1
        raise ParseError(
            f"{key!r} holds {rows[~is_finite][0]}; leave out such samples with select, or mend "
            "them in a map",
            sample,
        )
    summaries[key].add(rows)


def _naming_the_record(error: ParseError, origin: Origin, names: list[str]) -> DataError:
    origins = as_rows(origin)
    row = error.row if error.row < len(origins) else 0
    return DataError(str(error), *located(origins[row].tolist(), names))
