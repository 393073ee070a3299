"""The form of a saved state's plan. docs/format.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from ..plan.cursor import Cursor, Slice
from ..plan.order import Order, Strategy
from ..plan.state import Start
from ..plan.steps import Tail
from .refusing import are_counts, refuse


class Plan(NamedTuple):
    """What was under way, in full, since the next run may have another layout or mix."""

    start: Start
    continues: bool
    weights: Mapping[str, int]  # of the sources, in their order
    items: int | None  # for all ranks; None for one pass over shards that were not counted
    tail: Tail


def plan_to_json(plan: Plan) -> dict[str, Any]:
    """Many slices share an order, so each order is written once and named by its number."""
    start, numbers = plan.start, dict[Order, int]()

    def number(order: Order | None) -> int | None:
        return order and numbers.setdefault(order, len(numbers))

    sources = {}
    for name, data in start.data.items():
        position, pending, order = start.cursor(name)
        sources[name] = {
            "data": data,
            "size": start.sizes.get(name),
            "order": number(start.orders.get(name)),
            "position": position,
            "order_of_pass": number(order),
            "pending": [[*part[:-1], number(part.order)] for part in pending],
        }
    return {
        "continues": plan.continues,
        "weights": [list(pair) for pair in plan.weights.items()],
        "items": plan.items,
        "tail": plan.tail,
        "phase": start.phase,
        "items_done": start.items,
        "quota_done": start.quota,
        "sources": sources,
        "orders": [list(order) for order in numbers],
    }


def plan_from_json(fields: Any) -> Plan:
    try:
        return _plan(fields)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        refuse(f"its plan is damaged ({type(error).__name__}: {error})")


def _plan(fields: Any) -> Plan:
    orders = dict(enumerate(map(_order, fields["orders"])))
    sources, weights = fields["sources"], dict(fields["weights"])
    cursors = {name: _cursor(source, orders) for name, source in sources.items()}
    data = {name: source["data"] for name, source in sources.items()}
    sizes = {name: source["size"] for name, source in sources.items() if source["size"] is not None}
    done = fields["phase"], fields["items_done"], fields["quota_done"]
    _check(weights and are_counts(*done, fields["items"] or 0, *sizes.values(), *weights.values()))
    _check(fields["tail"] in get_args(Tail) and type(fields["continues"]) is bool)
    start = Start(cursors, data, sizes, *done, {n: orders[sources[n]["order"]] for n in weights})
    return Plan(start, fields["continues"], weights, fields["items"], fields["tail"])


def _order(values: Any) -> Order:
    order = Order(*values)
    _check(list(map(type, values)) == list(map(type, Order("indexed", 0))))
    _check(order.strategy in get_args(Strategy) and (order.block or order.strategy != "indexed"))
    _check(are_counts(*(value for value in values if type(value) is int)))
    _check(order.window and order.buffer and order.lanes)
    return order


def _cursor(source: Any, orders: Mapping[int, Order]) -> Cursor:
    pending = tuple(Slice(a, b, lo, hi, orders[n]) for a, b, lo, hi, n in source["pending"])
    position, number, reached = source["position"], source["order_of_pass"], 0
    _check(are_counts(position, *(value for part in pending for value in part[:-1])))
    for start, stop, lo, hi, _ in pending:
        _check(reached <= start + lo < start + hi <= stop <= position)
        reached = start + hi
    return Cursor(position, pending, None if number is None else orders[number])


def _check(is_sound: object) -> None:
    if not is_sound:
        raise ValueError("it has a value that no run can have saved")
