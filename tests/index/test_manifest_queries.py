"""Manifests of shards whose URLs have a query."""

from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from servers import Bucket, HttpServer
from shards import flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.index import files

IDS = list(range(7))


@pytest.fixture
def server(tmp_path):
    write_shards(tmp_path / "b", [3, 4])
    with HttpServer(tmp_path) as server:
        yield server


@pytest.fixture
def manifest(tmp_path):
    return tmp_path / "m.json"


def require(server, field, otherwise=(403, {}, b"")):
    for name in ("part-000.tfrecord", "part-001.tfrecord"):
        server.routes[f"/b/{name}"] = lambda request: None if field in request.path else otherwise


def index(server, query, manifest):
    urls = f"{server.url}/b/part-00{{0,1}}.tfrecord?{query}"
    assert main(["index", urls, "-o", str(manifest)]) == 0
    assert "hunter2" not in manifest.read_text()
    return urls


def ids(urls, **options):
    return flat(steps(wt.TFRecordDataset(urls, **options)))


@pytest.mark.parametrize("extra", ["", "&token=hunter2", "&hunter2", "&file=a%3Fsig%3Dhunter2"])
def test_a_plain_query_is_kept(server, manifest, capsys, extra):
    require(server, "alt=media&generation=7")
    index(server, f"alt=media&generation=7{extra}", manifest)
    assert ids(manifest) == IDS
    assert not capsys.readouterr().err


def test_shards_that_differ_only_in_their_query(server, manifest):
    def download(request):
        [number] = parse_qs(urlsplit(request.path).query)["id"]
        return 200, {}, Path(server.folder, f"b/part-00{number}.tfrecord").read_bytes()

    server.routes["/get"] = download
    assert main(["index", f"{server.url}/get?id={{0,1}}", "-o", str(manifest)]) == 0
    assert ids(manifest) == IDS


@pytest.mark.parametrize("otherwise", [(403, {}, b""), (200, {"ETag": "other"}, b"other")])
@pytest.mark.parametrize("field", ["X-Amz-Signature=hunter2", "whatever=hunter2"])
def test_a_needed_secret_is_left_out_aloud(server, manifest, capsys, field, otherwise):
    require(server, field, otherwise)
    urls = index(server, f"v=1&{field}", manifest)
    assert "the manifest as index=" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"need a signature.*index="):
        ids(manifest)
    assert ids(urls, index=manifest) == IDS


def test_a_manifest_beside_its_shards(server, tmp_path):
    require(server, "v=1&token=hunter2")
    index(server, "v=1&token=hunter2", tmp_path / "b" / "m.json")
    assert ids(f"{server.url}/b/m.json?token=hunter2&v=9") == IDS
    assert ids(tmp_path / "b" / "m.json") == IDS


@pytest.mark.parametrize("place", ["b/m.json", "b/sub/m.json", "b/sub/sub/m.json", "m.json"])
def test_a_manifest_that_moves_to_a_bucket_with_its_shards(tmp_path, place):
    folder = tmp_path / "old"
    (folder / "b/sub/sub").mkdir(parents=True)
    paths = write_shards(folder / "b", [3, 4])
    assert main(["index", *paths, "-o", str(folder / place)]) == 0
    url = Bucket("memory", {}).upload(folder, tmp_path.name)
    folder.rename(tmp_path / "gone")
    assert ids(f"{url}/{place}") == IDS


def test_no_manifest_is_written_that_could_not_be_read(server, manifest, monkeypatch, capsys):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 100)
    assert main(["index", f"{server.folder}/b/part-*", "-o", str(manifest)]) == 2
    assert "Write several" in capsys.readouterr().err
    assert not manifest.exists()
