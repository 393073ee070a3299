"""Who moves the cursor: a chain keeps its place from pass to pass, whoever iterates it."""

from __future__ import annotations

import fcntl
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import context, parent_process, util
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import get_worker_info

from ..backends.callers import Wrapping, wrapping
from ..backends.ranks import replica_thread
from ..backends.shared_versions import TABLE
from ..backends.stock_loader import watch_stock_loader
from ..plan.state import State

LOOK_BATCHES, _MOST_LOOKS = 3, 8
_MOST_OPEN_PASSES = 256  # that one worker may be ahead of another


class Place(NamedTuple):
    """Where the next pass starts. A pass that is left early does not end its epoch."""

    start: State = State()
    restarts: int = 0
    looks: int = 0  # in a row, which one rank may take alone
    is_left: bool = False  # whether the last pass got further than a look

    @property
    def state(self) -> State:
        return self.start.restarted(self.restarts)

    def begun(self) -> Place:
        if self.is_left:
            return Place(self.start, self.restarts + 1)
        return self._replace(restarts=self.restarts + (self.looks > _MOST_LOOKS))

    def after(self, batches: int, allowance: int) -> Place:
        """From the place at a pass's beginning. A wrapper may have taken `allowance` unseen."""
        if batches > LOOK_BATCHES + allowance:
            return self._replace(is_left=True)
        return self._replace(looks=self.looks + bool(batches))

    def finished(self) -> Place:
        return Place(self.state.at_epoch(self.start.epoch + 1))


@dataclass
class _Pass:
    """One that the workers of a stock DataLoader share."""

    place: Place
    joined: set[int] = field(default_factory=set)
    finished: set[int] = field(default_factory=set)
    batches: int = 0  # as far as any of them can tell
    is_watched: bool = False  # whether the training loop moves the place, and not they


@dataclass
class _Entry:
    place: Place
    told: tuple[int, int] = (0, 0)  # the epoch that `set_epoch` gave, and how often it was called
    passes: dict[Any, _Pass] = field(default_factory=dict)  # the last of them moves the place


