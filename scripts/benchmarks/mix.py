"""The `mix` section: what mixing, resuming a mix and counting cost on one core."""

from __future__ import annotations

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import packing
import sorted_data
from mixing import BATCH, BUFFER
from pipelines import our_features
from processes import call, peak, prepare, reset_peak
from report import Row, verdict
from workloads import WORKLOADS, shards

WEIGHTS = 0.7, 0.2, 0.1
_MANY = "sorted-by-class"


def mix(options: Namespace) -> tuple[str, list[Row]]:
    for data in "documents", "tokens", _MANY:
        prepare(data)
    turns = 3 * options.runs
    found = call("mix.timings", 1, turns=turns)
    rows = [
        _row("an epoch of packed rows: a mix of three, one source", *found["packed"], 1.15),
        _row("an epoch of `tokens`: a mix of three, one source", *found["tokens"], 1.15),
        _row("resuming the packed mix: before its last step, after its first", *found["resume"], 2),
        _row("`pack`: counting, reading an epoch", *found["counting"], 1),
    ]
    many, one = (call("mix.memory", 1, is_mixed=is_mixed) for is_mixed in (True, False))
    row = {"what": "peak above import: a mix of 100, one source"}
    row |= {"first": f"{many:.1f} MB", "second": f"{one:.1f} MB", "ratio": f"{many / one:.2f}x"}
    rows.append({**row, "target": f"a little for each source: {(many - one) * 10:+.0f} KB"})
    return (
        f"Processor time on one core, as the median of {turns} turns. A mix and its single source "
        f"have the same shards, buffer and number of items; the weights are {WEIGHTS}. A resume "
        "lasts from `load_state_dict` to the first batch. Memory is for an epoch of 100 shards of "
        f"1 KB records, with a buffer of {BUFFER:,}."
    ), rows


def _row(what: str, first: float, second: float, most: float) -> Row:
    row = {"what": what, "first": f"{first * 1e3:.1f} ms", "second": f"{second * 1e3:.1f} ms"}
    row["ratio"] = f"{first / second:.2f}x"
    return {**row, "target": verdict(f"at most {most:g}x", first <= most * second)}


def timings(turns: int) -> dict[str, list[float]]:
    import wds_tfrec as wt

    work, packed = WORKLOADS["tokens"], partial(packing.our_rows, split=False)
    tokens = partial(wt.TFRecordDataset, features=our_features(work))
    rows = _three_and_one(packed, "documents", packing.BUFFER, packing.BATCH)
    records = _three_and_one(tokens, work.data, work.shuffle, work.batch)
    loader = wt.Loader(rows[0])
    stops = 1, len(loader) - 1
    early, late = (loader.state_dict() for step, _ in enumerate(loader, 1) if step in stops)
    unshuffled = packed(shards("documents")).batched(packing.BATCH)
    pairs = {
        "packed": [partial(_epoch, batches) for batches in rows],
        "tokens": [partial(_epoch, batches) for batches in records],
        "resume": [partial(_resume, rows[0], state) for state in (late, early)],
        "counting": [_count, partial(_epoch, unshuffled)],
    }
    return {name: _in_turns(pair, turns) for name, pair in pairs.items()}


def _three_and_one(source: Callable[..., Any], data: str, buffer: int, batch: int) -> list[Any]:
    import wds_tfrec as wt

    urls = shards(data)
    mixed = wt.mix([source(urls[part::3]) for part in range(3)], WEIGHTS)
    both = [each.shuffle(buffer).batched(batch) for each in (mixed, source(urls))]
    assert len(both[0]) == len(both[1])
    return both


def _in_turns(works: list[Callable[[], None]], turns: int) -> list[float]:
    def seconds(work: Callable[[], None]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    _, *times = ([seconds(work) for work in works] for _ in range(turns + 1))
    return [median(own) for own in zip(*times, strict=True)]


def _epoch(batches: Any) -> None:
    import wds_tfrec as wt

    for _ in wt.Loader(batches):
        pass


def _resume(batches: Any, state: dict[str, Any]) -> None:
    import wds_tfrec as wt

    loader = wt.Loader(batches)
    loader.load_state_dict(state)
    next(iter(loader))


def _count() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "counts")
        packing.our_rows(shards("documents"), split=False).counted(path)
        assert path.exists()


def memory(is_mixed: bool) -> float:
    import wds_tfrec as wt
    import wds_tfrec.loader  # so that its import is not charged

    urls, before = shards(_MANY), reset_peak()
    source = wt.mix([*map(sorted_data.dataset, urls)]) if is_mixed else sorted_data.dataset(urls)
    _epoch(source.shuffle(BUFFER).batched(BATCH))
    return peak() - before
