import json
import os
from pathlib import Path

import pytest
from servers import HttpServer, gcs_options
from shards import write_shards

from wds_tfrec.cli import main


@pytest.fixture
def verify(capsys):
    def run(*urls):
        capsys.readouterr()
        status = main(["verify", "--json", *map(str, urls)])
        report = json.loads(capsys.readouterr().out)
        assert status == bool(report["damage"])
        return report

    return run


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_sound_shards(tmp_path, capsys, compression):
    assert main(["verify", *write_shards(tmp_path, [3, 0, 9], compression)]) == 0
    assert capsys.readouterr() == ("No damage in 3 shards (1 empty); 12 sound records.\n", "")


def test_all_damage_of_a_shard_is_listed(verify, tmp_path):
    path = Path(write_shards(tmp_path, [9])[0])
    content = bytearray(path.read_bytes())
    size = len(content) // 9
    content[2 * size + 20] ^= 1
    content[5 * size] ^= 1
    path.write_bytes(content[:-1])
    report = verify(path)
    places = [(fault["url"], fault["record"], fault["offset"]) for fault in report["damage"]]
    assert places == [(str(path), n, n * size) for n in (2, 5, 8)]
    assert report["records"] == 6


def test_each_bad_file_gets_a_line(data, capsys):
    assert main(["verify", f"{data}/bad/*", f"{data}/values.tfrecord"]) == 1
    *lines, summary = capsys.readouterr().out.splitlines()
    assert [line.split(", record")[0] for line in lines] == sorted(map(str, data.glob("bad/*")))
    assert summary == "8 faults in 8 of 9 shards; 21 sound records."


def test_shards_that_disagree_with_the_manifest(verify, tmp_path):
    paths = write_shards(tmp_path, [4, 4, 4, 2000, 4])
    main(["index", *paths, "-o", str(tmp_path / "m.json")])
    assert verify(tmp_path / "m.json")["damage"] == []
    os.replace(write_shards(tmp_path / "new", [3])[0], paths[1])
    os.remove(paths[2])
    os.replace(write_shards(tmp_path / "new", [2000], first=10**9)[0], paths[3])
    faults = {fault["url"]: fault["reason"] for fault in verify(tmp_path / "m.json")["damage"]}
    assert [os.path.normpath(url) for url in faults] == paths[1:4]
    assert [reason.split(";")[0] for reason in faults.values()] == [
        "has 3 records, but the manifest says 4",
        "can't be read: No such file or directory",
        "its records are not where the manifest says",
    ]


def test_a_missing_remote_shard_does_not_hide_the_others(verify, tmp_path):
    write_shards(tmp_path, [3, 4])
    with HttpServer(tmp_path) as server:
        report = verify(server.url + "/part-00{2,0,1}.tfrecord?token=hush")
    assert [fault["url"] for fault in report["damage"]] == [server.url + "/part-002.tfrecord"]
    assert report["records"] == 7
    assert "hush" not in json.dumps(report)


def test_storage_options_reach_the_store(verify, tmp_path):
    pytest.importorskip("gcsfs")
    write_shards(tmp_path / "bucket", [3])
    with HttpServer(tmp_path) as server:
        options = json.dumps(gcs_options(server.url))
        assert verify("gs://bucket/part-000.tfrecord", "--storage-options", options)["records"] == 3
