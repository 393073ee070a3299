import json
import os
import shutil

import pytest
from servers import HttpServer
from shards import UNEVEN, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main


def counts(path):
    return [shard["records"] for shard in json.loads(path.read_text())["shards"]]


def test_the_manifest_loads_after_its_folder_moved(tmp_path, capsys):
    write_shards(tmp_path / "a", UNEVEN)
    for _ in range(2):  # a manifest may replace an older one
        assert main(["index", f"{tmp_path}/a/part-*", "-o", f"{tmp_path}/a/m.json"]) == 0
        assert capsys.readouterr().out == f"Wrote {tmp_path}/a/m.json: 1,011 records in 4 shards.\n"
    (tmp_path / "a").rename(tmp_path / "b")
    assert counts(tmp_path / "b" / "m.json") == list(UNEVEN)
    assert sorted(flat(steps(wt.TFRecordDataset(f"{tmp_path}/b/m.json")))) == list(range(1011))


def test_damage_is_an_error_unless_skipped(data, tmp_path, capsys):
    arguments = ["index", f"{data}/bad/flipped-length.tfrecord", "-o", f"{tmp_path}/m.json"]
    assert main(arguments) == 2
    message = capsys.readouterr().err
    assert "record 1, byte offset 77" in message and "--skip-damaged" in message
    assert not os.listdir(tmp_path)
    assert main([*arguments, "--skip-damaged", "--json"]) == 0
    output = capsys.readouterr()
    assert len(json.loads(output.out)["damage"]) == output.err.count("wds-tfrec: warning: ") == 1
    assert counts(tmp_path / "m.json") == [5]


@pytest.mark.parametrize("options", [[], ["--skip-damaged"]])
def test_a_shard_that_is_out_of_reach_is_never_counted(tmp_path, capsys, options):
    write_shards(tmp_path, [3])
    with HttpServer(tmp_path) as server:
        urls = server.url + "/part-00{0,1}.tfrecord"
        assert main(["index", urls, "-o", f"{tmp_path}/m.json", *options]) == 2
    assert "part-001.tfrecord" in capsys.readouterr().err
    assert not (tmp_path / "m.json").exists()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("part-000.tfrecord", "must end in .json"),
        ("link.json", "is one of the shards"),
        ("other-shard.json", "is not a manifest"),
        ("dataset_info.json", "is not a manifest"),
        ("folder.json", "is a folder"),
        ("absent/m.json", "there is no folder absent"),
        ("memory://bucket/m.json", "takes a local file"),
    ],
)
def test_other_files_are_never_overwritten(tmp_path, monkeypatch, capsys, output, message):
    monkeypatch.chdir(tmp_path)
    (shard,) = write_shards(tmp_path, [3])
    os.symlink(shard, "link.json")
    shutil.copy(shard, "other-shard.json")
    (tmp_path / "dataset_info.json").write_text("{}")
    os.mkdir("folder.json")
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    assert main(["index", shard, "-o", output]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_a_named_pipe_is_refused(tmp_path, capsys):
    os.mkfifo(tmp_path / "fifo")
    assert main(["index", f"{tmp_path}/fifo", "-o", f"{tmp_path}/m.json"]) == 2
    assert "not a regular file" in capsys.readouterr().err
