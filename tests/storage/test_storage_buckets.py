"""Real clients against the GCS emulator, moto, an HTTP server and fsspec's memory files."""

import gzip
import multiprocessing
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
from servers import Bucket, HttpServer, gcs_bucket, s3_bucket

from wds_tfrec.storage import Storage, resolve

ODD_NAME = "x y#1%20?[1].rec"
FILES = {
    "big": random.Random(0).randbytes(5_000_000),
    "empty": b"",
    "m.json": b'{"a": 1}',
    "s/a-1.rec": b"one",
    "s/a-0.rec": b"zero",
    "s/deep/a-2.rec": b"two",
    f"t/{ODD_NAME}": b"odd",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, content in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def buckets():
    with gcs_bucket() as gcs, s3_bucket() as s3:
        yield {"gs": gcs, "s3": s3, "memory": Bucket("memory", {})}


@pytest.fixture(scope="module", params=["gs", "s3", "memory", "http"])
def place(request, folder, buckets):
    if request.param == "http":
        with HttpServer(folder) as server:
            yield Storage(), server.url
    else:
        bucket = buckets[request.param]
        yield Storage(storage_options=bucket.storage_options), bucket.upload(folder, "d")


def read(storage, url, offset=0):
    with storage.open(url, offset) as stream:
        return stream.read()


def test_reading(place):
    storage, url = place
    for name, content in FILES.items():
        assert read(storage, resolve(url, name)) == content
    for offset in (1, 4_999_999, 5_000_000, 6_000_000):
        assert read(storage, f"{url}/big", offset) == FILES["big"][offset:]
    assert pickle.loads(pickle.dumps(storage)).read_json(f"{url}/m.json") == {"a": 1}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("s/*", [b"zero", b"one"]),
        ("s/a-{1,[0]}.rec", [b"one", b"zero"]),
        ("*/*/*", [b"two"]),
        ("**/*.rec", [b"zero", b"one", b"two", b"odd"]),
    ],
)
def test_globs(place, pattern, expected):
    storage, url = place
    assert [read(storage, found) for found in storage.expand(f"{url}/{pattern}")] == expected


@pytest.mark.parametrize("kind", ["gs", "s3"])
def test_a_glob_sees_past_marker_objects(buckets, kind):
    bucket, shards = (
        buckets[kind],
        ["day=1/part", "day=2/part", "day=3/part", "day=4", "day=4/part"],
    )
    for name in shards:
        bucket.put(f"marked/{name}", b"data")
    for name in ("day=2", "day=3_$folder$"):
        bucket.put(f"marked/{name}", b"")
    if kind == "s3":
        bucket.fs.call_s3("put_object", Bucket="shards", Key="marked/day=1/")
    expand = Storage(storage_options=bucket.storage_options).expand
    urls = [f"{bucket.url}/marked/{name}" for name in shards]
    assert expand(f"{bucket.url}/marked/**") == urls
    assert expand(f"{bucket.url}/marked/*/part") == [url for url in urls if "part" in url]


def test_a_numbered_set_with_a_gap_is_refused(place, folder, buckets):
    storage, url = place
    for number in (0, 1, 3):
        name = f"gap/a-{number}-of-4"
        if url.startswith("http"):
            (folder / "gap").mkdir(exist_ok=True)
            (folder / name).touch()
        else:
            buckets[url.partition(":")[0]].put(f"d/{name}", b"data")
    with pytest.raises(FileNotFoundError, match="lacks a-2-of-4"):
        storage.expand(f"{url}/gap/a-*")