class Places:
    """A place for each rank, since XLA's cores may be threads that share one chain.

    A stock DataLoader's workers have only copies, so they keep it in a small temporary file.
    """

    def __init__(self, epoch: int = 0, calls: int = 0, *, is_private: bool = False) -> None:
        self._entries: dict[int | None, _Entry] = {
            None: _Entry(Place(State(epoch, ahead=epoch)), (epoch, calls))
        }
        self._path = os.path.join(tempfile.gettempdir(), f"wds_tfrec-{secrets.token_hex(16)}")
        self._sent: dict[int, tuple[int | None, Wrapping]] = {}  # by a spawned worker's parent
        self._passes = 0  # that a worker has been asked for
        self._is_private = is_private  # whether a worker keeps it to itself
        util.Finalize(self, _remove, (self._path,), exitpriority=0)

    def get(self, replica: int | None) -> tuple[Place, tuple[int, int]]:
        with self.entry(replica) as entry:
            return entry.place, entry.told

    def put(self, replica: int | None, place: Place) -> None:
        with self.entry(replica) as entry:
            entry.place, entry.passes = place, {}

    def set_epoch(self, epoch: int) -> None:
        self._is_private |= get_worker_info() is not None  # as by a dataset that holds this one
        with self.entry(self.caller()[0]) as entry:
            entry.place, entry.passes = Place(State(epoch, ahead=epoch)), {}
            entry.told = epoch, entry.told[1] + 1

    @property
    def told(self) -> tuple[int, int]:
        return self.get(self.caller()[0])[1]

    def new_pass(self) -> OnePass:
        """All workers of one DataLoader have one base seed, and are asked for the same passes."""
        if self._is_private or not (worker := get_worker_info()):
            return OnePass(self, (secrets.randbits(64), 0), 0, 1)
        self._passes += 1
        return OnePass(self, (worker.seed - worker.id, self._passes), worker.id, worker.num_workers)

    def caller(self) -> tuple[int | None, Wrapping]:
        """Which of a process's ranks is asking, and through what."""
        parent = parent_process() if get_worker_info() else None
        return self._sent.get((parent and parent.pid) or 0) or (replica_thread(), wrapping())

    @contextmanager
    def entry(self, replica: int | None) -> Iterator[_Entry]:
        entries = self._entries
        own = entries.setdefault(replica, _Entry(entries[None].place, entries[None].told))
        parent = parent_process() if get_worker_info() else None
        if self._is_private or not (parent or os.path.exists(self._path)):
            yield own
            return
        key = parent.pid if parent else os.getpid(), replica
        with _locked(self._path) as shared:
            entries[replica] = shared.setdefault(key, own)
            yield shared[key]

    def __getstate__(self) -> dict[str, Any]:
        place, told = self.get(self.caller()[0])
        if context.get_spawning_popen() is None:  # a copy goes its own way
            return {"_entries": {None: _Entry(place, told)}}
        watch_stock_loader()
        return {**vars(self), "_sent": {os.getpid(): self.caller()}, "_versions": TABLE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_path" not in state:
            Places.__init__(self)
        vars(self).update(state)


class OnePass:
    """One consumer's part in a pass that no Loader drives."""

    def __init__(self, places: Places, name: tuple[int, int], worker: int, workers: int) -> None:
        self._places, self._name, self._worker, self._workers = places, name, worker, workers
        self._items = self._reported = 0

    def begin(self) -> State:
        """The first worker to come decides for all."""
        self._replica, self._wrapping = self._places.caller()
        with self._places.entry(self._replica) as entry:
            shared = entry.passes.get(self._name)
            if shared is None or self._worker in shared.joined:
                last = entry.passes.get((self._name[0], self._name[1] - 1))
                if last and self._worker in last.finished:  # and the others will, in their time
                    entry.place = last.place.finished()
                entry.place = entry.place.begun()
                entry.passes.pop(self._name, None)
                shared = entry.passes[self._name] = _Pass(entry.place)
                for name, other in list(entry.passes.items())[:-1]:
                    if len(other.joined) == self._workers or len(entry.passes) > _MOST_OPEN_PASSES:
                        del entry.passes[name]
            shared.joined.add(self._worker)
            return shared.place.state

    def count_item(self) -> None:
        """Only the first one, and the one that ends a look, make a difference."""
        batches = self._items // self._wrapping.batch * self._workers + self._worker + 1
        self._items += 1
        if not self._reported or self._reported <= LOOK_BATCHES + self._wrapping.ahead < batches:
            self._reported = batches
            self._report(batches)

    def finish(self) -> bool:
        """Whether that has ended a pass in which no worker had an item."""
        return self._report(0, self._worker)

    def _report(self, batches: int, *finished: int) -> bool:
        with self._places.entry(self._replica) as entry:
            if self._name != next(reversed(entry.passes), None):
                return False
            shared = entry.passes[self._name]
            if shared.is_watched:
                return False
            shared.batches = max(shared.batches, batches)
            shared.finished.update(finished)
            entry.place = shared.place.after(shared.batches, self._wrapping.ahead)
            is_finished = len(shared.finished) == self._workers
            # A worker can't tell a pass that was left from one whose last batches it has made.
            if is_finished or (entry.place.is_left and get_worker_info()):
                entry.place = shared.place.finished()
            return is_finished and not shared.batches


class WatchedPass:
    """The pass under way, where it can be seen exactly what the training loop takes of it."""

    def __init__(self, places: Places) -> None:
        self._places, self._replica, self._batches = places, places.caller()[0], 0
        with places.entry(self._replica) as entry:
            self._name = next(reversed(entry.passes), None)
        self._move(lambda place: place)

    def count_batch(self) -> None:
        self._batches += 1
        if self._batches in (1, LOOK_BATCHES + 1):
            self._move(lambda place: place.after(self._batches, 0))

    def finish(self) -> None:
        self._move(Place.finished)

    def _move(self, moved: Callable[[Place], Place]) -> None:
        with self._places.entry(self._replica) as entry:
            if entry.passes and self._name == next(reversed(entry.passes)):
                shared = entry.passes[self._name]
                shared.is_watched, entry.place = True, moved(shared.place)
                shared.finished.clear()


@contextmanager
def _locked(path: str) -> Iterator[dict[Any, _Entry]]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "r+b", buffering=0) as file:
        if os.fstat(descriptor).st_uid != os.getuid():
            raise PermissionError(f"{path} belongs to another user.")
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield (entries := pickle.loads(file.readall() or pickle.dumps({})))
            os.pwrite(descriptor, pickle.dumps(entries), 0)  # in one go, as a worker may be ended
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it


def _remove(path: str) -> None:
    with suppress(OSError):
        os.remove(path)


_of_others: WeakKeyDictionary[Any, Places] = WeakKeyDictionary()


def places_of(dataset: Any) -> Places:
    """A dataset that is not ours may hold some that are, so it has a place too."""
    if isinstance(places := getattr(dataset, "_places", None), Places):
        return places
    with suppress(TypeError):  # as for a list
        return _of_others.setdefault(dataset, Places())
    return Places()
