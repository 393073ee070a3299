"""Which schedule a job has while an old state still matters to it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from ...compile.compiler import compile_recipe
from ...compile.recipe import Recipe
from ...dataset.schedule import Schedule
from ...plan.cursor import Cursor
from ...plan.state import Start, State
from ...plan.steps import Layout
from ..refusing import refuse
from .arrears import Arrears, ScheduleInArrears
from .fields import read
from .legs import Place
from .plan import OldPlan
from .replay import Replay
from .sources import OldSource

# The old epoch is replayed, or else the new plan has taken over: from the state, or from the end
# of its epoch.
Stage = Literal["replay", "from the state", "from the epoch's end"]


@dataclass(frozen=True)
class Planner:
    """For `State.planner`. New states inherit its stage and the old state's fields."""

    stage: Stage
    fields: Any
    _kept: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (self.stage, self.fields)

    def __call__(self, recipe: Recipe, layout: Layout, state: State) -> Schedule:
        if state.ahead and not compile_recipe(recipe).continues:
            return Schedule(recipe, layout, state)
        old, inherited = self.old_plan(recipe), {"stage": self.stage, "state": self.fields}
        if self.stage != "replay":
            return self._in_arrears(old, layout, state, inherited)
        if not state.ahead:
            return Replay(old, layout, state, inherited)
        if not old.continues:
            fresh = replace(state, start=Start(), ahead=state.epoch + state.restarts, planner=None)
            return Schedule(recipe, layout, fresh)
        later = self._kept.setdefault("later", Planner("from the epoch's end", self.fields))
        start = Start(phase=old.leg.phase + old.leg.size)
        return later(
            recipe, layout, replace(state, start=start, ahead=state.ahead - 1, planner=later)
        )

    def old_plan(self, recipe: Recipe) -> OldPlan:
        """It is kept, since each saved state needs it again."""
        if self._kept.get("recipe") != recipe:
            self._kept.clear()
            self._kept.update(recipe=recipe, plan=OldPlan(recipe, read(self.fields)))
        return self._kept["plan"]

    def _places(self, old: OldPlan) -> dict[str, Place]:
        if "places" not in self._kept:
            is_over = self.stage == "from the epoch's end"
            places = old.places_after_epoch() if is_over else old.places_after(old.state.received)
            self._kept["places"] = places
        return self._kept["places"]

    def _in_arrears(self, old: OldPlan, layout: Layout, state: State, inherited: Any) -> Schedule:
        places = self._places(old)

        def is_paid(key: str, start: Start) -> bool:
            cursor: Cursor | None = start.cursors.get(key)
            starts = [cursor.position, *(part.start for part in cursor.pending)] if cursor else [-1]
            return min(starts) >= places[key].border

        owing = [s for s in old.sources if s.key in places and not is_paid(s.key, state.start)]
        for source in owing:
            _check_same_line(old, source, places[source.key])
        arrears = {source.key: Arrears(old, source, places[source.key]) for source in owing}
        schedule = ScheduleInArrears(old.recipe, layout, state, arrears)
        if old.keeps_old_rows or not all(is_paid(key, schedule.start) for key in places):
            schedule.inherited = inherited
        return schedule


def planner_of(inherited: Any) -> Planner:
    if not isinstance(inherited, dict) or inherited.get("stage") not in get_args(Stage):
        refuse("what it has inherited from an earlier release is damaged")
    read(inherited.get("state"))
    return Planner(inherited["stage"], inherited["state"])


def _check_same_line(old: OldPlan, source: OldSource, place: Place) -> None:
    """Only the chain that began a pass can tell what is left of it."""
    source.check_data(place)
    is_same_chain = old.continues or old.chain.describe(old.state.version) == old.state.order
    if not is_same_chain or (source.line, source.size) != (place.line, place.size):
        refuse(
            f"an earlier release began the pass over {source.title}, and its counts, offsets or "
            "chain have changed. Finish that pass as it was, or load no state and call set_epoch"
        )
