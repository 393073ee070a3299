"""Read-ahead, and what a remote stream leaves behind."""

import io
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from processes import eventually
from servers import HttpServer

from wds_tfrec.storage import Storage
from wds_tfrec.storage.streams import FileStream

CONTENT = random.Random(0).randbytes(1_000_003) * 25


@pytest.fixture
def server(tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    with HttpServer(tmp_path) as server:
        yield server
    (tmp_path / "a").unlink()


@pytest.mark.parametrize("ahead", [100 << 12, 3 << 20, 12 << 20])
def test_a_stream_keeps_its_bytes_ahead_and_fetches_none_twice(server, ahead):
    with Storage().open(f"{server.url}/a", ahead=ahead) as stream:
        eventually(lambda: server.bytes_served >= ahead * 2 // 3)
        eventually(lambda: stream.size == len(CONTENT))
        content = bytearray()
        while chunk := stream.read(300_000):
            content += chunk
            assert server.bytes_served <= len(content) + ahead
    assert content == CONTENT
    assert server.bytes_served == len(CONTENT)


@pytest.mark.parametrize("ahead", [0, 1, 7, 5000])
def test_a_stream_with_next_to_nothing_ahead(server, ahead):
    start = len(CONTENT) - 20 * (ahead + 1)
    with Storage().open(f"{server.url}/a", start, ahead=ahead) as stream:
        assert stream.read() == CONTENT[start:]


def read_exactly(stream, count):
    content = bytearray()
    while len(content) < count and (chunk := stream.read(min(count - len(content), 300_000))):
        content += chunk
    return content


@pytest.mark.parametrize("scheme", ["http", "gs", "s3"])
def test_each_short_run_is_one_request_of_its_size_on_one_connection(server, scheme):
    (server.folder / "b").symlink_to(server.folder)
    url, options = server.reached_by(scheme, "b/a")
    runs = [(0, 1), (7, 100_000), (3_000_000, 6 << 20), (len(CONTENT) - 9, 9)]
    connections = set()
    for start, size in runs:
        with Storage(storage_options=options).open(url, start, stop=start + size) as stream:
            assert read_exactly(stream, size) == CONTENT[start : start + size]
        connections |= server.connections
    assert [(request.start, request.sent) for request in server.log] == runs
    assert len(connections) == 1


def test_a_long_run_ends_at_its_stop(server):
    with Storage().open(f"{server.url}/a", 5, stop=24_000_000) as stream:
        assert read_exactly(stream, 23_999_995) == CONTENT[5:24_000_000]
    assert server.bytes_served == 23_999_995


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("stop", [0, 1000, 1001, 50_000, 23_000_000, 99_000_000])
def test_reading_on_past_the_stop(server, ranges, stop):
    server.ranges = ranges
    with Storage().open(f"{server.url}/a", 1000, stop=stop) as stream:
        assert read_exactly(stream, len(CONTENT)) == CONTENT[1000:]
    assert server.bytes_served <= len(CONTENT)


def test_a_file_stays_open_under_a_read_and_close_does_not_wait(tmp_path):
    reading, resume, results = threading.Event(), threading.Event(), []

    class SlowFile(io.FileIO):
        def readinto(self, buffer):
            descriptor = self.fileno()
            reading.set()
            resume.wait()
            return os.readv(descriptor, [buffer])

    (tmp_path / "first").write_text("first")
    (tmp_path / "second").write_text("second")
    stream = FileStream(file := SlowFile(tmp_path / "first"), 0)
    reader = threading.Thread(target=lambda: results.append(stream.read(9)), daemon=True)
    reader.start()
    reading.wait()
    stream.close()
    with Storage().open(str(tmp_path / "second")) as second:
        resume.set()
        reader.join()
        assert (results, second.read(), file.closed) == ([b"first"], b"second", True)
    with pytest.raises(OSError, match="closed"):
        stream.read(1)


def test_close_wakes_a_read_of_a_named_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    with open(path, "r+b", buffering=0) as writer:
        stream = Storage().open(str(path))
        writer.write(b"abc")
        assert stream.read(9) == b"abc"
        threading.Timer(0.05, stream.close).start()
        with pytest.raises(OSError, match="closed"):
            stream.read(1)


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


def test_ahead_can_be_raised_without_reading(server):
    with Storage().open(f"{server.url}/a", ahead=1 << 20) as stream:
        eventually(lambda: stream.size)
        stream.ahead = 9 << 20
        eventually(lambda: server.bytes_served == 9 << 20)
