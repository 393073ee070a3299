"""No fault of a server or a network turns into missing data."""

import gzip
import pickle
import random
import struct
import traceback

import crc32c
import pytest
from servers import FAULTS, HttpServer, gcs_options, s3_options

from wds_tfrec.format import RecordReader
from wds_tfrec.storage import Storage

CONTENT = random.Random(0).randbytes(500_000)


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path).put({"a": CONTENT}) as server:
        yield server


@pytest.fixture(params=["http", "gs", "s3"])
def client(request, server):
    """The URL of the server's file and the storage_options, for each real client."""
    return server.reached_by(request.param, "b/a")


def read(url, options=None, offset=0, **settings):
    with Storage(storage_options=options, **{"timeout": 2, **settings}).open(url, offset) as stream:
        return stream.read()


def frame(payload):
    def checked(data):
        crc = crc32c.crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    return checked(struct.pack("<Q", len(payload))) + checked(payload)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_thousand_faults_change_no_record(server, compress):
    generator = random.Random(1)
    payloads = [generator.randbytes(generator.randrange(600)) for _ in range(300)]
    (server.folder / "shard").write_bytes(compress(b"".join(map(frame, payloads))))
    server.fault_rate, server.max_body = 0.6, 20_000
    storage, url = Storage(timeout=0.05, retries=60), f"{server.url}/shard"
    while server.fault_count < 1000:
        for stream in [storage.open(url) for _ in range(20)]:
            with RecordReader(stream, url) as reader:
                assert list(reader) == payloads
    assert {request.fault for request in server.log} == {*FAULTS, None}


def test_each_client_recovers_from_each_fault(server, client):
    server.script.extend([*FAULTS, 408, 429, 500, 502])
    assert read(*client, offset=5, timeout=0.2, retries=20) == CONTENT[5:]
    assert not server.script


def test_a_retry_continues_from_its_byte(server):
    server.script.extend(["short"] * 5)
    assert read(f"{server.url}/b/a", retries=1) == CONTENT  # each made progress
    assert server.bytes_served == len(CONTENT)


@pytest.mark.parametrize(
    ("status", "error", "requests"),
    [
        (400, OSError, 1),
        (401, PermissionError, 1),
        (403, PermissionError, 1),
        (404, FileNotFoundError, 1),
        (503, OSError, 3),
    ],
)
def test_statuses_and_that_retries_do_not_stack(server, client, status, error, requests):
    server.script.extend([status] * 50)
    with pytest.raises(OSError, match=client[0]) as caught:
        read(*client, retries=2)
    assert type(pickle.loads(pickle.dumps(caught.value))) is error
    assert len(server.log) == requests + (status == 401 and client[0].startswith("gs"))


def test_a_silent_server_times_out(server, client):
    server.script.extend(["stall"] * 50)
    with pytest.raises(TimeoutError, match="gave up"):
        read(*client, timeout=0.1, retries=2)


@pytest.mark.parametrize("fault", [403, 404, 503, "reset", "stall", "short"])
def test_errors_hold_no_secret(server, fault):
    server.script.extend([fault] * 5)
    url = server.url.replace("//", "//me:hunter2@") + "/b/a?Signature=hunter2%2F+"
    with pytest.raises(OSError, match=f"{server.url}/b/a") as caught:
        read(url, timeout=0.3, retries=0)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert server.log[0].path == "/b/a?Signature=hunter2%2F+"
    assert server.log[0].headers["Authorization"] == "Basic bWU6aHVudGVyMg=="


