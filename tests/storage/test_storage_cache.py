"""cache_dir= and cache_size=."""

import gzip
import hashlib
import multiprocessing
import os
import pickle
import random
import resource
import signal

import pytest
from servers import HttpServer, gcs_options, s3_options

from wds_tfrec.storage import Storage

CONTENT = random.Random(0).randbytes(300_000)


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path).put(dict.fromkeys("abcd", CONTENT)) as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def read(storage, url, offset=0):
    with storage.open(url, offset) as stream:
        return stream.read()


def files(cache):
    return sorted(path.suffix for path in cache.rglob("*.*"))


def in_processes(count, function):
    processes = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.parametrize("encoded", [False, True])
def test_the_second_read_makes_no_request(server, cache, encoded):
    if encoded:
        (server.folder / "b" / "a").write_bytes(gzip.compress(CONTENT))
        server.headers = {"Content-Encoding": "gzip"}
    storage, url = Storage(cache_dir=cache), f"{server.url}/b/a"
    with storage.open(url) as stream:  # a reader that knows its count never asks for the end
        content = b""
        while len(content) < len(CONTENT):
            content += stream.read(100_000)
    assert (content, read(storage, url), read(storage, url, 9)) == (CONTENT, CONTENT, CONTENT[9:])
    assert (len(server.log), files(cache)) == (1, [".shard"])


def test_a_part_is_never_published(server, cache):
    server.headers = {"ETag": None}  # so that only whole copies are made
    storage, url = Storage(cache_dir=cache, retries=0), f"{server.url}/b/a"
    with storage.open(url) as stream:
        stream.read(10)
    storage.open(url).read(10)
    with pytest.warns(UserWarning, match="no ETag or Last-Modified"):
        assert read(storage, url, 1) == CONTENT[1:]
    server.script.append("short")
    for failing in (url, "pipe:printf abc; false"):
        with pytest.raises(OSError, match=r"gave up|exit status"):
            read(storage, failing)
    assert files(cache) == []
    assert (read(storage, url), files(cache)) == (CONTENT, [".shard"])


@pytest.mark.parametrize("source", ["command", "encoded"])
def test_a_source_that_cannot_seek_is_copied_from_an_offset_too(server, cache, source):
    url = f"pipe:cat {server.folder}/b/a"
    if source == "encoded":
        (server.folder / "b" / "a").write_bytes(gzip.compress(CONTENT))
        url, server.headers = f"{server.url}/b/a", {"Content-Encoding": "gzip"}
    assert read(Storage(cache_dir=cache), url, 200_000) == CONTENT[200_000:]
    assert [path.read_bytes() for path in cache.glob("*.shard")] == [CONTENT]


@pytest.mark.parametrize("kind", ["http", "beside a manifest", "gs", "s3", "pipe"])
def test_copies_of_the_first_release_are_read(server, cache, kind):
    url, options, location = {
        "http": (f"{server.url}/b/x", {}, f"('{server.url}/b/x?', ([], None))"),
        "beside a manifest": (f"{server.url}/b/x", {}, f"('{server.url}/b/./x?', ([], None))"),
        "gs": ("gs://b/x", gcs_options(server.url), f"('gs://b/x?', '{server.url}/storage/v1/')"),
        "s3": ("s3://b/x", s3_options(server.url), f"('s3://b/x?', '{server.url}')"),
        "pipe": ("pipe:false", {}, f"('pipe:false', '{os.getcwd()}')"),
    }[kind]
    cache.mkdir()
    (cache / f"{hashlib.sha256(location.encode()).hexdigest()}.shard").write_bytes(CONTENT)
    server.put({"x": CONTENT})
    assert read(Storage(cache_dir=cache, storage_options=options), url, 9) == CONTENT[9:]
    assert server.bytes_served < 20_000


@pytest.mark.parametrize("kind", ["http", "gs", "s3", "encoded"])
def test_a_copy_is_checked_once_for_a_dataset_and_a_stale_one_is_replaced(server, cache, kind):
    url, options = server.reached_by("http" if kind == "encoded" else kind, "b/a")
    for number in range(2):
        content = CONTENT[:150_000] + bytes([number]) + CONTENT[150_000:]
        server.put({"a": gzip.compress(content) if kind == "encoded" else content})
        server.headers = {"ETag": number, "Content-Encoding": "gzip" if kind == "encoded" else None}
        assert read(Storage(cache_dir=cache, storage_options=options), url) == content
        server.log.clear()
        storage = Storage(cache_dir=cache, storage_options=options)
        for worker in [pickle.loads(pickle.dumps(storage)) for _ in range(3)]:
            assert read(worker, url, 9) == content[9:]
        assert [request.sent for request in server.log] == [1]


@pytest.mark.parametrize("framing", ["length", "chunked"])
@pytest.mark.parametrize("new", [CONTENT + b"!", CONTENT[:-1], b"!" + CONTENT[1:]], ids=len)
def test_without_a_version_the_size_and_the_ends_tell(server, cache, new, framing):
    server.headers, server.framing = {"ETag": None}, framing
    for content in (CONTENT, new):
        server.put({"a": content})
        assert read(Storage(cache_dir=cache), f"{server.url}/b/a") == content
    server.log.clear()
    assert read(Storage(cache_dir=cache), f"{server.url}/b/a") == new
    assert server.bytes_served < 20_000


