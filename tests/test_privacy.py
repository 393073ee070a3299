"""A command's arguments are never shown, and no copy of data is more readable than its source."""

import os
import shutil
import struct
import tempfile
from pathlib import Path

import pytest
import wire
from disks import NOBODY, mode, umask, without_root
from servers import HttpServer

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.storage import Storage

ARGUMENTS = [
    "-p hunter2",
    "-phunter2",
    "-b session=hunter2",
    "-H 'X-Anything: hunter2'",
    "-U me%hunter2",
    "https://host/hunter2/a",
    "--code=a/b+hunter2==",
    '"$WORD"',
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """It has a shard, and a program that prints its last argument's file or else complains."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORD", "hunter2")
    Path("shard").write_bytes(wire.shard([wire.example({"id": wire.ints(n)}) for n in range(3)]))
    Path("fetch").write_text(
        '#!/bin/bash\ncat "${@: -1}" || { echo "rejected: $* ${1#-?} ${2##*[=% ]}" >&2; exit 1; }'
    )
    os.chmod("fetch", 0o755)
    with umask(0o022):
        yield


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_a_commands_arguments_are_shown_nowhere(capsys, arguments):
    urls = [f"pipe:./fetch {arguments} shard", f"pipe:./fetch ./x {arguments} shard"]
    assert main(["index", *urls, "-o", "m.json"]) == main(["inspect", *urls]) == 0
    dataset = wt.TFRecordDataset(urls, index="m.json", interleave=1)
    samples = list(dataset)
    assert [sample["__url__"] for sample in samples[::3]] == [
        "pipe:fetch (shard 0)",
        "pipe:fetch (shard 1)",
    ]
    counted = dataset.select(lambda sample: True).counted("counts.json")
    assert len(counted) == 6
    with pytest.raises(OSError, match=r"(?s)fetch \(shard 1\).*No such file.*rejected") as failure:
        list(wt.TFRecordDataset([urls[0], f"pipe:./fetch {arguments} absent"]))
    with pytest.raises(ValueError, match="no single entry") as mismatch:
        wt.TFRecordDataset(urls[0], index="m.json")
    assert main(["verify", f"pipe:./fetch {arguments} absent"]) == 1
    files = [Path(name).read_text() for name in ("m.json", "counts.json")]
    state = wt.Loader(dataset).state_dict()
    shown = [samples, dataset, state, failure.value, mismatch.value, files, capsys.readouterr()]
    assert "hunter2" not in repr(shown)


@pytest.mark.parametrize(
    "command", ["./fetch -u me::hunter2 shard", "./fetch {hunter2 shard", "./fetch hunter2 ) shard"]
)
def test_a_malformed_command_is_not_shown_either(command):
    with pytest.raises((OSError, ValueError), match="pipe:fetch") as caught:
        list(wt.TFRecordDataset(f"pipe:{command}"))
    assert "hunter2" not in str(caught.value)


def test_a_file_of_counts_still_tells_commands_apart():
    def counted(name):
        return len(wt.TFRecordDataset(f"pipe:cat {name}").select(bool).counted("counts.json"))

    shutil.copy("shard", "other")
    assert counted("shard") == counted("shard") == 3
    with pytest.raises(ValueError, match="counted for other data"):
        counted("other")


@pytest.mark.parametrize("old_mode", [0o600, 0o640, 0o664])
def test_a_rewritten_file_keeps_its_mode(old_mode):
    shutil.copy("shard", "set-0")
    assert main(["index", "shard", "-o", "m.json"]) == 0
    for name in ("shard", "set-0", "m.json"):
        os.chmod(name, old_mode)
    with (
        wt.TFRecordWriter("shard") as one,
        wt.ShardWriter("set-%d", maxcount=1, overwrite=True) as many,
    ):
        for writer in (one, many, many):
            writer.write(b"new")
        assert [mode(draft) for draft in Path().glob(".*")] == [old_mode] * 3
    assert main(["index", "shard", "-o", "m.json"]) == 0
    assert {mode(name) for name in ("shard", "set-0", "set-1", "m.json")} == {old_mode}


def test_a_new_file_follows_the_umask():
    wt.TFRecordWriter("new").close()
    assert mode("new") == 0o644


def resharded(*urls):
    assert main(["reshard", *urls, "-o", "out/%d", "--shards", "2"]) == 0
    return sorted(Path("out").iterdir())


@pytest.mark.parametrize(
    ("modes", "expected"),
    [([0o600], 0o600), ([0o644, 0o640], 0o640), ([0o777], 0o644), ([0o400], 0o600)],
)
def test_resharded_files_are_no_more_readable_than_any_source(modes, expected):
    for number, each in enumerate(modes):
        os.chmod(shutil.copy("shard", f"in-{number}"), each)
    assert [mode(path) for path in resharded("in-*")] == [expected] * 3


def test_what_comes_from_a_store_or_a_command_is_private(tmp_path):
    with HttpServer(tmp_path) as server:
        for url in (f"{server.url}/shard", "pipe:cat shard"):
            assert {mode(path) for path in resharded("shard", url)} == {0o600}
            shutil.rmtree("out")


def test_a_contact_sheet_is_no_more_readable_than_its_pictures(data):
    os.chmod(shutil.copy(data / "images.tfrecord", "pictures"), 0o600)
    assert main(["preview", "pictures", "-o", "sheet.jpg"]) == 0
    assert mode("sheet.jpg") == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file any group")
def test_the_rights_of_a_group_go_to_no_other_group(monkeypatch):
    os.chown("shard", NOBODY, 4321)
    os.chmod("shard", 0o640)
    assert {(mode(path), path.stat().st_gid) for path in resharded("shard")} == {(0o640, 4321)}
    make_writer = wt.ShardWriter  # loaded while the package can be read
    with tempfile.TemporaryDirectory() as folder:  # which another user can reach
        monkeypatch.chdir(Path(shutil.move("shard", f"{folder}/set-0")).parent)
        with without_root(), make_writer("set-%d", overwrite=True) as writer:  # not of that group
            writer.write(b"new")
        assert mode("set-0") == 0o600


def test_an_access_control_list_is_kept():
    entries = [(1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)]  # one more reader
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr("shard", "system.posix_acl_access", acl)
    except (AttributeError, OSError):
        pytest.skip("this disk has no access control lists")
    assert {os.getxattr(path, "system.posix_acl_access") for path in resharded("shard")} == {acl}


@pytest.mark.parametrize(
    ("folder_mode", "expected"),
    [(None, 0o600), (0o755, 0o600), (0o1777, 0o600), (0o2770, 0o660), (0o777, 0o666)],
)
def test_cached_copies_are_private_unless_their_folder_was_made_to_be_shared(
    tmp_path, folder_mode, expected
):
    if folder_mode:
        os.mkdir("cache")
        os.chmod("cache", folder_mode)
    Path("large").write_bytes(bytes(100_000))
    storage = Storage(cache_dir="cache")
    with HttpServer(tmp_path) as server:
        for url, offset in [("pipe:cat shard", 0), ("shard", 0), ("large", 50_000)]:
            with storage.open(url if ":" in url else f"{server.url}/{url}", offset) as stream:
                stream.read()
    copies = [*Path("cache").rglob("*.shard"), *Path("cache").rglob("*.pieces")]
    assert [mode(path) for path in copies] == [expected] * 3
    assert mode("cache/partial") & 0o666 == expected
    assert mode("cache") == (folder_mode or 0o700) & 0o777