@pytest.mark.parametrize("framing", ["length", "chunked"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_server_that_ignores_range(server, framing, offset):
    server.ranges, server.framing = False, framing
    assert read(f"{server.url}/b/a", offset=offset) == CONTENT[offset:]
    assert len(server.log) == 1
    server.script.extend(["short", "reset_in_body", 503, "short"])
    assert read(f"{server.url}/b/a", offset=offset) == CONTENT[offset:]


def test_a_body_with_no_length(server):
    server.framing = "close"
    server.script.extend(["short"] * 3)
    assert read(f"{server.url}/b/a") == CONTENT  # Content-Range tells
    server.ranges = False
    with pytest.raises(OSError, match="no length"):
        read(f"{server.url}/b/a")


def test_a_range_with_no_total(server):
    server.headers = {"Content-Range": f"bytes 0-{len(CONTENT) - 1}/*"}
    assert read(f"{server.url}/b/a") == CONTENT


def test_a_wrong_range_is_refused(server):
    server.headers = {"Content-Range": f"bytes 9-99/{len(CONTENT)}"}
    with pytest.raises(OSError, match="asked for byte 5 and got bytes 9-99"):
        read(f"{server.url}/b/a", offset=5, retries=1)


@pytest.mark.parametrize("offset", [0, 7, 1_400_000])
def test_content_encoding_is_undone(server, client, offset):
    content = CONTENT + bytes(1_000_000)
    (server.folder / "b" / "a").write_bytes(gzip.compress(content))
    server.headers = {"Content-Encoding": "gzip"}
    server.script.extend(["short", 503, "short"])
    assert read(*client, offset=offset) == content[offset:]


@pytest.mark.parametrize("damage", [lambda z: z[:-9], lambda z: z[:10] + b"\xff" * 99, reversed])
def test_damaged_content_encoding(server, damage):
    (server.folder / "b" / "a").write_bytes(bytes(damage(gzip.compress(CONTENT))))
    server.headers = {"Content-Encoding": "gzip"}
    with pytest.raises(OSError, match="b/a: its Content-Encoding: gzip is damaged"):
        read(f"{server.url}/b/a")


@pytest.mark.parametrize(
    ("before", "after", "size"),
    [
        ({"ETag": "1"}, {"ETag": "2"}, len(CONTENT)),
        (
            {"ETag": "1", "x-goog-generation": 1},
            {"ETag": "1", "x-goog-generation": 2},
            len(CONTENT),
        ),
        ({"ETag": None, "Last-Modified": 1}, {"ETag": None, "Last-Modified": 2}, len(CONTENT)),
        ({"ETag": None}, {"ETag": None}, len(CONTENT) + 1),
        ({"ETag": None}, {"ETag": None}, 10),
    ],
)
def test_a_replaced_object_is_an_error(server, client, before, after, size):
    server.headers = before
    with Storage(storage_options=client[1]).open(client[0], 1, ahead=100_000) as stream:
        assert stream.read(5) == CONTENT[1:6]
        (server.folder / "b" / "a").write_bytes(bytes(size))
        server.headers = after
        for _ in range(2):  # and it never turns into a normal end
            with pytest.raises(OSError, match="changed"):
                stream.read()


def test_a_failed_listing_is_retried_and_never_passed_over(server):
    pattern = f"{server.url}/*/a"
    server.script.extend([503, None, "reset"])
    assert Storage(timeout=2).expand(pattern) == [f"{server.url}/b/a"]
    server.script.extend([None, 403])
    with pytest.raises(PermissionError):
        Storage().expand(pattern)


@pytest.mark.parametrize(("url", "options"), [("gs://b/*", gcs_options), ("s3://b/*", s3_options)])
@pytest.mark.parametrize("status", [401, 403])
def test_a_forbidden_bucket_listing_fails_at_once(server, url, options, status):
    server.script.extend([status] * 50)
    with pytest.raises(PermissionError, match="access denied"):
        Storage(storage_options=options(server.url)).expand(url)
    assert len(server.log) == 1


def test_retries_of_an_s3_listing_do_not_stack(server):
    server.script.extend([503] * 50)
    with pytest.raises(OSError, match="gave up"):
        Storage(storage_options=s3_options(server.url), timeout=2, retries=2).expand("s3://b/*")
    assert len(server.log) == 3


def test_gcs_downloads_carry_the_credentials_and_the_payer(server):
    from google.oauth2.credentials import Credentials

    options = {**gcs_options(server.url), "token": Credentials("dummy"), "requester_pays": "payer"}
    assert read("gs://b/a", options) == CONTENT
    assert server.log[0].path.endswith("/b/b/o/a?alt=media&userProject=payer")
    assert server.log[0].headers["authorization"] == "Bearer dummy"
