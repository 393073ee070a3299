"""A worker that is forked while a thread of ours is busy inherits no lock."""

import importlib
import multiprocessing
import threading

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
