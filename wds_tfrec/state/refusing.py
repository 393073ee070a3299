"""How a state is refused."""

from __future__ import annotations

from typing import Any, NoReturn

MOST_CONSUMERS = 1 << 17
_MOST = 1 << 60


def refuse(reason: str) -> NoReturn:
    raise ValueError(f"Can't resume from this state: {reason}.")


def must_match(what: str, saved: Any, present: Any, cure: str = "") -> None:
    if saved != present:
        refuse(f"its {what} is {saved!r}, and this loader's is {present!r}{cure}")


def are_counts(*values: Any, least: int = 0) -> bool:
    return all(type(value) is int and least <= value < _MOST for value in values)


def other_data_cure(epoch: int) -> str:
    return f". To go on with other data or another seed, load no state, and call set_epoch({epoch})"
