"""A cache that is filled by reads of parts of shards."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import pickle
import random
import shutil
import signal

import pytest
from servers import HttpServer

from wds_tfrec.storage import Storage, pieces

SIZE = 1_000_003
SHARDS = {name: random.Random(name).randbytes(SIZE) for name in "abcdefgh"}


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path).put(SHARDS) as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def read(storage, url, start, stop):
    content = b""
    with storage.open(url, start, stop=stop) as stream:
        while len(content) < stop - start and (more := stream.read(stop - start - len(content))):
            content += more
    return content


def runs_of_epoch(epoch):
    """Each byte once, in shuffled runs of about 100 KB."""
    generator, runs = random.Random(epoch), []
    for name in SHARDS:
        cuts = [0, *sorted(generator.sample(range(1, SIZE), 9)), SIZE]
        runs += [(name, start, stop) for start, stop in itertools.pairwise(cuts)]
    generator.shuffle(runs)
    return runs


def check_runs(storage, server, runs):
    for name, start, stop in runs:
        assert read(storage, f"{server.url}/b/{name}", start, stop) == SHARDS[name][start:stop]


def fetched_share(server, action):
    server.log.clear()
    action()
    return server.bytes_served / (SIZE * len(SHARDS))


def in_processes(function, arguments):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=function, args=(argument,)) for argument in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def files(cache):
    return list(cache.rglob("*.*"))  # not the notes


def held_bytes(cache):
    sizes = [path.stat() for path in files(cache)]
    return sum(min(each.st_size, each.st_blocks * 512) for each in sizes)


def test_32_processes_fill_it_in_one_epoch(server, cache):
    storage = Storage(cache_dir=cache)
    storage.preload(server.url)

    def epoch(number):
        shares = [runs_of_epoch(number)[consumer::32] for consumer in range(32)]
        assert in_processes(lambda runs: check_runs(storage, server, runs), shares) == [0] * 32

    assert fetched_share(server, lambda: epoch(0)) < 1.05
    assert sorted(path.read_bytes() for path in files(cache)) == sorted(SHARDS.values())
    assert fetched_share(server, lambda: epoch(1)) == 0


@pytest.mark.parametrize("scheme", ["http", "gs", "s3"])
def test_only_gaps_are_fetched(server, cache, scheme):
    url, options = server.reached_by(scheme, "b/a")
    storage = Storage(cache_dir=cache, storage_options=options)
    for start, stop, requests in [
        (5000, 9000, [(4096, 8192)]),
        (6000, 12_000, []),
        (100, 20_000, [(0, 4096), (12_288, 8192)]),
        (SIZE - 1, SIZE + 9, [(999_424, 579)]),
        (0, SIZE, [(20_480, 978_944)]),
        (7, 99, []),
    ]:
        server.log.clear()
        assert read(storage, url, start, stop) == SHARDS["a"][start:stop]
        assert [(request.start, request.sent) for request in server.log] == requests


@pytest.mark.parametrize("ranges", [True, False])
def test_long_reads_over_scattered_pieces(server, cache, ranges):
    content, generator = SHARDS["a"] * 9, random.Random(0)
    (server.folder / "long").write_bytes(content)
    server.ranges, storage, url = ranges, Storage(cache_dir=cache), f"{server.url}/long"
    for start in generator.sample(range(len(content)), 9):
        assert read(storage, url, start, start + 99_999) == content[start : start + 99_999]
    server.log.clear()
    with storage.open(url, 5) as stream:
        assert stream.read() == content[5:]
    assert [path.read_bytes() for path in cache.glob("*.shard")] == [content]
    assert ranges or len(server.log) == 1


@pytest.mark.parametrize("size", [SIZE, SIZE + 9000, 300_000, 50_000, 0])
@pytest.mark.parametrize("span", [(0, 9000), (0, 600_000), (450_000, 460_000), (0, 2 * SIZE)])
def test_pieces_of_a_replaced_object_are_never_used(server, cache, size, span):
    storage, url = Storage(cache_dir=cache), f"{server.url}/b/a"
    check_runs(storage, server, [("a", 0, 100_000), ("a", 400_000, 500_000)])
    new = (SHARDS["b"] * 2)[:size]
    (server.folder / "new").write_bytes(new)
    (server.folder / "new").replace(server.folder / "b" / "a")
    storage = Storage(cache_dir=cache)
    assert read(storage, url, *span) == new[slice(*span)]
    assert read(storage, url, 0, 2 * SIZE) == new
    assert [path.read_bytes() for path in files(cache)] == [new]


def test_a_stream_that_began_in_the_cache_notices_a_new_version(server, cache):
    storage, url = Storage(cache_dir=cache), f"{server.url}/b/a"
    read(storage, url, 0, 8192)
    with storage.open(url, 0, stop=8192) as stream:
        assert stream.read(8192) == SHARDS["a"][:8192]
        (server.folder / "b" / "b").replace(server.folder / "b" / "a")
        assert read(storage, url, 8192, SIZE) == SHARDS["b"][8192:]
        with pytest.raises(OSError, match="changed"):
            stream.read()


def test_forgetting_removes_the_pieces(server, cache):
    storage = Storage(cache_dir=cache)
    check_runs(storage, server, [("a", 0, 9000)])
    assert [path.suffix for path in files(cache)] == [".pieces"]
    storage.forget(f"{server.url}/b/a")
    assert not files(cache)


def test_a_cache_of_half_the_size_keeps_its_half(server, cache):
    storage = Storage(cache_dir=cache, cache_size=4.1 * SIZE)
    for run in runs_of_epoch(0):
        check_runs(storage, server, [run])
        assert held_bytes(cache) <= 4.1 * SIZE
    assert 0.5 <= fetched_share(server, lambda: check_runs(storage, server, runs_of_epoch(1))) < 0.6


def test_a_partial_copy_is_charged_with_the_bytes_that_it_holds(server, cache):
    storage = Storage(cache_dir=cache, cache_size=0.99 * SIZE)
    runs = [(name, 300_000, 400_000) for name in SHARDS]
    check_runs(storage, server, runs)
    assert fetched_share(server, lambda: check_runs(storage, server, runs)) == 0
    check_runs(storage, server, [(name, 500_000, 600_000) for name in SHARDS])
    assert 0.9 * SIZE < held_bytes(cache) <= 0.99 * SIZE


@pytest.mark.parametrize("stop", [500_000, SIZE], ids=["pieces", "whole"])
def test_a_dataset_asks_once_whether_what_is_held_is_current(server, cache, stop):
    url = f"{server.url}/b/a"
    Storage(cache_dir=cache).fetch(url, 0, stop).result()
    server.log.clear()
    storage = Storage(cache_dir=cache)
    for worker in [pickle.loads(pickle.dumps(storage)).held_to({}) for _ in range(3)]:
        futures = [worker.fetch(url, start, start + 9000) for start in range(20)]
        assert read(worker, url, 7, 400_000) == SHARDS["a"][7:400_000]
        for start, future in enumerate(futures):
            assert b"".join(future.result()) == SHARDS["a"][start : start + 9000]
    assert [request.sent for request in server.log] == [1]


@pytest.mark.parametrize("stop", [10, 9000], ids=["pieces", "whole"])
@pytest.mark.parametrize("room", [0.5, 9], ids=["full", "roomy"])
def test_the_work_of_a_limit_is_linear_in_the_shards(server, cache, monkeypatch, stop, room):
    def listed(folder):
        names = list_folder(folder)
        seen.extend(names)
        return names

    seen, list_folder, shards = [], os.listdir, 200
    monkeypatch.setattr(os, "listdir", listed)
    server.put({"a": bytes(9000)})
    storage = Storage(cache_dir=cache, cache_size=room * shards * 9000)
    for number in range(shards):
        storage.fetch(f"{server.url}/b/a?shard={number}", 0, stop).result()
    assert len(seen) < 40 * shards  # a listing for each shard would be twice that, or more
    assert 0.2 * shards < len(files(cache)) and held_bytes(cache) <= room * shards * 9000


def test_runs_displace_the_copies_of_an_earlier_job(server, cache):
    for name in "ab":
        storage = Storage(cache_dir=cache, cache_size=1.5 * SIZE)
        check_runs(storage, server, [(name, 9000, SIZE), (name, 0, 9000)])
        [copy] = files(cache)
        assert copy.read_bytes() == SHARDS[name]
        os.utime(copy, (0, copy.stat().st_mtime - 1))  # file times are coarse


def test_processes_that_evict_and_empty_the_folder_get_the_right_bytes(server, cache):
    def work(seed):
        for place, run in enumerate(runs_of_epoch(seed)[:40]):
            check_runs(Storage(cache_dir=cache, cache_size=3.5 * SIZE), server, [run])
            if seed == 0 and place % 10 == 0:
                shutil.rmtree(cache, ignore_errors=True)

    assert in_processes(work, range(6)) == [0] * 6
    assert held_bytes(cache) <= 3.5 * SIZE
    check_runs(Storage(cache_dir=cache), server, runs_of_epoch(9))


def test_a_kill_at_any_step_leaves_a_sound_cache(server, cache):
    storage = Storage(cache_dir=cache)

    def die_at(last_step):
        steps = itertools.count()

        def fatal(function):
            def call(*arguments):
                if next(steps) == last_step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)

            return call

        os.fsync, os.replace, os.unlink = map(fatal, (os.fsync, os.replace, os.unlink))
        pieces.write_all = fatal(pieces.write_all)
        check_runs(storage, server, [("a", 50_000, 99_000), ("a", 0, 50_000)])

    os.truncate(server.folder / "b" / "a", 99_000)
    for step in itertools.count():
        shutil.rmtree(cache, ignore_errors=True)
        [status] = in_processes(die_at, [step])
        check_runs(storage, server, [("a", 60_000, 70_000), ("a", 0, 99_000)])
        assert [path.read_bytes()[:99_000] for path in files(cache)] == [SHARDS["a"][:99_000]]
        if status != -signal.SIGKILL:
            break
    assert (status, step > 10) == (0, True)


def test_bytes_that_did_not_reach_the_disk_are_not_marked(server, cache, monkeypatch):
    def full(descriptor):
        os.pwrite(descriptor, bytes(9000), 0)
        raise OSError(errno.ENOSPC, "No space left")

    storage = Storage(cache_dir=cache)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "fsync", full)
        check_runs(storage, server, [("a", 1, 9000)])
    check_runs(storage, server, [("a", 1, 9000)])


def test_a_disk_without_locks_still_gets_whole_copies(server, cache, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(UserWarning, match="No locks"):
        check_runs(Storage(cache_dir=cache), server, [("a", 0, SIZE)])
    assert [path.read_bytes() for path in files(cache)] == [SHARDS["a"]]
