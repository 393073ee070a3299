"""Reads the fields of a state of version 1 or 2, and refuses those that no run can have saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..refusing import MOST_CONSUMERS, are_counts, refuse
from .legs import LAP_ENDS, TAILS, Leg, Partition, Place, Stint

_MOST_EARLIER_LAYOUTS = 200
_FIELDS = {"data", "seed", "order", "selection", "epoch", "rank", "ranks", "received", "earlier"}
_FIELDS |= {"dropped", "map_dropped", "last"}
_FIELDS_OF_VERSION_2 = {"released_order", "last_rank", "counts", "plan"}
_MOST_ROUNDS = 1 << 20


class StoredPlan(NamedTuple):
    """A mix, a line that continues and a resized epoch had their last leg in the state."""

    leg: Leg
    names: list[str]  # of its sources
    places: dict[str, Place]  # as it began; also of sources that had left the mix
    continues: bool
    delivered: int  # the items of the epoch's earlier legs


class OldState(NamedTuple):
    version: int
    order: str  # the chain
    epoch: int
    ranks: int
    received: tuple[int, ...]  # the batches from each worker
    earlier: tuple[tuple[int, int, int], ...]  # the ranks, workers and steps of earlier legs
    dropped: bool  # whether the rank that saved it had lost samples in the epoch
    is_from_version_1: bool  # a job that had loaded one kept its order, and saved version 2
    plan: StoredPlan | None

    @property
    def is_within_epoch(self) -> bool:
        return bool(self.earlier) or any(self.received)

    @property
    def earlier_steps(self) -> int:
        return sum(steps for _, _, steps in self.earlier)


def read(fields: Any) -> OldState:
    if not isinstance(fields, Mapping) or fields.get("version") not in (1, 2):
        refuse("what it has inherited is no state of version 1 or 2")
    wanted = _FIELDS if fields["version"] == 1 else _FIELDS | _FIELDS_OF_VERSION_2
    if lacking := wanted - set(fields):
        refuse(f"it lacks {sorted(lacking)}")
    try:
        return _read(fields)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        refuse(f"it is damaged ({error})")


def _read(fields: Mapping[str, Any]) -> OldState:
    ranks, received, last = fields["ranks"], tuple(fields["received"]), fields["last"]
    earlier = tuple((ranks, workers, steps) for ranks, workers, steps in fields["earlier"])
    _check_counts(fields["epoch"], fields["rank"] or 0, *received, *last)
    for layout in (*earlier, (ranks, len(received), 0)):
        _check_layout(*layout[:2])
        _check_counts(layout[2])
    _check((fields["rank"] or 0) < ranks, "its rank is not one of its ranks")
    _check(len(last) in (0, len(received)), "its last items are not one for each worker")
    _check(len(earlier) <= _MOST_EARLIER_LAYOUTS, "it has too many earlier layouts")
    is_from_version_1 = bool(fields.get("released_order", True))
    dropped = bool(fields["dropped"])
    version, order, epoch = fields["version"], str(fields["order"]), fields["epoch"]
    state = OldState(
        version, order, epoch, ranks, received, earlier, dropped, is_from_version_1, None
    )
    if not isinstance(plan := fields.get("plan"), Mapping):
        _check(fields["version"] == 1 or not earlier, "it has earlier layouts, and no plan")
        return state
    leg, names = _read_leg(plan["leg"]), list(plan["sources"])
    _check_counts(plan["delivered"])
    legs = list(map(_read_leg, plan["legs"]))
    places = {name: _read_place(place, legs) for name, place in plan["places"].items()}
    are_earlier = all(each.epoch <= epoch and each.number < _MOST_EARLIER_LAYOUTS for each in legs)
    _check(are_earlier, "it has a leg that is yet to come")
    _check(plan["delivered"] <= sum(p.done for p in places.values()), "it has delivered too much")
    _check(len(names) == len(leg.weights) and set(names) <= set(places), "its sources don't fit")
    _check(
        (leg.epoch, leg.number, *leg.partition[1:3], plan["epoch"], plan["steps"])
        == (state.epoch, len(earlier), ranks, len(received), state.epoch, state.earlier_steps),
        "its plan is for another epoch or layout",
    )
    return state._replace(
        plan=StoredPlan(leg, names, places, bool(plan["continues"]), plan["delivered"])
    )


def _read_leg(fields: Mapping[str, Any]) -> Leg:
    leg, cut = Leg(**fields), Partition(*fields["partition"])
    _check_counts(leg.epoch, leg.number, leg.phase, *leg.weights, *leg.received, cut.records)
    _check_counts(leg.rounds, 1 if leg.laps is None else leg.laps, leg.batch, cut.batch, least=1)
    _check_layout(cut.ranks, cut.workers)
    _check(leg.rounds <= _MOST_ROUNDS, f"it has {leg.rounds} rounds")
    _check(cut.tail in TAILS and leg.lap_end in LAP_ENDS, "a leg ends in an unknown way")
    return leg._replace(partition=cut, weights=tuple(leg.weights), received=tuple(leg.received))


def _read_place(fields: list[Any], legs: list[Leg]) -> Place:
    data, line, size, done, start, stints = fields
    _check_counts(size, done, start, *(number for stint in stints for number in stint))
    stints = tuple(Stint(legs[leg], *numbers) for leg, *numbers in stints)
    for stint in stints:
        is_known = stint.source < len(stint.leg.weights)
        _check(is_known and stint == Stint.of(*stint[:3]), "a leg does not leave what it says")
    place = Place(data, line, size, done, start, stints)
    later = place.moved_on(sum(stint.left for stint in stints))
    _check(later.start == later.done, "a source's place does not fit what it has delivered")
    return place


def _check_layout(ranks: Any, workers: Any) -> None:
    _check_counts(ranks, workers, least=1)
    _check(ranks * workers <= MOST_CONSUMERS, f"it has {ranks} ranks x {workers} workers")


def _check_counts(*values: Any, least: int = 0) -> None:
    for value in values:
        _check(are_counts(value, least=least), f"{value!r} is not a count")


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
