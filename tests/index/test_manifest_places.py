"""Where a manifest looks for its shards, and who gets the user's headers."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from servers import HttpServer, s3_bucket
from shards import flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main

OLD, NEW = [10, 11, 12, 13, 14], [20, 21, 22, 23, 24]
HEADERS = {"headers": {"X-Anything": "hunter2"}}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """The same names and counts in "old" and "new", with other values."""
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "old", [2, 3], first=10)
    write_shards(tmp_path / "new", [2, 3], first=20)
    (tmp_path / "empty").mkdir()


@pytest.fixture
def server(tmp_path):
    with HttpServer(tmp_path) as server:
        yield server


@pytest.fixture
def other(tmp_path):
    with HttpServer(tmp_path) as other:
        yield other


def index(folder, manifest, *options):
    assert main(["index", f"{folder}/part-*", "-o", manifest, *options]) == 0
    return manifest


def ids(urls, **options):
    dataset = pickle.loads(pickle.dumps(wt.TFRecordDataset(urls, **options)))  # as to a worker
    return flat(steps(dataset))


@pytest.mark.parametrize("made_from", ["", "{url}/"])
@pytest.mark.parametrize("made_in", ["old", "empty"])
@pytest.mark.parametrize("read_from", ["", "{url}/"])
def test_a_copy_reads_the_shards_beside_it(server, made_from, made_in, read_from):
    manifest = index(made_from.format(url=server.url) + "old", f"{made_in}/m.json")
    shutil.copy(manifest, "new")
    assert ids(read_from.format(url=server.url) + "new/m.json") == NEW
    assert ids(manifest) == OLD


def test_a_copy_in_another_folder_of_a_bucket():
    with s3_bucket() as bucket:
        options = json.dumps(bucket.storage_options)
        index(bucket.upload("old", "old"), "empty/m.json", "--storage-options", options)
        shutil.copy("empty/m.json", "new")
        for name, expected in ("new", NEW), ("empty", OLD):
            url = f"{bucket.upload(name, name)}/m.json"
            assert ids(url, storage_options=bucket.storage_options) == expected


@pytest.mark.parametrize("made_from", ["", "{url}/"])
def test_namesakes_that_were_there_first_are_not_taken_for_the_shards(server, made_from):
    assert ids(index(made_from.format(url=server.url) + "old", "new/m.json")) == OLD


def test_shards_in_a_subfolder_come_before_namesakes_beside_the_manifest():
    index("old", "m.json")
    shutil.copytree("new", ".", dirs_exist_ok=True)
    assert ids("m.json") == OLD


def test_an_incomplete_copy_is_not_made_up_from_the_old_place():
    shutil.copy(index("old", "old/m.json"), "new")
    Path("new/part-001.tfrecord").unlink()
    with pytest.raises(FileNotFoundError, match="new/.*part-001"):
        ids("new/m.json")


def test_a_store_that_denies_what_it_lacks(server):
    index(f"{server.url}/old", "empty/m.json")
    server.routes["/empty/part-000.tfrecord"] = lambda request: (403, {}, b"")
    assert ids(f"{server.url}/empty/m.json") == OLD


@pytest.mark.parametrize("field", ["folder", "name"])
@pytest.mark.parametrize(
    "options", [HEADERS, {"client_kwargs": HEADERS}, {"params": {"a": "hunter2"}}]
)
def test_a_remote_manifest_sends_no_credentials_to_another_origin(server, other, field, options):
    content = json.loads(Path(index(f"{other.url}/old", "empty/m.json")).read_text())
    if field == "name":
        folder = content.pop("folder")
        content["shards"] = [{**each, "name": folder + each["name"]} for each in content["shards"]]
    Path("empty/m.json").write_text(json.dumps(content))
    assert ids(f"{server.url}/empty/m.json", storage_options=options) == OLD
    assert "hunter2" in str(server.log[0]) and "hunter2" not in str(other.log)


def test_the_origins_that_the_user_names_get_the_headers(server, other):
    index(f"{other.url}/old", "empty/m.json")
    index(f"{other.url}/new", "new/m.json")
    for urls, expected in [
        ("empty/m.json", OLD),
        ([f"{server.url}/empty/m.json", f"{other.url}/new/m.json"], OLD + NEW),
    ]:
        other.log.clear()
        assert ids(urls, storage_options=HEADERS) == expected
        assert {request.headers.get("X-Anything") for request in other.log} == {"hunter2"}
