"""The step that compiling makes of a `rename` whose columns are not batched next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..features.parsers import WHOLE_SAMPLES
from ..plan.position import Lap
from ..stages.columns import Columns
from .base import Count, Node, Opened, Traits, Verb
from .rename import Rename


@dataclass(frozen=True)
class RenamedColumns(Verb):
    """Renames each block of `Columns` as if it were one sample."""

    name = "rename"
    rename: Rename

    @property
    def traits(self) -> Traits:
        return self.rename.traits

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def describe(self) -> str:
        return ""

    def open(self, node: Node, lap: Lap, skip: int) -> Opened:
        skipped, blocks = node.inputs.open(lap, skip)
        return skipped, self._renamed(node, lap, blocks)

    def _renamed(self, node: Node, lap: Lap, blocks: Iterator[Columns]) -> Iterator[Columns]:
        for block in blocks:
            values = block.values.get(WHOLE_SAMPLES) or [block.values]
            items = zip(block.origins[: len(values)].tolist(), values, strict=True)
            values = [value for _, value in self.rename.outputs(node, lap, items)]
            yield Columns({WHOLE_SAMPLES: values} if block.is_uneven else values[0], block.origins)
