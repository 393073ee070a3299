"""Commands hold a TFDS folder to what its dataset_info.json lists."""

import json
import shutil
import subprocess
import sys

import pytest
from servers import HttpServer

from wds_tfrec.cli import main


@pytest.fixture
def zoo(data, tmp_path):
    return shutil.copytree(data / "tfds_zoo", tmp_path / "zoo") / "1.0.0"


@pytest.fixture
def gap(zoo):
    (shard := next(zoo.glob("*train*00001-of*"))).unlink()
    return shard.name


def test_a_whole_folder_is_verified_without_torch(zoo):
    source = "import sys, wds_tfrec.cli as c; c.main(sys.argv[1:]); print('torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", source, "verify", zoo], text=True)
    assert output == "No damage in 4 shards; 6 sound records.\nFalse\n"


@pytest.mark.parametrize("command", ["inspect", "verify"])
@pytest.mark.parametrize("place", ["{local}", "{local}/1.0.0", "{http}/1.0.0", "{http}/"])
def test_a_missing_shard_is_a_fault(zoo, gap, capsys, command, place):
    with HttpServer(zoo.parent) as server:
        url = place.format(local=zoo.parent, http=server.url)
        assert main([command, url]) == 1
        assert f"{gap}: dataset_info.json lists this shard" in capsys.readouterr().out
        assert main([command, url, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [fault["url"].rpartition("/")[2] for fault in report["damage"]] == [gap]
    assert report["records"] == 4


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_glob_gets_a_warning_about_its_own_splits(zoo, gap, capsys, command):
    assert main([command, f"{zoo}/*train*"]) == 0
    assert gap in capsys.readouterr().err
    assert main([command, f"{zoo}/*-test.*"]) == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_the_last_version_is_found_by_its_numbers(zoo, capsys, command):
    shutil.copytree(zoo, zoo.with_name("1.10.0"))
    next(zoo.glob("*train*")).unlink()
    zoo.rename(zoo.with_name("1.9.0"))
    assert main([command, str(zoo.parent)]) == 0


def test_a_folder_with_no_shard_at_all(zoo, capsys):
    for shard in zoo.glob("*.tfrecord-*"):
        shard.unlink()
    assert main(["verify", str(zoo)]) == 2
    assert "lacks 4 of the shards" in capsys.readouterr().err


def test_a_shard_with_too_few_records(zoo, capsys):
    next(zoo.glob("*train*")).write_bytes(b"")
    assert main(["verify", str(zoo)]) == 1
    assert "has 0 records, but dataset_info.json says 2; download" in capsys.readouterr().out


def test_shards_are_still_read_where_the_description_is_not(zoo, capsys):
    (zoo / "dataset_info.json").write_text("{}")
    assert main(["verify", str(zoo)]) == 0
    out, err = capsys.readouterr()
    assert "6 sound records" in out and "does not describe a prepared dataset" in err
