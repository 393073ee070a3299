"""Finds the fast path: the steps that can work on columns in place of samples."""

from __future__ import annotations

from ..features import Parser
from ..verbs.base import ColumnPath, Step
from ..verbs.rows import Rows
from .program import FastPath

_HEAVY_ROWS = 16  # pictures that are decoded in one task, where no batch says how many


def from_records(
    parser: Parser, steps: list[Step], ends_in_columns: bool
) -> tuple[FastPath | str, list[Step]]:
    """How to parse for these steps, or why that takes one sample at a time; and the steps."""
    fast: FastPath | str
    if steps and (ragged := steps[0].verb.column_parser(parser)):
        fast = FastPath(ragged, 1)
    elif not parser.batchable:
        fast = "this parser makes one sample at a time"
    else:
        fast, steps = columns_to_batcher(parser, steps, ends_in_columns)
    return fast, after_columns(steps, False, ends_in_columns)


def after_columns(steps: list[Step], take_columns: bool, ends_in_columns: bool) -> list[Step]:
    """The steps, made to take the columns of any among them, and those that they are given."""
    for place in reversed(range(len(steps))):
        if steps[place].verb.gives_columns:
            rest = _from_columns(steps[place + 1 :], ends_in_columns)
            steps = [*steps[:place], steps[place]._replace(gives_columns=True), *rest]
    return _from_columns(steps, ends_in_columns) if take_columns else steps


def columns_to_batcher(
    parser: Parser, steps: list[Step], ends_in_columns: bool
) -> tuple[FastPath | str, list[Step]]:
    """The steps, made to take columns up to `batched`; or why they can't, and them as they were."""
    path = ColumnPath(parser)
    for place, step in enumerate(steps):
        if not step.verb.take_columns(path, step):
            return f"{step.verb.name} takes one sample at a time", steps
        if path.batch:
            return FastPath(path.parser, path.batch), [*path.steps, *steps[place + 1 :]]
    renames = [rename for verb in path.renamings if (rename := verb.on_columns())]
    if not ends_in_columns or len(renames) < len(path.renamings):
        return "there is no batched", steps
    path.steps += [Step(rename, "rename", gives_columns=True) for rename in renames]
    return FastPath(path.parser, _HEAVY_ROWS if path.parser.heavy else 1), path.steps


def _from_columns(steps: list[Step], ends_in_columns: bool) -> list[Step]:
    reached, steps = columns_to_batcher(Parser(), steps, ends_in_columns)
    return [Step(Rows(reached), "rows"), *steps] if isinstance(reached, str) else steps
