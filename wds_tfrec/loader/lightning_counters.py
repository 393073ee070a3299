"""Sets the counters of a Lightning loop that has resumed, so that they agree with its loaders.

Left alone, it counts an empty epoch after some checkpoints, and cuts one short after others.
"""

from __future__ import annotations

from typing import Any


def has_closed_epoch(loop: Any) -> bool:
    """Whether the checkpoint was made after Lightning had counted its last epoch as trained."""
    epochs = loop.epoch_progress.current
    return bool(epochs.processed >= epochs.ready)


def open_next_epoch(loop: Any) -> None:
    """Makes it begin an epoch as an unbroken run does."""
    for epochs in (loop.epoch_progress.current, loop.epoch_progress.total):
        _set_all(epochs, epochs.processed)
    loop.reset_restart_stage()
    loop._restarting = False  # its setter says True whenever there is a max_steps


def go_on_after(loop: Any, batches: int, untrained: int = 0) -> None:
    """So many of the epoch are done. `untrained` more were processed, but reached no optimizer."""
    inner = loop.epoch_loop
    counts, validated = inner.batch_progress, inner.val_loop.batch_progress
    _set_all(counts.total, counts.total.processed - untrained)
    _set_all(counts.current, batches)
    counts.is_last_batch = False
    if inner.restarted_on_train_batch_end:
        inner.reset_restart_stage()  # or it would count that batch once more
        inner._batches_that_stepped += not batches  # the loggers' step, which a restart adds itself
    inner.restarting = bool(batches)
    # A validation that was broken off reads from its start, and so must count from there.
    validated.reset_on_run()
    _set_all(validated.total, validated.total.completed)


def give_no_more_batches(loop: Any) -> None:
    """Only the epoch's validation and its hooks are left."""
    loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done = True
    getattr(loop._data_fetcher, "batches", []).clear()


def _set_all(tracker: Any, count: int) -> None:
    tracker.ready = tracker.started = tracker.processed = tracker.completed = count