def test_a_version_of_an_s3_object(buckets, tmp_path):
    bucket = buckets["s3"]
    bucket.fs.call_s3("create_bucket", Bucket="versions")
    enabled = {"VersioningConfiguration": {"Status": "Enabled"}}
    bucket.fs.call_s3("put_bucket_versioning", Bucket="versions", **enabled)
    storage = Storage(storage_options=bucket.storage_options, cache_dir=tmp_path)
    versions = {
        body: bucket.fs.call_s3("put_object", Bucket="versions", Key="a", Body=body)["VersionId"]
        for body in (b"old", b"newer")
    }
    for body, version in [*versions.items()] * 2:
        [url] = storage.expand(f"s3://versions/a?versionId={version}")
        assert read(storage, url) == body
    with pytest.raises(ValueError, match="a glob can't have one"):
        storage.expand(f"s3://versions/*?versionId={version}")


def test_a_name_with_wildcards_that_exists_is_literal(place):
    storage, url = place
    assert storage.expand(resolve(f"{url}/t", ODD_NAME)) == [resolve(f"{url}/t", ODD_NAME)]


def test_listing_and_missing_objects(place):
    storage, url = place
    assert storage.list_folder(f"{url}/s") == ["a-0.rec", "a-1.rec", "deep"]
    found = [storage.exists(f"{url}/{name}") for name in ("big", "empty", "s", "bi")]
    assert found == [True, True, True, False]
    with pytest.raises(FileNotFoundError, match=f"No file matches '{url}/no/\\*'"):
        storage.expand(f"{url}/no/*")
    with pytest.raises(FileNotFoundError, match=f"{url}/no: not found"):
        read(storage, f"{url}/no")


def test_listing_in_the_parent_and_reading_in_a_forked_child(place):
    storage, url = place
    urls = storage.expand(f"{url}/s/*")

    def child():
        with pytest.raises(OSError, match="another process"):
            inherited.read()
        inherited.close()
        assert [read(storage, url) for url in urls] == [b"zero", b"one"]

    with storage.open(f"{url}/big") as inherited:
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert inherited.read() == FILES["big"]


@pytest.mark.parametrize("kind", ["gs", "s3", "memory"])
def test_a_replaced_object_is_an_error(buckets, kind):
    url = buckets[kind].put("replaced", b"a" * 500_000)
    with Storage(storage_options=buckets[kind].storage_options).open(
        url, 1, ahead=100_000
    ) as stream:
        stream.read(1)
        # The GCS emulator's downloads name no generation, so only the size can tell there.
        buckets[kind].put("replaced", b"b" * (500_000 + (kind == "gs")))
        with pytest.raises(OSError, match="changed"):
            stream.read()


def test_content_encoding_on_s3(buckets):
    url = buckets["s3"].put("encoded", gzip.compress(b"abc" * 1000), ContentEncoding="gzip")
    assert read(Storage(storage_options=buckets["s3"].storage_options), url, 2996) == b"cabc"


def test_an_unknown_scheme_is_an_error_of_the_read():
    with Storage().open("nosuch://a/b") as stream, pytest.raises(OSError, match="not known"):
        stream.read()


@pytest.mark.parametrize(
    ("module", "scheme", "extra"), [("gcsfs", "gs", "gcs"), ("s3fs", "s3", "s3")]
)
def test_a_missing_extra_is_named(module, scheme, extra):
    source = (
        f"import sys; sys.modules['{module}'] = None; from wds_tfrec.storage import Storage;"
        f"Storage().expand('{scheme}://b/*')"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, cwd=root)
    assert f"pip install {extra}fs, which is the extra wds_tfrec[{extra}]" in done.stderr


@pytest.mark.parametrize("kind", ["gs", "s3"])
def test_a_bucket_is_tried_for_writing_and_left_as_it_was(buckets, kind):
    buckets[kind].put("tried/a", b"a")
    storage = Storage(storage_options=buckets[kind].storage_options)
    storage.check_writable(f"{kind}://shards/tried/counts")
    assert storage.list_folder(f"{kind}://shards/tried") == ["a"]
    with pytest.raises(OSError, match="//no-such-bucket/counts"):
        storage.check_writable(f"{kind}://no-such-bucket/counts")
