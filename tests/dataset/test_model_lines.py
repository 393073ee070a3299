"""Random subsets, counted items, mixes and short epochs, through random resizes.

Each job runs twice. Its clean run is held against the rule of docs/epochs.md, step by step. Its
troubled run loses items, takes looks, skips steps and is stopped, and must give the same rows.

WDS_TFREC_MODEL_SEEDS=20000 runs more of them, and `-k "[123]"` one. A failure prints its chain.
"""

import os
from collections import Counter
from contextlib import suppress
from itertools import islice

import pytest
from model_jobs import enter_small_shards, shorten_reading
from model_lines import LineJob, Source, items_of
from shards import through_json

SEEDS = range(int(os.environ.get("WDS_TFREC_MODEL_SEEDS", "40")))
LEGS = 4

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class JobEndedError(Exception):
    """The job has met a limit that the docs state, and that the model has foreseen."""


@pytest.mark.timeout(120)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_item_is_lost_or_repeated_whatever_happens_to_the_job(seed, tmp_path, monkeypatch):
    shorten_reading(monkeypatch)
    enter_small_shards(monkeypatch)
    history_of(LineJob(seed, tmp_path))


def test_a_map_that_drops_under_one_item_in_a_hundred_keeps_their_rows(tmp_path, monkeypatch):
    """Most of the other jobs are so small that the first such drop is an error."""
    shorten_reading(monkeypatch)
    histories = [history_of(LineJob(seed, tmp_path, has_rare_drops=True)) for seed in range(1, 9)]
    assert sum(each.lost_rows for each in histories if not each.job.is_masked) >= 5


def history_of(job):
    print(job)
    history = History(job)
    with suppress(JobEndedError):
        for _ in range(3 if job.has_workers else LEGS):
            history.go_on()
    return history


class Rule:
    """What must hold of the steps that a job takes, whatever its settings."""

    def __init__(self, job):
        self.job, self.epoch = job, 0
        self.overlap = 0  # of two passes of a source in a mix, in items
        self._pending = Counter()  # at most, of each source
        self.begin_line()

    def begin_line(self):
        self.times = {source.name: Counter() for source in self.job.sources}
        self._begin_epoch()

    def note_resize(self):
        """Within an epoch, it leaves the rest of a pass pending, and the overlap with the next."""
        if self.steps:
            self._pending = Counter({s.name: len(s.items) + self.overlap for s in self.job.sources})

    def _begin_epoch(self):
        self.steps = self.rows = self.items = 0  # rows of one rank, and items of all

    def items_left(self, setting):
        """In this epoch, for all ranks. None if it has no end."""
        job = self.job
        if job.steps:
            return (job.steps - self.steps) * setting.batch * setting.ranks
        if job.rows:
            return (job.rows - self.rows) * setting.ranks
        whole = sum(len(source.items) for source in job.present(setting)) * job.times
        return None if job.kind == "endless" else max(whole - self.items, 0)

    def steps_left(self, setting):
        items, size = self.items_left(setting), setting.ranks * setting.batch
        if items is None:
            return None
        return items // size if "partial" in self.job.last_batch else -(-items // size)

    def has_empty_batch(self, setting):
        items = self.items_left(setting)
        is_short = items is not None and not self.job.last_batch
        return is_short and items < self.steps_left(setting) * setting.ranks

    def take(self, setting, step):
        """A step has a list of items for each rank."""
        job, left = self.job, self.items_left(setting)
        items, full = [item for batch in step for item in batch], setting.ranks * setting.batch
        may_be_short = not job.last_batch and self.steps_left(setting) == 2
        is_full = len(items) == min(full, full if left is None else left)
        assert is_full or (may_be_short and left < 2 * full), f"rows: {step}, with {left} left"
        self.steps, self.rows = self.steps + 1, self.rows + len(step[0])
        self.items += len(items)
        for source in job.sources:
            own = [item for item in items if name_of(item) == source.name]
            assert set(own) <= set(source.items), f"items: {own} are not all the source's"
            self.times[source.name].update(own)
            self._pending[source.name] -= len(own)
            self._check_passes(source, setting)
        if setting.weights:
            for rows in items, *step:
                check_shares(setting.weights, rows)

    def end_epoch(self, setting):
        job = self.job
        if job.kind == "passes":  # the tail that partial=False drops is not made up for
            times = [self.times[s.name][item] for s in job.sources for item in s.items]
            assert max(times) <= job.times, "once: an item came too often"
            return self.begin_line()
        for source in job.sources:
            is_settled = self._pending[source.name] <= 0
            assert not (is_settled and self._ahead(source)), "passes: they overlap as an epoch ends"
        self._begin_epoch()

    def _check_passes(self, source, setting):
        ahead, workers = self._ahead(source), max(setting.workers, 1)
        if self.job.is_mix:  # a pending slice keeps what an earlier setting has left behind
            rows = 4 * workers + (workers - 1) * setting.batch
            self.overlap = max(self.overlap, setting.ranks * rows)
        assert ahead <= self.overlap, f"passes: {ahead} items of {source.name} came too soon"

    def _ahead(self, source):
        """How many items have come though the pass before theirs is not finished."""
        times = [self.times[source.name][item] for item in source.items]
        passes = sum(times) // (len(times) or 1)
        is_owed = sum(max(passes - n, 0) for n in times)
        return max(is_owed, sum(max(n - passes - 1, 0) for n in times))


