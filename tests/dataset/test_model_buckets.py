"""Random bucketed chains, through random resizes.

Each job runs twice. Its clean run is held against the rule of docs/buckets.md, step by step. Its
troubled run loses samples, skips steps and is stopped, and must give the same rows.

WDS_TFREC_MODEL_SEEDS=20000 runs more of them, and `-k "[123]"` one. A failure prints its chain.
"""

import os
import random
from bisect import bisect_left
from collections import Counter
from itertools import islice, pairwise
from typing import NamedTuple

import pytest
import webdataset as wds
from bucket_data import FEATURES, values
from model_jobs import enter_small_shards, shorten_reading
from shards import through_json

import wds_tfrec as wt

SEEDS = range(int(os.environ.get("WDS_TFREC_MODEL_SEEDS", "48")))
LEGS = 5
LIMITS = [3, 6, 7, 20]
SPANS = [(1, 4), (4, 7), (7, 8), (8, 21), (21, 30)]  # of the lengths in each bucket, and beyond

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Setting(NamedTuple):
    ranks: int
    workers: int
    sizes: list[int]


def halves(sample):
    for half in range(2):
        number, length = 2 * int(sample["id"]) + half, int(sample["n"]) // (half + 1)
        yield {"id": number, "n": length, "x": values(number, length)}


