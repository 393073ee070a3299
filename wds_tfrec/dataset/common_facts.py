"""What ranks must have in common to share a dataset, and the cure for each difference."""

from __future__ import annotations

import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..backends.agreement import Fact, Facts
from ..index import Catalog
from ..index.files import file_identity
from ..plan.seeds import derive
from ..storage.urls import identity
from .schedule import Schedule

_SEED = "Give all ranks the same seed: each still gets its own records and its own random draws."
_SHARDS = (
    "Give all ranks all the shards, in one order: sort what glob or listdir gives, and leave the "
    "split to the dataset."
)
_CONTENT = "Give all ranks the same files in the same order, and the same slice or fold of them."
_CHAIN = "Build the same chain on all ranks."
_WORKERS = "Give all ranks the same num_workers."
_POSITION = (
    "Call set_epoch, load_state_dict and skip on all ranks alike, and let no rank take more than "
    "3 batches alone."
)
_PLAN = "Give all ranks the same counts or manifest, and filters that keep the same samples."


class _Shards(NamedTuple):
    marks: list[str]
    facts: list[Fact]


_described = WeakKeyDictionary[Catalog, _Shards]()  # since that may take a look at each file


def kind_of(catalog: Catalog) -> str:
    """Most shards of one dataset differ only in their numbers."""
    return _digest(re.sub(r"\d+", "", identity(catalog.urls[0])))


def common_facts(schedule: Schedule, *, keeps_its_place: bool = True) -> Facts | None:
    """Only what decides who reads what. None if the user's hook decides that."""
    if schedule.recipe.selected is not None:
        return None
    program, marks, settings = schedule.program, list[str](), list[Fact]()
    # Otherwise the seed and the epoch change only what a rank does with its own records.
    is_drawn = bool(program.members) or program.is_fresh_sample or program.shuffles_shards
    for source in schedule.sources:
        if (catalog := source.recipe.catalog) not in _described:
            _described[catalog] = _shards(catalog)
        own = [Fact("seed", str(source.recipe.seed), _SEED)] * is_drawn + _described[catalog].facts
        if program.members:
            own += [Fact("chain", f"[{source.program.describe_order()}]", _CHAIN)]
            own = [fact._replace(name=f"{fact.name} of the source {source.name!r}") for fact in own]
        marks, settings = marks + _described[catalog].marks, settings + own
    settings += [
        Fact("chain", f"[{program.describe_order()}]", _CHAIN),
        Fact("batch size", str(program.batch_sizes), _CHAIN),
    ]
    if program.members:
        names = [source.name for source in schedule.sources]
        settings += [Fact("mix", f"{names} with the weights {schedule.recipe.weights}", _CHAIN)]
    position = _position(schedule, is_drawn) if keeps_its_place else []
    return Facts(marks, settings, position, schedule.state.epoch)


def _shards(catalog: Catalog) -> _Shards:
    """Hosts may keep them in different folders or buckets."""
    urls, names = catalog.urls, _digest(*map(file_identity, catalog.urls))
    ends = [Catalog(catalog.storage, [end(urls)]).fingerprint for end in (min, max)]
    # A fingerprint holds the folders, if it has neither files nor counts to go by.
    folders = [] if catalog.is_local or catalog.is_given else sorted(map(identity, urls))
    basis = _digest(names, catalog.is_local, catalog.is_given, folders)
    return _Shards(
        [kind_of(catalog), *(ends if catalog.is_local else [names, *ends])],
        [
            Fact("shard list", f"{names} ({len(urls)} in all)", _SHARDS),
            Fact("fingerprint of the data", catalog.fingerprint[:8], _CONTENT, given=basis),
        ],
    )


def _position(schedule: Schedule, is_drawn: bool) -> list[Fact]:
    state, start = schedule.state, schedule.start
    cursors = [start.cursor(source.key) for source in schedule.sources]
    pending = [part[:4] for cursor in cursors for part in cursor.pending]
    cursor = f"item {sum(each.delivered for each in cursors)}"
    cursor += f" (digest {_digest([c.position for c in cursors], pending)})" * bool(pending)
    # Ranks that need not keep step may each have saved a state at a step of its own.
    given = "" if schedule.keeps_in_step else str(state.is_within_epoch)
    if schedule.keeps_in_step and any(state.received):
        cursor = f"{sum(state.received)} batches past {cursor}"
    epoch = f"{state.epoch}" + f" (restart {state.restarts})" * bool(state.restarts)
    plan = [(o.strategy, o.block, o.block_bytes, o.digest, o.window) for o in schedule.orders]
    program = schedule.program
    is_one_range = program.times == 1 and not (is_drawn or program.quota)
    is_dealt_by_worker = not (is_one_range and schedule.recipe.by_records)
    return [
        *[Fact("epoch", epoch, _POSITION, given)] * is_drawn,
        Fact("cursor", cursor, _POSITION, given),
        *[Fact("number of workers", str(schedule.layout.workers), _WORKERS)] * is_dealt_by_worker,
        Fact("digest of the counts", _digest(plan), _PLAN),
    ]


def _digest(*parts: object) -> str:
    return f"{derive(*parts) >> 16:012x}"
