"""Ranges as futures, and views that hold shards to one version."""

import gzip
import os
import pickle
import random
import threading

import pytest
from processes import eventually
from servers import FAULTS, HttpServer

from wds_tfrec.errors import StaleError
from wds_tfrec.storage import RangesUnsupportedError, Storage, resumed_streams

SIZE = 300_000
CONTENT = random.Random(0).randbytes(SIZE)


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path).put({"a": CONTENT, "empty": b""}) as server:
        yield server


@pytest.fixture(params=["http", "gs", "s3"])
def client(request, server):
    return server.reached_by(request.param, "b/a")


@pytest.fixture(params=[False, True], ids=["uncached", "cached"])
def cache(request, tmp_path):
    return tmp_path / "cache" if request.param else None


def fetch(storage, url, start, stop):
    return b"".join(storage.fetch(url, start, stop).result(30))


def read(storage, url, start, stop):
    with storage.open(url, start, stop=stop) as stream:
        return stream.read(stop - start)


def test_any_ranges_at_once_through_faults(server, client, cache):
    url, options = client
    storage = Storage(storage_options=options, cache_dir=cache, timeout=0.5, retries=30)
    server.script.extend(FAULTS)
    generator = random.Random(0)
    spans = [sorted(generator.sample(range(SIZE + 50_000), 2)) for _ in range(30)]
    spans += [(0, SIZE), (7, 7), (SIZE, SIZE + 1), (2 * SIZE, 3 * SIZE), (0, 1 << 62)]
    for _ in range(2):  # with a cache, the second time is from a whole copy
        futures = [storage.fetch(url, start, stop) for start, stop in spans]
        for future, (start, stop) in zip(futures, spans, strict=True):
            assert b"".join(future.result(30)) == CONTENT[start:stop]
    assert fetch(storage, url.replace("b/a", "b/empty"), 5, 9) == b""


def test_errors_are_set_on_the_future(server, cache):
    storage = Storage(cache_dir=cache)
    assert isinstance(storage.fetch(f"{server.url}/x", 0, 9).exception(30), FileNotFoundError)
    assert "can't make a client" in str(storage.fetch("nonsense://a/b", 0, 9).exception(30))


@pytest.mark.parametrize("fault", ["stall", "stall_in_body"])
def test_cancelling_ends_the_request(server, client, fault):
    server.script.append(fault)
    future = Storage(storage_options=client[1], timeout=999).fetch(client[0], 0, SIZE)
    eventually(lambda: server.log)
    assert future.cancel()
    eventually(lambda: not server.connections)


@pytest.mark.parametrize("start", [0, 5000, 200_000])
@pytest.mark.parametrize("reason", ["ignored", "encoded"])
def test_an_object_without_ranges_is_refused_and_remembered(server, cache, reason, start):
    content = CONTENT[:1000] * 300
    server.put({"a": gzip.compress(content) if reason == "encoded" else content})
    server.ranges = reason != "ignored"
    server.headers = {"Content-Encoding": "gzip" if reason == "encoded" else None}
    storage, url = Storage(cache_dir=cache), f"{server.url}/b/a"
    for _ in range(2):
        server.log.clear()
        with pytest.raises(RangesUnsupportedError):
            fetch(storage, url, start, start + 9)
    assert not server.log
    with storage.open(url) as stream:
        assert stream.read() == content
    if cache:
        assert fetch(storage, url, start, start + 9) == content[start : start + 9]


@pytest.mark.parametrize("second", [fetch, read])
@pytest.mark.parametrize("first", [fetch, read])
@pytest.mark.parametrize(("etag", "size"), [("2", SIZE), ("1", SIZE + 1), ("1", 10), ("1", 0)])
def test_a_remote_shard_is_held_to_its_first_version(server, cache, first, second, etag, size):
    url, versions = f"{server.url}/b/a?secret=hunter2", {}
    server.headers = {"ETag": "1"}
    assert first(Storage(cache_dir=cache).held_to(versions), url, 0, 9) == CONTENT[:9]
    server.put({"a": bytes(size)}).headers = {"ETag": etag}
    worker = pickle.loads(pickle.dumps(Storage(cache_dir=cache).held_to(versions)))
    with pytest.raises(StaleError, match="b/a: the shard changed.*new name") as caught:
        second(worker, url, 9000, 9009)
    assert "hunter2" not in str(caught.value)
    assert second(worker.held_to({}), url, 0, 9) == bytes(min(size, 9))


