"""Numbers that a process shares with its workers."""

import copy
import multiprocessing

import pytest

from wds_tfrec.backends.shared_memory import SharedNumbers


def report(numbers, connection):
    while connection.recv():
        connection.send(numbers.get())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_running_worker_sees_a_change_and_a_copy_does_not(method):
    numbers, (ours, theirs) = SharedNumbers(1, 2), multiprocessing.Pipe()
    worker = multiprocessing.get_context(method).Process(
        target=report, args=(numbers, theirs), daemon=True
    )
    worker.start()
    twin = copy.deepcopy(numbers)
    for expected in [1, 2], [3, 1 << 40]:
        ours.send(True)
        assert ours.poll(100) and ours.recv() == numbers.get() == expected
        numbers.set(3, 1 << 40)
    ours.send(False)
    worker.join()
    assert twin.get() == [1, 2]
