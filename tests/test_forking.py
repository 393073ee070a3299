"""A worker that is forked while a thread of ours is busy inherits no lock."""

import gc
import importlib
import multiprocessing
import os
import threading

from torch.utils.data import DataLoader

import wds_tfrec as wt
from wds_tfrec.forking import cached_property


def ends_in_a_fork(busy, has_begun, work):
    thread = threading.Thread(target=busy, name="wds_tfrec_1")
    thread.start()
    assert has_begun.wait(30)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode == 0


def test_a_property_can_be_computed_while_another_thread_was_at_it():
    has_begun, may_end = threading.Event(), threading.Event()

    class Shards:
        def __init__(self, count):
            self._count = count

        @cached_property
        def total(self):
            return self._count()

    slow, quick = Shards(lambda: has_begun.set() or may_end.wait(60)), Shards(object)
    assert ends_in_a_fork(lambda: slow.total, has_begun, lambda: quick.total)
    may_end.set()
    assert quick.total is quick.total


HAS_BEGUN = threading.Event()


def test_a_module_can_be_imported_while_another_thread_was_at_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    program = f"import time, {__name__} as test; test.HAS_BEGUN.set(); time.sleep(0.5); DONE = 1"
    (tmp_path / "slow_decoder.py").write_text(program)

    def use():
        assert importlib.import_module("slow_decoder").DONE

    assert ends_in_a_fork(use, HAS_BEGUN, use)


def test_a_worker_does_not_free_what_its_parent_has_dropped(tmp_path):
    class Dropped:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            freed_in.append(os.getpid())

    def count_freed(sample):
        gc.collect()
        return len(freed_in)

    with wt.TFRecordWriter(tmp_path / "shard") as writer:
        writer.write({"id": 0})
    dataset, freed_in = wt.TFRecordDataset(tmp_path / "shard").map(count_freed), []
    gc.disable()
    try:
        Dropped()
        assert list(DataLoader(dataset, batch_size=None, num_workers=1)) == [0]
    finally:
        gc.enable()
    gc.collect()
    assert freed_in == [os.getpid()]