@pytest.mark.parametrize("way", [fetch, read])
def test_a_copy_that_another_job_has_renewed_is_not_blended_in(server, tmp_path, way):
    url, view = f"{server.url}/b/a", Storage(cache_dir=tmp_path / "cache").held_to({})
    server.headers = {"ETag": "1"}
    assert [fetch(view, url, 0, SIZE), way(view, url, 0, 9)] == [CONTENT, CONTENT[:9]]
    server.put({"a": CONTENT[::-1]}).headers = {"ETag": "2"}
    assert fetch(Storage(cache_dir=tmp_path / "cache"), url, 0, SIZE) == CONTENT[::-1]
    with pytest.raises(StaleError):
        way(view, url, 9, 99)


def test_a_local_shard_is_held_to_its_first_version(tmp_path):
    (path := tmp_path / "a").write_bytes(b"abcdef")
    os.utime(path, ns=(5, 5))
    view = Storage().held_to({})
    assert view.local_version(str(path)) == (6, 5)
    with view.open(str(path)) as stream:
        assert (stream.size, stream.read(3)) == (6, b"abc")
        path.write_bytes(b"ABCDEF")
        with pytest.raises(StaleError, match="the shard changed"):
            stream.read(3)
    with pytest.raises(StaleError):
        view.open(str(path))
    assert view.local_version(str(path)) == (6, 5)


def test_a_named_pipe_is_not_held(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    view = Storage().held_to({})
    for content in (b"abc", b"defg"):
        threading.Thread(target=path.write_bytes, args=(content,), daemon=True).start()
        with view.open(str(path)) as stream:
            assert stream.read() == content


@pytest.mark.parametrize("place", ["local", "cached", "evicted"])
def test_open_files_are_bounded(server, tmp_path, monkeypatch, place):
    monkeypatch.setattr(resumed_streams, "MAX_OPEN_FILES", 5)
    url = f"{tmp_path if place == 'local' else server.url}/b/a"
    read(Storage(cache_dir=tmp_path / "cache"), url, 0, SIZE)
    view, before = Storage(cache_dir=tmp_path / "cache").held_to({}), len(os.listdir("/dev/fd"))
    streams = [view.open(url, start) for start in range(50)]
    heads = [stream.read(10) for stream in streams]
    assert len(os.listdir("/dev/fd")) <= before + 5
    assert [stream.seek(5, os.SEEK_CUR) for stream in streams] == list(range(15, 65))
    if place == "evicted":
        view.forget(url)
    for start, stream in enumerate(streams):
        with stream:
            assert heads[start] == CONTENT[start : start + 10]
            assert (stream.read(), stream.size) == (CONTENT[start + 15 :], SIZE)


def test_the_ends_of_a_shard(server, client, tmp_path):
    storage = Storage(storage_options=client[1], cache_dir=tmp_path / "cache")
    for url in (client[0], f"{tmp_path}/b/a"):
        assert storage.ends(url, 9) == (SIZE, CONTENT[:9], CONTENT[-9:])
        assert storage.ends(url, SIZE + 1) == (SIZE, CONTENT, CONTENT)
    assert (len(server.log), (tmp_path / "cache").exists()) == (3, False)
    server.script.extend([503] * 9)
    with pytest.raises(OSError, match="gave up"):
        Storage(storage_options=client[1]).ends(client[0], 9)
    assert len(server.script) == 7


def test_what_serves_ranges_and_has_ends(server, tmp_path):
    def answers(url):
        return Storage().serves_ranges(url), Storage().ends(url, 9) is not None

    os.mkfifo(tmp_path / "fifo")
    url = f"{server.url}/b/a"
    assert {*map(answers, [url, f"{server.url}/b/empty", f"{tmp_path}/b/a"])} == {(True, True)}
    assert answers("pipe:false") == answers(f"{tmp_path}/fifo") == (False, False)
    server.headers = {"Content-Encoding": "gzip"}
    assert answers(url) == (False, False)
    server.headers, server.ranges = {}, False
    assert answers(url) == (False, False)
