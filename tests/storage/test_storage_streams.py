"""Read-ahead, and what a remote stream leaves behind."""

import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from servers import HttpServer

from wds_tfrec.storage import Storage, remote

CONTENT = random.Random(0).randbytes(1_000_003) * 25


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    with HttpServer(tmp_path) as server:
        yield server
    (tmp_path / "a").unlink()


def eventually(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never happened")


def test_open_starts_reading_and_no_byte_is_fetched_twice(server):
    with Storage().open(f"{server.url}/a") as stream:
        eventually(lambda: server.bytes_served == remote.FIRST_BYTES)
        content = bytearray()
        while chunk := stream.read(300_000):
            content += chunk
            assert server.bytes_served <= len(content) + remote.MAX_AHEAD_BYTES
    assert content == CONTENT
    assert server.bytes_served == len(CONTENT)


def test_a_short_read_at_an_offset_fetches_little(server):
    with Storage().open(f"{server.url}/a", 5_000_000) as stream:
        assert stream.read(1000) == CONTENT[5_000_000:5_001_000]
    assert [(r.start, r.sent) for r in server.log] == [(5_000_000, 128 << 10)]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_idle_stream_carries_on(server, ranges):
    server.ranges = ranges
    with Storage(timeout=0.3).open(f"{server.url}/a") as stream:
        start = stream.read(10)
        time.sleep(0.4)
        server.drop_connections()
        assert start + stream.read() == CONTENT


def test_close_from_another_thread_unblocks_a_read(server):
    server.script.append("stall")
    stream = Storage(timeout=999).open(f"{server.url}/a")
    threading.Timer(0.05, stream.close).start()
    with pytest.raises(OSError, match="closed"):
        stream.read(1)


@pytest.mark.parametrize("ending", ["close", "garbage"])
@pytest.mark.parametrize("state", ["stall", "stall_in_body", "range ignored"])
def test_connections_end_with_the_stream(server, ending, state):
    if state == "range ignored":
        server.ranges = False
    else:
        server.script.append(state)
    stream = Storage(timeout=999).open(f"{server.url}/a")
    eventually(lambda: server.log)
    if not server.ranges:
        stream.read(1)
    if ending == "close":
        stream.close()
    del stream
    eventually(lambda: not server.connections)


def test_open_streams_neither_delay_nor_disturb_the_exit(server):
    source = """if True:
        import sys, time
        from wds_tfrec.storage import Storage
        streams = [Storage(timeout=999).open(url) for url in sys.argv[1:]]
        time.sleep(0.3)
    """
    server.script.extend(["stall", "stall_in_body"])
    urls = [f"{server.url}/a"] * 3 + [f"{server.url}/missing", "pipe:sleep 999"]
    done = subprocess.run(
        [sys.executable, "-c", source, *urls],
        capture_output=True,
        cwd=Path(__file__).parents[2],
    )
    assert (done.returncode, done.stderr) == (0, b"")
