"""Gives Lightning's loaders their places: from a checkpoint, or from the loaders before them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .lightning_counters import has_closed_epoch

KEY = "lightning"  # under which a loader's state holds a Count


class Count(NamedTuple):
    """What Lightning's counters must say when it goes on from a state."""

    batches: int  # of its epoch that are done
    ends_epoch: bool
    untrained: int = 0  # that it processed after those, but that reached no optimizer


def restore(loop: Any, ours: Mapping[int, Any], states: list[Any]) -> Count:
    """In place of Lightning, which hands out no state from an epoch's end.

    `ours` has the Loader for each place among the loop's loaders that is served by one.
    """
    combined, is_closed = loop._combined_loader, has_closed_epoch(loop)
    stateful = [
        (place, each)
        for place, each in enumerate(combined.flattened)
        if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
    ]
    if len(states) != len(stateful):
        if not is_closed:
            combined._load_state_dicts(states)  # which refuses them, if there are any
        states = []
    count = _count_of(loop, states)
    epoch = loop.epoch_progress.current.processed + (count.ends_epoch and not is_closed)

    for (place, each), state in zip(stateful, states, strict=False):
        if place in ours and (is_closed or count.ends_epoch):
            _load_between_epochs(each, state, epoch, loop.trainer)
        elif place in ours or loop.restarting:
            each.load_state_dict(state)
    if not states:  # as in a checkpoint of another loader: only the counters tell the place
        for loader in ours.values():
            if not loader.sampler.progress.start.is_within_epoch:
                loader.set_epoch(max(epoch, loader.epoch))
                loader.skip(0 if count.ends_epoch else count.batches)
    return count


def take_over(loader: Any, earlier: Any) -> None:
    """A loader that is built anew goes on where the one before it stopped."""
    is_placed = loader.epoch > earlier.epoch or loader.sampler.progress.start.is_within_epoch
    if loader is earlier or is_placed:
        return
    try:
        loader.load_state_dict(earlier.state_dict())
    except ValueError:  # it has other data
        loader.set_epoch(earlier.epoch)


def _count_of(loop: Any, states: list[Any]) -> Count:
    saved = [Count(**each[KEY]) for each in states if isinstance(each, Mapping) and KEY in each]
    if saved:
        return min(saved)._replace(ends_epoch=any(count.ends_epoch for count in saved))
    counts = loop.epoch_loop.batch_progress
    is_last = counts.is_last_batch and counts.current.ready == counts.current.processed
    return Count(counts.current.processed, is_last or (has_closed_epoch(loop) and not states))


def _load_between_epochs(loader: Any, state: Mapping[str, Any], epoch: int, trainer: Any) -> None:
    """Other data may follow here, unless that would lose a place that only the state knows."""
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        is_meant = trainer.reload_dataloaders_every_n_epochs or loader.epoch >= epoch
        if state.get("plan") and not is_meant:
            raise ValueError(
                f"{error} Under Lightning, to go on without the saved place, call "
                f"set_epoch({epoch}) on the Loader before you hand it over."
            ) from None
        loader.set_epoch(max(epoch, loader.epoch))
