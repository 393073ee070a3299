"""Version 1 kept less track of rows in `compose` and `unbatched`, and its digests show that."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...plan.passes import Pass
from ...stages.origins import recovered
from ...verbs.base import Count, Node, Step, Traits, Verb
from ...verbs.streams import Opened


@dataclass(frozen=True)
class _Coarsen(Verb):
    name = "origins"
    follows_compose: bool

    @property
    def traits(self) -> Traits:
        return Traits(drops=False, reorders=True, runs_user_code=False)

    def output_count(self, inputs: Count) -> Count:
        return inputs

    def describe(self) -> str:
        return ""

    def open(self, node: Node, pass_: Pass, skip: int) -> Opened:
        items = node.inputs.open(pass_, 0)[1]
        if self.follows_compose:  # each output counted as one sample
            return 0, ((recovered(item, n, origin), item) for n, (origin, item) in enumerate(items))
        return 0, ((np.asarray(origin), item) for origin, item in items)  # no batches in a list


def with_origins_of_version_1(steps: list[Step]) -> list[Step]:
    coarse = []
    for step in steps:
        coarse += [Step(_Coarsen(False), "origins")] * (step.verb.nesting < 0)
        coarse.append(step)
        coarse += [Step(_Coarsen(True), "origins")] * (step.verb.name == "compose")
    return coarse
