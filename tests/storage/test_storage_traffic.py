"""The queue of requests: its order, its limits, stragglers, connections and forks."""

import asyncio
import datetime
import gc
import multiprocessing
import os
import random
import ssl
import threading
import time
import tracemalloc

import pytest
from processes import eventually
from servers import FAULTS, HttpServer

from wds_tfrec.storage import Storage, stragglers, traffic

SIZE = 3_000_000
CONTENT = random.Random(0).randbytes(SIZE)


@pytest.fixture
def no_duplicate_requests():
    """These tests are about them."""


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path).put({"a": CONTENT}) as server:
        yield server


@pytest.fixture(params=["http", "gs", "s3"])
def client(request, server):
    """The URL of the server's file, and a storage for each real client."""
    url, options = server.reached_by(request.param, "b/a")
    return url, Storage(storage_options=options, timeout=999)


def fetch_all(storage, url, starts, size=100):
    futures = [storage.fetch(url, start, start + size) for start in starts]
    for start, future in zip(starts, futures, strict=True):
        assert b"".join(future.result(60)) == CONTENT[start : start + size]


def start_of(request):
    return int(request.headers["Range"].removeprefix("bytes=").partition("-")[0])


def test_requests_go_in_their_order_and_a_cancelled_one_does_not(server, client, monkeypatch):
    monkeypatch.setattr(traffic.traffic(), "place", asyncio.Semaphore(1))
    url, storage = client
    server.script.append("stall")
    starts = random.Random(0).sample(range(SIZE), 30)
    futures = [storage.fetch(url, start, start + 1) for start in starts]
    eventually(lambda: server.log)
    assert futures[5].cancel() and futures[0].cancel()
    futures[-1].result(60)
    assert list(map(start_of, server.log)) == starts[:5] + starts[6:]


def test_the_queue_is_the_only_limit_and_connections_are_used_again(server, client):
    url, storage = client
    gate, limit = threading.Event(), traffic.MAX_REQUESTS
    server.routes["/b/a"] = lambda request: gate.wait(60) and None
    futures = [storage.fetch(url, start, start + 300_000) for start in range(limit + 50)]
    eventually(lambda: len(server.log) == limit)
    time.sleep(0.2)
    connections = set(server.connections)
    assert len(server.log) == len(connections) == limit
    gate.set()
    assert {sum(map(len, future.result(60))) for future in futures} == {300_000}
    assert len(server.connections - connections) <= len(server.log) - len(futures)  # duplicates


def test_a_range_is_freed_without_the_garbage_collector(client):
    url, storage = client
    fetch_all(storage, url, [0])
    gc.disable()
    tracemalloc.start()
    try:
        fetch_all(storage, url, range(5), SIZE)
        with storage.open(url) as stream:
            stream.read(9)
        del stream
        eventually(lambda: tracemalloc.get_traced_memory()[0] < SIZE / 3, 5)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_more_streams_than_connections_from_a_server_that_ignores_range(server, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_PARKED", 110)  # more than aiohttp's own limit
    server.ranges = False
    streams = [Storage().open(f"{server.url}/b/a", ahead=1 << 16) for _ in range(120)]
    assert {stream.read(9) for stream in streams} == {CONTENT[:9]}
    eventually(lambda: len(server.connections) <= 110)
    for stream in streams:
        with stream:
            stream.ahead = SIZE
            assert stream.read() == CONTENT[9:]


def test_a_straggler_is_asked_for_again(server, client):
    url, storage = client
    fetch_all(storage, url, range(stragglers.SAMPLE))
    server.script.append("stall")  # for ever, as far as this test goes
    straggler = storage.fetch(url, 999, 1001)
    eventually(lambda: not server.script)
    connections = set(server.connections)
    fetch_all(storage, url, range(5))
    assert b"".join(straggler.result(60)) == CONTENT[999:1001]
    assert list(map(start_of, server.log)).count(999) == 2
    eventually(lambda: connections - server.connections)


def test_duplicates_are_few(server):
    url, storage = f"{server.url}/b/a", Storage(timeout=999)
    fetch_all(storage, url, range(stragglers.SAMPLE))
    server.log.clear()
    server.routes["/b/a"] = lambda request: time.sleep(1.5 * (start_of(request) >= 1000))
    fetch_all(storage, url, [*range(1000, 1030), 0])
    assert 31 < len(server.log) <= 31 + stragglers.MAX_SAVED_DUPLICATES + 2


@pytest.mark.parametrize("trouble", ["slow for all", "throttling"])
def test_a_server_in_trouble_gets_no_duplicates(server, trouble):
    url, storage = f"{server.url}/b/a", Storage(timeout=2)
    for start in range(stragglers.SAMPLE):
        fetch_all(storage, url, [start])
    server.log.clear()
    if trouble == "throttling":
        server.script.append(503)
        fetch_all(storage, url, [0])
    slow_from = 1000 * (trouble == "throttling")
    server.routes["/b/a"] = lambda request: time.sleep(0.7 * (start_of(request) >= slow_from))
    fetch_all(storage, url, [*range(1000, 1010), 1])
    assert len(server.log) == 11 + 2 * (trouble == "throttling")


@pytest.mark.parametrize("is_cached", [False, True])
def test_forking_while_requests_are_under_way(server, client, tmp_path, is_cached):
    url = client[0]
    options = server.reached_by(url.partition(":")[0], "b/a")[1]
    cache = tmp_path / "cache" if is_cached else None
    storage = Storage(storage_options=options, cache_dir=cache, timeout=999).held_to({})
    server.delay, is_over = 0.01, threading.Event()
    stream = storage.open(url, ahead=100_000)
    stream.read(9)

    def keep_busy():
        while not is_over.is_set():
            fetch_all(storage, url, random.sample(range(SIZE), 20), 50_000)
            storage.forget(url)
        finished.append(True)

    def worker():
        stream.close()
        fetch_all(storage, url, range(0, SIZE, 500_000), 300_000)
        os._exit(0)

    finished = []
    (busy := threading.Thread(target=keep_busy, daemon=True)).start()
    workers = [multiprocessing.get_context("fork").Process(target=worker) for _ in range(3)]
    try:
        for each in workers:
            time.sleep(0.03)
            each.start()
        eventually(lambda: [each.exitcode for each in workers] == [0] * 3)
    finally:
        is_over.set()
        for each in workers:
            each.kill()
    busy.join(60)
    assert finished and stream.read() == CONTENT[9:]


def test_ranges_over_tls(tmp_path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    valid = datetime.datetime(2000, 1, 1), datetime.datetime(2999, 1, 1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (path := tmp_path / "certificate").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        + made.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    served, trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    served.load_cert_chain(path)
    trusted.load_verify_locations(path)
    trusted.check_hostname = False
    server = HttpServer(tmp_path).put({"a": CONTENT})
    server._server.socket = served.wrap_socket(server._server.socket, server_side=True)
    storage = Storage(storage_options={"ssl": trusted}, timeout=0.5, retries=30)
    url = server.url.replace("http", "https") + "/b/a"
    with server:
        server.script.extend(FAULTS * 2)
        fetch_all(storage, url, range(0, SIZE, 300_000), 1_000_000)
        connections = set(server.connections)
        for start in range(5):
            fetch_all(storage, url, [start], 2_000_000)
        assert server.connections <= connections
