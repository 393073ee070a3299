"""Where the check of an endless loader stops."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..dataset.promises import length_of
from ..dataset.schedule import Schedule, schedule_of
from ..verbs.base import Count, Verb

_FIRST_LOOK, _COPIES = 1024, 2


def steps_of_one_pass(endless: Schedule) -> int:
    """The length that the chain would have without its `repeat`."""
    verbs = tuple(verb for verb in endless.recipe.verbs if not _repeats_for_ever(verb))
    state = replace(endless.state, planner=None)
    once = schedule_of(replace(endless.recipe, verbs=verbs), endless.layout, state)
    try:
        return length_of(once)
    except TypeError:
        raise ValueError(
            "This loader repeats for ever, and the steps of one pass over its data are not known. "
            "Pass num_iters=, or --num-iters to the command."
        ) from None


def _repeats_for_ever(verb: Verb) -> bool:
    return verb.is_planned and verb.output_count(Count(1)).items is None


class RoundWatch:
    """For a loader that may never end. Once it goes round and round, the verdict is settled."""

    def __init__(self) -> None:
        self._next_look = _FIRST_LOOK

    def is_due(self, samples: int) -> bool:
        """Each look sorts all ids, so they come at doubling distances."""
        return samples >= self._next_look

    def goes_round(self, ids: np.ndarray) -> bool:
        """Each row also names its worker, so workers that all read the same data don't count."""
        self._next_look = 2 * len(ids)
        return len(ids) > _COPIES * len(np.unique(ids, axis=0))
