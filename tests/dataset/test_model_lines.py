"""Random subsets, counted items, mixes and short epochs, stopped and continued on other layouts.

WDS_TFREC_MODEL_SEEDS=20000 runs more of them, and `-k "[123]"` one. A failure prints its chain.
"""

import os
from collections import Counter
from functools import partial

import pytest
from legs import run_leg
from model_lines import LineJob, Source, units_of
from shards import plain

SEEDS = range(int(os.environ.get("WDS_TFREC_MODEL_SEEDS", "70")))
FEEDS_ALL_RANKS = 30  # units; with fewer, spare ranks borrow and a lap is too short for shares

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_unit_is_lost_or_repeated_whatever_happens_to_the_job(seed, tmp_path):
    job = LineJob(seed, tmp_path)
    print(job)
    history = History(job)
    for _ in range(3):
        ranks = job.random.choice([1, 2] if job.has_workers else [1, 2, 3, 5])
        steps = job.random.choice([1, 2, 5, 9 if job.kind == "endless" else None])
        workers = job.random.choice([0, 2]) if job.has_workers else 0
        history.go_on(job.random_weights(), ranks, steps, workers)
    history.settle()


class History:
    """A job's state, and how often each unit has come."""

    def __init__(self, job):
        self.job, self.state, self.seen = job, None, Counter()
        self.epoch = self.steps_in_epoch = 0
        self.was_resumed_exactly = False

    def go_on(self, weights, ranks, steps, workers=0):
        job, make = self.job, partial(self.job.dataset, weights)
        print(f"{ranks} ranks x {workers} workers take {steps} steps with {weights}")
        taken, state = run_leg(make, ranks, self.state, steps, workers)
        if len(taken[0]) > 1 and not (self.was_resumed_exactly or workers):
            self._check_resume(make, taken, steps)
        rows = [[row for batch in own for row in units_of(batch)] for own in taken]
        self.seen.update(unit for own in rows for row in own for unit in row)
        assert set(self.seen) <= {unit for source in job.sources for unit in source.units}
        units = sum(len(source.units) for source in job.sources if source.name in (weights or ()))
        if weights and not workers and (job.kind != "endless" or units >= FEEDS_ALL_RANKS):
            for own in rows:
                check_shares(job, weights, own)
        is_whole_epoch = not self.steps_in_epoch
        self.state, self.steps_in_epoch = state, self.steps_in_epoch + len(taken[0])
        if state["epoch"] > self.epoch:
            if is_whole_epoch:
                assert len(make(rank=0, world_size=ranks)) == self.steps_in_epoch, "len"
            assert job.steps in (None, self.steps_in_epoch), "steps"
            self.epoch, self.steps_in_epoch = state["epoch"], 0
            self._check_end_of_epoch()

    def settle(self):
        """Goes on until nothing that an earlier layout has left behind is still waiting."""
        weights = self.job.random_weights(least=1)
        if self.job.kind == "endless":
            return self._check_endless(weights)
        for _ in range(40):
            self.go_on(weights, 3, None)
            if not self._is_anything_waiting:
                return
        pytest.fail("what was left behind never came")

    @property
    def _is_anything_waiting(self):
        return self.job.kind == "short" and bool(self.state["plan"]["legs"])

    def _check_end_of_epoch(self):
        for source in self.job.sources:
            times = {self.seen[unit] for unit in source.units}
            if self.job.kind == "passes":
                assert times <= {self.epoch * self.job.times}, f"once: {source.name} has {times}"
            elif times and not self._is_anything_waiting:
                assert max(times) - min(times) <= 1, f"ahead: {source.name} has {times}"

    def _check_endless(self, weights):
        """A lone consumer first gives what the others had left, and then pass after pass."""
        job = self.job
        self.go_on(weights, 2, 1)
        units = sum(len(source.units) for source in job.sources)
        self.go_on(weights, 1, (2 * units + self.seen.total() * 3) // job.batch + 1)
        for source in job.sources:
            times = {self.seen[unit] for unit in source.units}
            # Within an epoch, lanes read several passes side by side.
            if len(source.units) >= FEEDS_ALL_RANKS and not source.compression:
                assert max(times) - min(times) <= 2, f"ahead: {source.name} has {times}"

    def _check_resume(self, make, taken, steps):
        """The same layout gives the same batches from rank 0's state, wherever it is stopped."""
        ranks, stop = len(taken), self.job.random.randrange(1, len(taken[0]))
        before, state = run_leg(make, ranks, self.state, stop)
        after, _ = run_leg(make, ranks, state, steps and steps - stop)
        for rank in range(ranks):
            again = [*before[rank], *after[rank]]
            assert list(map(plain, again)) == list(map(plain, taken[rank])), f"resume: at {stop}"
        self.was_resumed_exactly = True


def check_shares(job, weights, rows):
    found = Counter(row[0] // Source.SPAN - 1 for row in rows)
    for number, source in enumerate(job.sources):
        due = len(rows) * weights.get(source.name, 0) / sum(weights.values())
        assert abs(found[number] - due) <= (2 if due else 0), f"shares: {found} for {weights}"
