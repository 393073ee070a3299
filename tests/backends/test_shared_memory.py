"""Numbers that a process shares with its workers."""

import copy
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import context

import pytest

from wds_tfrec.backends import shared_memory, shared_versions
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


@pytest.mark.parametrize(
    ("module", "make", "memory_in"),
    [
        (shared_memory, lambda: shared_memory.SharedNumbers(1, 2), lambda reduced: reduced[2]),
        (shared_versions, shared_versions._Table, lambda reduced: reduced[1][0]),
    ],
)
def test_threads_that_spawn_at_once_hand_out_the_same_memory(monkeypatch, module, make, memory_in):
    meeting, shared_bytes, shared = threading.Barrier(2, timeout=60), module.shared_bytes, make()

    def together(size):
        meeting.wait()
        return shared_bytes(size)

    def handed_out(turn):
        memory = memory_in(shared.__reduce__())
        meeting.wait()
        return memory

    monkeypatch.setattr(module, "shared_bytes", together)
    monkeypatch.setattr(context, "get_spawning_popen", object)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(handed_out, range(2))
    assert first is second is memory_in(shared.__reduce__())
