"""The executor that does jobs ahead."""

import random
import threading
import weakref
from concurrent.futures import Future
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from processes import eventually

from wds_tfrec.engine.executor import Executor, Job


@pytest.mark.parametrize("way", ["ahead", "one_ahead"])
def test_a_stream_that_is_left_early_keeps_nothing(way):
    made = []

    def noted():
        made.append(weakref.ref(block := np.zeros(4)))
        return block

    with closing(Executor(4, 2)) as executor:
        if way == "ahead":
            stream = executor.ahead((Job(noted, 1) for _ in range(100)), 100)
        else:
            stream = executor.one_ahead((noted() for _ in range(100)), lambda: True)
        next(stream), next(stream)
        eventually(lambda: len(made) > 2)
        stream.close()
        eventually(lambda: not any(each() is not None for each in made))


@pytest.mark.parametrize("threads", [1, 2, 16])
@pytest.mark.parametrize("early", [False, True])
def test_no_more_is_begun_than_fits_but_the_job_that_is_due_always_goes(threads, early):
    draws = random.Random(threads)
    sizes, begun = [draws.choice([1, 5, 30, 250]) for _ in range(300)], []

    def request(number):
        begun.append(number)
        return ()

    jobs = (Job(partial(int, n), size, partial(request, n)) for n, size in enumerate(sizes))
    with closing(Executor(threads, 2)) as executor:
        most_held = 0
        for number, result in enumerate(executor.ahead(jobs, 100, early)):
            assert result == number
            assert begun == list(range(len(begun)))
            held = sizes[number : len(begun)]
            assert len(held) == 1 or sum(held) <= 100
            most_held = max(most_held, len(held))
    assert number == 299
    assert (most_held > 1) == (early or threads > 1)


def test_no_thread_waits_for_a_request():
    """With the first requests unanswered, the one other thread still does the later job."""
    requests, was_done = [Future() for _ in range(3)], threading.Event()
    jobs = [Job(each.result, 1, partial(list, [each])) for each in requests]
    jobs.append(Job(was_done.set, 1))

    def answer():
        was_in_time = was_done.wait(20)
        for each in reversed(requests):
            each.set_result(was_in_time)

    threading.Thread(target=answer).start()
    with closing(Executor(2, 2)) as executor:
        assert list(executor.ahead(iter(jobs), 100, early=True)) == [True, True, True, None]


def test_leaving_cancels_the_requests():
    requests = [Future() for _ in range(5)]
    requests[0].set_result(0)
    jobs = (Job(each.result, 1, partial(list, [each])) for each in requests)
    with closing(Executor().ahead(jobs, 100, early=True)) as results:
        assert next(results) == 0
    assert [each.cancelled() for each in requests] == [False, True, True, True, True]


@pytest.mark.parametrize("threads", [1, 4])
def test_an_error_in_making_jobs_comes_after_the_results_before_it(threads):
    def jobs():
        yield from (Job(partial(int, n), 1) for n in range(5))
        raise KeyError("no more")

    found = []
    with closing(Executor(threads, 2)) as executor, pytest.raises(KeyError, match="no more"):
        found.extend(executor.ahead(jobs(), 100))
    assert found == list(range(5))


@pytest.mark.parametrize("threads", [2, 3])
def test_one_thread_rests_unless_the_work_is_urgent(threads):
    is_urgent = threading.Event()

    def threads_that_work(count):
        met = threading.Barrier(count)
        works = [lambda: met.wait(20) * 0 or threading.get_ident()] * (12 * count)
        return len(set(executor.together(works)))

    with closing(Executor(threads, 2, is_urgent)) as executor:
        assert threads_that_work(threads - 1) == threads - 1
        is_urgent.set()
        assert threads_that_work(threads) == threads