def test_a_source_that_is_out_of_reach_is_asked_once_and_its_copies_serve(server, cache):
    urls = [f"{server.url}/b/{name}" for name in "abc"]
    for url in urls:
        read(Storage(cache_dir=cache), url)
    server.log.clear()
    server.fault_rate, server.faults = 1, [503]
    storage = Storage(cache_dir=cache, retries=0)
    with pytest.warns(UserWarning, match="used unchecked"):
        assert [read(storage, url) for url in urls] == [CONTENT] * 3
    for ask in (storage.version, storage.serves_ranges):
        with pytest.raises(OSError, match="out of reach"):
            ask(urls[1])
    assert len(server.log) == 1


def test_commands_are_cached_and_local_files_and_manifests_are_not(server, cache, tmp_path):
    storage = Storage(cache_dir=cache)
    read(storage, f"{tmp_path}/b/a")
    storage.read_bytes(f"{server.url}/b/a", limit=len(CONTENT))
    assert files(cache) == []
    url = f"pipe:printf x >> {tmp_path}/runs; printf abc"
    assert [read(storage, url), read(storage, url)] == [b"abc", b"abc"]
    assert (tmp_path / "runs").read_text() == "x"


def test_the_key_keeps_the_query_but_not_its_signature(server, cache):
    signed = "?v=1&X-Amz-Date={0}&X-Amz-Signature={0}"
    for query, requests in [("?v=1", 1), ("?v=2", 2), (signed.format(1), 2), (signed.format(2), 2)]:
        read(Storage(cache_dir=cache), f"{server.url}/b/a{query}")
        assert server.bytes_served // len(CONTENT) == requests


@pytest.mark.parametrize(("url", "options"), [("gs://b/a", gcs_options), ("s3://b/a", s3_options)])
def test_the_key_holds_the_endpoint(server, cache, tmp_path, url, options):
    (tmp_path / "other" / "b").mkdir(parents=True)
    (tmp_path / "other" / "b" / "a").write_bytes(b"other")
    with HttpServer(tmp_path / "other") as other:
        for host, expected in [(server, CONTENT), (other, b"other")] * 2:
            storage = Storage(cache_dir=cache, storage_options=options(host.url))
            assert (read(storage, url), host.bytes_served // len(expected)) == (expected, 1)


def test_the_least_recently_used_copy_is_evicted(server, cache):
    cache.mkdir()
    (cache / "mine.txt").write_bytes(CONTENT)
    storage = Storage(cache_dir=cache, cache_size=2.5 * len(CONTENT))
    for name in "abacab":
        assert read(storage, f"{server.url}/b/{name}") == CONTENT
        for path in cache.glob("*.shard"):  # file times are too coarse to order quick reads
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [request.path[-1] for request in server.log] == list("abcb")
    assert files(cache) == [".shard", ".shard", ".txt"]
    assert len(os.listdir(cache / "notes")) == 2


def test_a_shard_larger_than_the_cache_is_only_streamed(server, cache):
    for url in (f"{server.url}/b/a", f"pipe:cat {server.folder}/b/a"):
        with pytest.warns(UserWarning, match="larger than cache_size"):
            assert read(Storage(cache_dir=cache, cache_size=100_000), url) == CONTENT
    assert files(cache) == []


def test_many_processes_fill_and_evict_at_once(server, cache):
    storage = Storage(cache_dir=cache, cache_size=2 * len(CONTENT))

    def work():
        for name in random.Random(os.getpid() % 6).choices("abcd", k=20):
            assert read(storage, f"{server.url}/b/{name}") == CONTENT

    assert in_processes(6, work) == [0] * 6
    assert set(files(cache)) == {".shard"}
    assert len(files(cache)) <= 2


def test_what_a_killed_process_left_is_swept_and_a_live_copy_is_not(server, cache):
    server.headers = {"ETag": None}
    storage = Storage(cache_dir=cache)

    def die():
        stream = storage.open(f"{server.url}/b/a")
        stream.read(10)
        os.kill(os.getpid(), signal.SIGKILL)

    with storage.open(f"{server.url}/b/b") as live:
        live.read(10)
        assert in_processes(1, die) == [-signal.SIGKILL]
        assert files(cache) == [".part", ".part"]
        assert read(storage, f"{server.url}/b/a") == CONTENT
        live.read()
    assert files(cache) == [".shard", ".shard"]


def test_a_disk_that_takes_no_more_only_warns(server, cache):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.warns(UserWarning, match="only streamed"):
            assert read(Storage(cache_dir=cache), f"{server.url}/b/a") == CONTENT

    assert in_processes(1, work) == [0]
    assert files(cache) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"cache_size": 5},
        {"cache_dir": "c", "cache_size": -1},
        {"cache_dir": "c", "cache_size": "1G"},
    ],
)
def test_wrong_settings(settings):
    with pytest.raises(ValueError, match="cache_size"):
        Storage(**settings)