def name_of(item):
    return f"s{item[0] // Source.SPAN - 1}"


def check_shares(weights, items):
    found = Counter(map(name_of, items))
    for name in {*weights, *found}:
        due = len(items) * weights.get(name, 0) / sum(weights.values())
        assert abs(found[name] - due) <= (2 if due else 0), f"shares: {found} for {weights}"


class Ranks:
    """The loaders of one run, all in this process."""

    def __init__(self, job, setting, state, is_lossy):
        self.loaders = [job.loader(setting, rank, is_lossy) for rank in range(setting.ranks)]
        if state:
            for loader in self.loaders:
                loader.load_state_dict(state)

    def take(self, steps):
        """One pass, which ends after so many steps or with its epoch."""
        passes = [list(map(items_of, islice(loader, steps))) for loader in self.loaders]
        assert len(set(map(len, passes))) == 1, "steps: the ranks differ"
        return list(zip(*passes, strict=True))

    @property
    def state(self):
        return through_json(self.loaders[0].state_dict())


class History:
    """Takes a job through one setting after another."""

    def __init__(self, job):
        self.job, self.random, self.rule = job, job.random, Rule(job)
        self.setting = self.clean_state = self.lossy_state = None
        self.lost_rows = 0  # that the troubled run has got past

    def go_on(self):
        self._choose_setting()
        self.rule.note_resize()
        print(f"at step {self.rule.steps} of epoch {self.rule.epoch}: {self.setting}")
        clean = Ranks(self.job, self.setting, self.clean_state, is_lossy=False)
        self.lossy = Ranks(self.job, self.setting, self.lossy_state, is_lossy=True)
        self.to_skip = 0 if self.random.random() < 0.7 else None
        for more in range(self.random.choice([1, 1, 2, 3]), 0, -1):
            if not self._take_pass(clean, may_stop=more == 1):
                break
        self._skip_what_is_owed()
        self.clean_state, self.lossy_state = clean.state, self.lossy.state
        assert self.clean_state["epoch"] == self.lossy_state["epoch"] == self.rule.epoch

    def _choose_setting(self):
        job, rule = self.job, self.rule
        for _ in range(100):
            setting = job.random_setting(self.setting.shuffle if rule.steps else None)
            if self.setting and self.random.random() < 0.2:
                setting = setting._replace(ranks=self.setting.ranks, batch=self.setting.batch)
            if not rule.has_empty_batch(setting):
                self.setting = setting
                return
            with pytest.raises(ValueError, match=r"pad=True|can't give \d+ ranks equal steps"):
                Ranks(job, setting, self.clean_state, is_lossy=False).take(1)
        raise JobEndedError("too few items for any setting")

    def _take_pass(self, clean, may_stop):
        """Returns whether the same loaders can take another."""
        rule, setting, rng = self.rule, self.setting, self.random
        if rule.has_empty_batch(setting):
            return False
        left = rule.steps_left(setting)
        if left is not None and not rule.steps:
            assert {len(loader) for loader in clean.loaders} == {left}, "len"
        if left == 0 and not rule.steps:  # partial=False leaves no batch
            with pytest.warns(UserWarning, match="don't fill one batch"):
                assert not Ranks(self.job, setting, clean.state, is_lossy=False).take(None)
            return False
        steps = rng.choice([1, 2, 4, 5, 7, 14])
        is_left = steps > 3 and rng.random() < 0.3
        if left is not None and (steps >= left or not (may_stop or is_left)):
            steps, is_left = None, False
        print(f"  a pass of {steps} of {left} steps" + ", which is left" * is_left)
        expected = clean.take(steps)
        assert len(expected) == (steps or left), f"steps: {len(expected)}"
        for step in expected:
            rule.take(setting, step)
        self._follow(expected, ends_epoch=steps is None, is_left=is_left)
        if steps is None:
            rule.end_epoch(setting)
            rule.epoch += 1
        elif is_left:
            self._leave(clean)
        return steps is None or is_left

    def _leave(self, clean):
        """The next pass starts where this one would have ended, in the same epoch."""
        rule, setting = self.rule, self.setting
        if self.job.kind == "endless":
            rule.begin_line()
        else:
            for step in Ranks(self.job, setting, clean.state, is_lossy=False).take(None):
                rule.take(setting, step)
            rule.end_epoch(setting)
        if rule.steps_left(setting) == 0 or rule.has_empty_batch(setting):
            raise JobEndedError("too few items for a whole pass in this setting")
        # Until the next pass has begun, the state names the place that was left.
        [step] = clean.take(1)
        rule.take(setting, step)
        self._compare(self._taken_by_lossy([step], 1), [step])
        if rule.steps_left(setting) == 0:
            rule.end_epoch(setting)
            rule.epoch += 1
        for ranks in clean, self.lossy:
            state = ranks.state
            for loader in ranks.loaders:
                loader.load_state_dict(state)

    def _follow(self, expected, ends_epoch, is_left):
        """The troubled run comes to the same place, by another way."""
        rng = self.random
        if self.to_skip is not None and self.random.random() < 0.3 and expected and not is_left:
            self.to_skip += len(expected)
            return
        self._skip_what_is_owed()
        if len(expected) > 1 and not is_left and rng.random() < 0.6:
            stop = rng.randrange(1, len(expected))
            if rng.random() < 0.4:
                self.to_skip = stop
                self._skip_what_is_owed()
            else:
                print(f"  a resume after {stop}")
                self._compare(self._taken_by_lossy(expected[:stop], stop), expected[:stop])
                self.lossy = Ranks(self.job, self.setting, self.lossy.state, is_lossy=True)
            expected = expected[stop:]
        if len(expected) > 1 and rng.random() < 0.4:
            self._look(expected)
        steps = None if ends_epoch else len(expected)
        self._compare(self._taken_by_lossy(expected, steps), expected)

    def _skip_what_is_owed(self):
        if self.to_skip:
            print(f"  skip({self.to_skip})")
            for loader in self.lossy.loaders:
                loader.skip(self.to_skip)
            self.to_skip = 0

    def _look(self, expected):
        rank = self.random.randrange(self.setting.ranks)
        for _ in range(self.random.choice([1, 2] if self.setting.workers else [1, 2, 8])):
            steps = min(self.random.randint(1, 3), len(expected) - 1)
            own = [step[rank : rank + 1] for step in expected[:steps]]
            if self._has_too_many_drops(own):
                return
            print(f"  rank {rank} looks at {steps}")
            look = [(items_of(batch),) for batch in islice(self.lossy.loaders[rank], steps)]
            self._compare(look, own)

    def _taken_by_lossy(self, expected, steps):
        if self._has_too_many_drops(expected):
            with pytest.raises(ValueError, match=r"over 1%.*select"):
                self.lossy.take(steps)
            raise JobEndedError("a map has filled over 1% of an epoch")
        taken = self.lossy.take(steps)
        self.lost_rows += sum(self._lost_by_rank(expected))
        if steps is None and self.job.kind == "passes":
            repeats = sum(loader.stats()["repeats"] for loader in self.lossy.loaders)
            due = 0 if self.job.is_masked else sum(self._lost_by_rank(expected))
            assert repeats == due, f"stats: {repeats} repeats for {due} lost rows"
        return taken

    def _lost_by_rank(self, steps):
        return [
            sum(item in self.job.lost for batch in batches for item in batch)
            for batches in zip(*steps, strict=True)
        ]

    def _has_too_many_drops(self, steps):
        job, setting = self.job, self.setting
        if job.loss != "none" or job.is_masked:
            return False
        rows = Rule(job).items_left(setting)
        if rows is None:  # a pass stands for the epoch, until more than one has been taken
            whole = sum(len(source.items) for source in job.present(setting)) // setting.ranks
            return any(
                max(self._lost_by_rank(steps[:n])) > max(whole, n * setting.batch) / 100
                for n in range(1, len(steps) + 1)
            )
        return max(self._lost_by_rank(steps), default=0) > rows / setting.ranks / 100

    def _compare(self, taken, expected):
        """A lost item's row is masked, or else holds an item that can be delivered."""
        job = self.job
        sound = {item for source in job.present(self.setting) for item in source.items} - job.lost
        assert len(taken) == len(expected), f"trouble: {len(taken)} steps, not {len(expected)}"
        for step, clean_step in zip(taken, expected, strict=True):
            for batch, clean in zip(step, clean_step, strict=True):
                if job.is_masked:
                    due = [item for item in clean if item not in job.lost]
                else:
                    pairs = zip(batch, clean, strict=True)
                    due = [new if old in job.lost and new in sound else old for new, old in pairs]
                assert batch == due and sound.issuperset(batch), f"trouble: {batch} for {clean}"
