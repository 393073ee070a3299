"""The legs and places of a plan, as a state holds them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, get_args

from ..plan.legs import LapEnd, Leg, Place, Stint, Trail
from ..plan.steps import Partition, Tail


def leg_to_json(leg: Leg) -> dict[str, Any]:
    lists = {"weights": list(leg.weights), "received": list(leg.received)}
    return {**leg._asdict(), **lists, "partition": list(astuple(leg.partition))}


def leg_from_json(fields: Mapping[str, Any]) -> Leg:
    leg = Leg(**fields)
    *numbers, tail = fields["partition"]
    _check_counts(leg.epoch, leg.number, leg.phase, *leg.weights, *leg.received, numbers[0])
    _check_counts(leg.rounds, leg.laps or 1, leg.batch, *numbers[1:], least=1)
    if tail not in get_args(Tail) or leg.lap_end not in get_args(LapEnd):
        raise ValueError(f"{tail!r} and {leg.lap_end!r} are not both known")
    cut = Partition(*fields["partition"])
    return leg._replace(partition=cut, weights=tuple(leg.weights), received=tuple(leg.received))


def trail_to_json(trail: Trail) -> dict[str, Any]:
    """Sources share their legs, so each is written once."""
    legs = {stint.leg: None for place in trail.places.values() for stint in place.stints}
    numbers = {leg: number for number, leg in enumerate(legs)}
    places = {
        name: [*place[:-1], [[numbers[stint.leg], *stint[1:]] for stint in place.stints]]
        for name, place in trail.places.items()
    }
    return {**trail._asdict(), "places": places, "legs": list(map(leg_to_json, legs))}


def trail_from_json(fields: Mapping[str, Any]) -> Trail:
    legs, places = list(map(leg_from_json, fields["legs"])), {}
    for name, (data, line, size, done, start, stints) in fields["places"].items():
        _check_counts(size, done, start, *(number for stint in stints for number in stint))
        stints = tuple(Stint(legs[leg], *numbers) for leg, *numbers in stints)
        places[name] = Place(data, line, size, done, start, stints)
    trail = Trail(**{key: fields[key] for key in Trail._fields})
    _check_counts(trail.epoch, trail.phase, trail.steps, trail.delivered)
    return trail._replace(places=places)


def _check_counts(*values: Any, least: int = 0) -> None:
    if wrong := [value for value in values if type(value) is not int or value < least]:
        raise ValueError(f"{wrong[0]!r} is not a count")
