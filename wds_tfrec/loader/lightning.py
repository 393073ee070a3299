"""What a Loader finds out about a Lightning loop that is calling it.

These are private parts of Lightning 2. tests/loader/test_lightning.py shows if they change.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from ..backends.callers import callers_in, frames_in, mp_device_loader

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FETCHERS = [f"{package}.loops.fetchers" for package in _PACKAGES]
_FIT_LOOPS = [f"{package}.loops.fit_loop" for package in _PACKAGES]

HIDDEN_STATE = (
    "Lightning has wrapped this Loader in MpDeviceLoader, so its checkpoints don't hold the "
    "position in the data. Build it with device=self.device, and Lightning leaves it as it is."
)
TOO_OLD = (
    "Before version 2.5, Lightning loses its place in the epoch when it resumes, so batches may be "
    "repeated or left out. Install Lightning 2.5 or later."
)


def is_too_old_to_resume() -> bool:
    """Whether the caller has resumed, and is a Lightning that does so inexactly."""
    if not (loop := _training_loop()) or not _resumes(loop):
        return False
    package = sys.modules[type(loop).__module__.partition(".")[0]]
    return tuple(map(int, re.findall(r"\d+", package.__version__)[:2])) < (2, 5)


def epoch_if_fetching_ahead() -> int | None:
    """The epoch about to be trained, if the caller is taking a first batch to keep in hand.

    Lightning does so where the length is unknown, and before it has told a sampler the epoch.
    """
    if any(frame.f_code.co_name == "__iter__" for frame in frames_in(*_FETCHERS)):
        loop = _training_loop()
        return loop.epoch_progress.current.processed if loop else None
    return None


def batches_expected() -> int | None:
    """How many more the epoch has by Lightning's count, if it trains on this loader alone."""
    fetcher = _fetcher()
    return None if fetcher is None else fetcher.length - fetcher.fetched


def resumes_between_epochs() -> bool:
    fetcher, loop = _fetcher(), _training_loop()
    return fetcher is not None and not fetcher.fetched and loop.restarting and _resumes(loop)


def is_training() -> bool:
    return _training_loop() is not None


def hides_state() -> bool:
    """Whether the caller trains through an MpDeviceLoader. Raises if it is resuming, too."""
    if mp_device_loader() is None or not (loop := _training_loop()):
        return False
    # A loader that is built anew for each epoch needs no state between two of them.
    needs_state = loop.restarting or loop.trainer.reload_dataloaders_every_n_epochs != 1
    if _resumes(loop) and needs_state:
        raise RuntimeError(
            f"This run can't be resumed. {HIDDEN_STATE} Of the checkpoints made without that, "
            "only one from the end of an epoch will continue exactly."
        )
    return True


def _training_loop() -> Any:
    loop = next(callers_in(*_FIT_LOOPS), None)
    return loop if loop and loop.trainer.training else None


def _fetcher() -> Any:
    """What is asking for a training batch, if it knows the length and has no other loader."""
    fetcher = next(callers_in(*_FETCHERS), None)
    if fetcher is None or not fetcher.length or not _training_loop():
        return None
    return fetcher if len(fetcher.combined_loader.flattened) == 1 else None


def _resumes(loop: Any) -> bool:
    return bool(loop.trainer.ckpt_path)