class Job:
    def __init__(self, seed, folder):
        self.draws = draw = random.Random(seed)
        self.folder, self.has_workers = folder, seed % 6 == 0
        self.compression = draw.choice([None, None, "gzip"])
        self.head = draw.choice(["", "", "", "function", "select", "flat_map", "slice", "fold"])
        self.key = draw.choice(["n", "x"])
        self.shuffle = draw.choice([None, "before", "after", "after"])
        self.buffer = draw.choice([2, 15, 1000])
        self.tail = draw.choice([{}, {"pad": True}, {"partial": False}])
        self.kind = draw.choice(["pass", "pass", "twice", "endless", "short"])
        self.steps = draw.choice([1, 7, 40]) if self.kind == "short" else 0
        if self.steps and "pad" in self.tail:  # which is an evaluation, with masked steps
            self.steps = 0
            self.kind = "pass"
        self.pads = draw.choice(["limits", "limits", "longest"])
        self.is_slow = draw.random() < 0.3
        self._write(draw)

    def __str__(self):
        return str({k: v for k, v in vars(self).items() if k not in ("lengths", "stored")})

    def _write(self, draw):
        weights = draw.choice([(5, 3, 0, 1, 0), (30, 30, 1, 0, 3), (1, 1, 1, 1, 1)])
        count = draw.choice([3, 60, 250])
        self.stored = [draw.choice(range(*span)) for span in draw.choices(SPANS, weights, k=count)]
        if draw.random() < 0.25:
            self.stored.sort()
        cuts = [0, *sorted(draw.choices(range(count + 1), k=draw.choice([0, 3]))), count]
        for shard, span in enumerate(pairwise(cuts)):
            path = self.folder / f"part-{shard}"
            with wt.TFRecordWriter(path, compression=self.compression) as writer:
                for number in range(*span):
                    length = self.stored[number]
                    writer.write({"id": number, "n": length, "x": values(number, length)})
        made = {
            int(sample["id"]): int(sample["n"]) for sample in self._samples(rank=0, world_size=1)
        }
        self.lengths = {number: n for number, n in made.items() if n <= LIMITS[-1]}
        self.too_long = len(made) - len(self.lengths)

    def _samples(self, **place):
        dataset = wt.TFRecordDataset(f"{self.folder}/part-*", features=FEATURES, **place)
        if self.head == "slice":
            return dataset.slice(1, 200)
        if self.head == "fold":
            return dataset.fold(1, of=3)[0]
        if self.head == "select":
            return dataset.select(lambda sample: sample["id"] % 5 != 1)
        return dataset.flat_map(halves) if self.head == "flat_map" else dataset

    def setting(self):
        draw = self.draws
        workers = draw.choice([0, 2, 3]) if self.has_workers else 0
        sizes = [draw.choice([1, 2, 3, 8]) for _ in LIMITS]
        return Setting(draw.choice([1, 2] if workers else [1, 2, 3, 5]), workers, sizes)

    def loaders(self, setting, state, lost=None):
        loaders = [self._loader(rank, setting, lost) for rank in range(setting.ranks)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        return loaders

    def _loader(self, rank, setting, lost):
        dataset = self._samples(rank=rank, world_size=setting.ranks)
        dataset = dataset.shuffle(self.buffer) if self.shuffle == "before" else dataset
        length = (lambda sample: len(sample["x"])) if self.head == "function" else self.key
        counts = self.folder / "counts" if self.head in ("function", "select", "flat_map") else None
        dataset = dataset.bucketed(length, LIMITS, overflow="drop", counts=counts)
        if self.is_slow:

            def fail(sample):
                return 1 / 0 if sample["id"] == lost else sample

            dataset = dataset.map(fail, wds.ignore_and_continue)
        dataset = dataset.shuffle(self.buffer) if self.shuffle == "after" else dataset
        dataset = dataset.pad_to({"x": LIMITS if self.pads == "limits" else "longest"})
        if self.kind in ("twice", "endless"):
            dataset = dataset.repeat(2 if self.kind == "twice" else -1)
        dataset = dataset.batched(setting.sizes, **self.tail)
        dataset = dataset.with_epoch(self.steps) if self.steps else dataset
        return wt.Loader(dataset, num_workers=setting.workers)

    def bucket(self, number):
        return bisect_left(LIMITS, self.lengths[number])

    def ids(self, batch):
        """Of the real rows, once all values are seen to be right."""
        ids, width = batch["id"].tolist(), batch["x"].shape[1]
        [bucket] = set(map(self.bucket, ids))
        lengths = [self.lengths[number] for number in ids]
        assert width == (LIMITS[bucket] if self.pads == "limits" else max(lengths))
        assert batch["x/length"].tolist() == lengths
        due = [values(i, n) + [0] * (width - n) for i, n in zip(ids, lengths, strict=True)]
        assert batch["x"].tolist() == due
        mask = batch["__mask__"].tolist() if "pad" in self.tail else [True] * len(ids)
        return bucket, len(ids), [i for i, is_real in zip(ids, mask, strict=True) if is_real]


class Rule:
    """What must hold of the steps that a job takes, whatever its settings."""

    def __init__(self, job):
        self.job = job
        self.begin_line()

    def begin_line(self):
        self.passes = self.steps = 0
        self._begin_pass()

    def _begin_pass(self):
        self.left = [set() for _ in LIMITS]
        for number in self.job.lengths:
            self.left[self.job.bucket(number)].add(number)

    def _steps_of(self, counts, setting):
        sizes = [setting.ranks * size for size in setting.sizes]
        drops = "partial" in self.job.tail
        return sum(n // s if drops else -(-n // s) for n, s in zip(counts, sizes, strict=True))

    def steps_of_a_pass(self, setting):
        counts = Counter(map(self.job.bucket, self.job.lengths))
        return self._steps_of([counts[bucket] for bucket in range(len(LIMITS))], setting)

    def steps_left(self, setting):
        job = self.job
        if job.kind in ("short", "endless"):
            return job.steps - self.steps if job.steps else None
        later = (2 if job.kind == "twice" else 1) - self.passes - 1
        rest = self._steps_of(map(len, self.left), setting)
        return rest + later * self.steps_of_a_pass(setting) if later >= 0 else 0

    def take(self, setting, step):
        """A step has, for each rank, the bucket, the rows and the real ids."""
        self._end_spent_pass(setting)
        [bucket] = {bucket for bucket, _, _ in step}
        left, size, tail = self.left[bucket], setting.sizes[bucket], self.job.tail
        ids, full = [number for _, _, own in step for number in own], size * setting.ranks
        assert all(rows == size if tail else 0 < rows <= size for _, rows, _ in step)
        if not tail and len(left) < setting.ranks:  # the other ranks repeat one
            assert len(ids) == setting.ranks
            ids = ids[: len(left)]
        may_be_short = not tail and full < len(left) < full + setting.ranks
        assert len(ids) == min(full, len(left)) or may_be_short, f"rows: {step}"
        assert len(set(ids)) == len(ids) and set(ids) <= left, f"once: {step}"
        left -= set(ids)
        self.steps += 1
        self._end_spent_pass(setting)

    def _end_spent_pass(self, setting):
        if not self._steps_of(map(len, self.left), setting):
            self.passes += 1
            self._begin_pass()

    def end_epoch(self):
        self.steps = 0
        if self.job.kind != "short":
            self.begin_line()


def taken(job, loaders, steps, whole=False):
    """So many steps of the present epoch. If that is `whole`, it must then end."""
    each = [list(map(job.ids, loader if whole else islice(loader, steps))) for loader in loaders]
    assert [len(batches) for batches in each] == [steps] * len(loaders), "steps"
    return list(zip(*each, strict=True))


def state_of(loaders):
    states = [through_json(loader.state_dict()) for loader in loaders]
    assert all(state == states[0] for state in states)
    return states[0]


@pytest.mark.timeout(120)
@pytest.mark.parametrize("seed", SEEDS)
def test_each_step_is_of_one_bucket_and_no_sample_is_lost_or_repeated(seed, tmp_path, monkeypatch):
    shorten_reading(monkeypatch)
    enter_small_shards(monkeypatch)
    job = Job(seed, tmp_path)
    print(job)
    rule, state = Rule(job), None
    for _ in range(3 if job.has_workers else LEGS):
        setting = job.setting()
        print(setting)
        loaders = job.loaders(setting, state)
        if job.kind in ("short", "endless") and not rule.steps_of_a_pass(setting):
            with pytest.raises(ValueError, match="don't fill one batch"):
                next(iter(loaders[0]))
            continue
        if job.kind != "endless":
            length = job.steps or rule.steps_of_a_pass(setting) * (1 + (job.kind == "twice"))
            assert {len(loader) for loader in loaders} == {length}
        epochs = []
        for _ in range(0 if job.kind == "endless" else job.draws.choice([0, 0, 1, 3])):
            epochs.append(taken(job, loaders, rule.steps_left(setting), whole=True))
            for step in epochs[-1]:
                rule.take(setting, step)
            rule.end_epoch()
        left = rule.steps_left(setting)
        last = taken(job, loaders, job.draws.randrange(60 if left is None else left or 1))
        for step in last:
            rule.take(setting, step)
        after = state_of(loaders)
        if all(epochs):
            go_through_trouble(job, setting, state, [*epochs, last], after)
        state = after


def go_through_trouble(job, setting, state, epochs, after):
    """It skips to a random step, is stopped there, and then loses a sample."""
    steps = [step for epoch in epochs for step in epoch]
    skipped, loaders = job.draws.randint(0, len(steps)), job.loaders(setting, state)
    for loader in loaders:
        loader.skip(skipped)
    lost = job.draws.choice(list(job.lengths)) if job.is_slow and len(job.lengths) > 1 else None
    is_whole_bucket = (
        lost is not None and [*map(job.bucket, job.lengths)].count(job.bucket(lost)) == 1
    )
    loaders, found = job.loaders(setting, state_of(loaders), lost), []
    for number, epoch in enumerate(epochs, 1):
        if skipped < len(epoch):
            found += taken(job, loaders, len(epoch) - skipped, whole=number < len(epochs))
        skipped = max(skipped - len(epoch), 0)
    for step, due in zip(found, steps[len(steps) - len(found) :], strict=True):
        if is_whole_bucket and due[0][0] == job.bucket(lost):  # another one stands in for it
            assert len({(bucket, rows) for bucket, rows, _ in step}) == 1
            assert all(bool(ids) != ("pad" in job.tail) for _, _, ids in step)
            continue
        for (bucket, rows, ids), (*form, due_ids) in zip(step, due, strict=True):
            assert [bucket, rows] == form
            if "pad" in job.tail:
                assert ids == [number for number in due_ids if number != lost]
            else:
                assert all(
                    a == b != lost or a != b == lost for a, b in zip(ids, due_ids, strict=True)
                )
    assert state_of(loaders) == after
