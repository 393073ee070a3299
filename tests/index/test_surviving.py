"""A count keeps what it has finished, stops when it is told to, and leaves nothing behind."""

import cProfile
import multiprocessing
import os
import pstats
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from servers import HttpServer
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.index.cache import Cache

FORK = multiprocessing.get_context("fork")
SHARDS, EACH = 6, 10


class Filter:
    """Logs its calls, and waits in the shards from `first_held` on, until it is released."""

    def __init__(self, folder, first_held=SHARDS):
        self.log, self.released, self.first_held = folder / "log", folder / "released", first_held
        self.log.touch()

    def __call__(self, sample):
        with self.log.open("a") as file:
            print(os.getpid(), shard := int(sample["id"]) // EACH, file=file)
        while shard >= self.first_held and not self.released.exists():
            time.sleep(0.01)
        return True

    def calls(self):
        """The process and the shard of each."""
        return [tuple(map(int, line.split())) for line in self.log.read_text().splitlines()]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def started(function, *arguments):
    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        function(*arguments)

    (process := FORK.Process(target=run)).start()
    return process


@pytest.fixture
def data(tmp_path):
    return wt.TFRecordDataset(write_shards(tmp_path / "d", [EACH] * SHARDS), features=ID)


@pytest.fixture
def in_processes(monkeypatch):
    monkeypatch.setattr("wds_tfrec.dataset.counting._WORTH_PROCESSES", 0)
    monkeypatch.setattr("wds_tfrec.dataset.counting.cores_of_a_rank", lambda: 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_count_leaves_no_process_and_keeps_its_shards(
    tmp_path, data, in_processes, monkeypatch, number
):
    keep, file = Filter(tmp_path, first_held=4), tmp_path / "out" / "counts"
    job = started(data.select(keep).counted, file)
    try:
        wait_for(lambda: {4, 5} <= {shard for _, shard in keep.calls()})
        os.kill(job.pid, number)
        wait_for(lambda: not any(map(is_running, {job.pid, *dict(keep.calls())})))
    finally:
        keep.released.touch()
        job.join()
    keep.log.write_text("")
    monkeypatch.setenv("WDS_TFREC_CACHE", str(tmp_path / "another host"))
    assert len(data.select(keep).counted(file)) == SHARDS * EACH
    assert {shard for pid, shard in keep.calls() if pid != os.getpid()} == {4, 5}
    assert os.listdir(file.parent) == ["counts"]


def test_ranks_that_share_a_folder_split_the_work(tmp_path, data):
    keep = Filter(tmp_path, first_held=0)

    def rank(number):
        os.environ["WDS_TFREC_CACHE"] = str(tmp_path / f"host-{number}")
        assert len(data.select(keep).counted(tmp_path / "out" / "counts")) == SHARDS * EACH

    ranks = [started(rank, number) for number in range(3)]
    try:
        wait_for(lambda: len(keep.calls()) == 3)
        assert sorted(shard for _, shard in keep.calls()) == [0, 1, 2]
    finally:
        keep.released.touch()
        for each in ranks:
            each.join()
    assert [each.exitcode for each in ranks] == [0] * 3
    assert os.listdir(tmp_path / "out") == ["counts"]


def test_an_error_keeps_the_shards_before_it(tmp_path, data):
    keep = Filter(tmp_path)
    items = data.select(lambda s: keep(s) and (s["id"] < 55 or keep.released.exists() or 1 / 0))
    with pytest.raises(ZeroDivisionError):
        items.counted(tmp_path / "counts")
    keep.released.touch()
    keep.log.write_text("")
    assert len(items.counted(tmp_path / "counts")) == SHARDS * EACH
    assert Counter(shard for _, shard in keep.calls()).keys() < set(range(SHARDS))


def test_shards_that_were_kept_for_a_function_since_changed_are_counted_again(tmp_path, data):
    lock = threading.Lock()  # which leaves both without a fingerprint
    with pytest.raises(ZeroDivisionError):
        data.select(lambda s: lock and (s["id"] < 55 or 1 / 0)).counted(tmp_path / "counts")
    even = data.select(lambda s: lock and s["id"] % 2 == 0).counted(tmp_path / "counts")
    assert flat(steps(even)) == list(range(0, SHARDS * EACH, 2))


class OddError(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} and {other}")


def fail_oddly(sample):
    raise OddError("this", "that")


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda sample: 1 / 0, ZeroDivisionError, "division"),
        (fail_oddly, RuntimeError, "OddError: this and that"),
        (lambda sample: os._exit(1), RuntimeError, "A process died"),
    ],
)
def test_what_fails_in_a_counting_process_is_raised(
    tmp_path, data, in_processes, function, kind, words
):
    with pytest.raises(kind, match=words):
        data.select(function).counted(tmp_path / "counts")
    assert not multiprocessing.active_children()


def test_ctrl_c_does_not_wait_for_a_long_shard_of_records(tmp_path):
    write_shards(tmp_path, [EACH] * 3)
    cache = Path(os.environ["WDS_TFREC_CACHE"])
    with HttpServer(tmp_path) as server:
        urls = [f"{server.url}/part-00{shard}.tfrecord" for shard in range(3)]
        endless = f"pipe:touch {tmp_path}/begun; sleep 600"
        job = started(lambda: len(wt.TFRecordDataset([endless, *urls], counts="scan")))
        try:
            wait_for(lambda: sum(bool(p.stat().st_size) for p in cache.glob("*/*/*")) == 3)
            wait_for((tmp_path / "begun").exists)
            os.kill(job.pid, signal.SIGINT)
            wait_for(lambda: not is_running(job.pid))
        finally:
            job.kill()
            job.join()
        server.log.clear()
        assert len(wt.TFRecordDataset(urls, counts="scan")) == 3 * EACH
        assert server.bytes_served < 10  # it only asks for their stamps


def test_a_file_that_cannot_be_written_fails_before_the_count(tmp_path, data):
    keep = Filter(tmp_path)
    (tmp_path / "folder").symlink_to(tmp_path / "not mounted")
    with pytest.raises(FileNotFoundError, match="folder/counts"):
        data.select(keep).counted(tmp_path / "folder" / "counts")
    assert not keep.calls()


def calls_of(function):
    with cProfile.Profile() as profile:
        function()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("what", ["shards", "sources"])
def test_the_work_is_linear(tmp_path, what):
    def count(name, shards):
        paths = write_shards(tmp_path / name, [3] * shards)
        if what == "shards":
            return calls_of(lambda: wt.TFRecordDataset(paths).select(bool).counted(f"{paths[0]}.c"))
        sources = [wt.TFRecordDataset(path, features=ID) for path in paths]
        return calls_of(lambda: next(iter(wt.mix(sources).shuffle(10).batched(1))))

    count("for the imports", 2)
    assert count("many", 320) < 9 * count("few", 40)


def test_no_damage_to_an_entry_of_the_cache_gives_another_value(tmp_path):
    entry, value = Cache(tmp_path).entry("shard", "stamp"), [1234, "none", [0, 56]]
    entry.write(value)
    sound = Path(entry.path).read_bytes()
    assert entry.read() == value and Cache(tmp_path).entry("shard", "other").read() is None
    for at in range(len(sound)):
        flips = [sound[:at] + bytes([sound[at] ^ 1 << bit]) + sound[at + 1 :] for bit in range(8)]
        for content in sound[:at], sound[:at] + sound[at + 1 :], *flips:
            Path(entry.path).write_bytes(content)
            assert entry.read() is None
