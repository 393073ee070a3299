"""Compressed shards are entered at restart points, which lie in a side file."""

import gzip
import json
import os
import shutil
import stat
import warnings
import zlib
from pathlib import Path

import pytest
import webdataset as wds
import wire
from compressing import COMPRESSORS, payloads
from legs import run_leg
from servers import HttpServer

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.errors import StaleError

pytestmark = pytest.mark.usefixtures("no_other_warnings")

RECORDS = payloads(0, 1_200_000)
PLAIN = wire.shard(RECORDS)


@pytest.fixture
def folder(tmp_path):
    """With one gzip shard, its manifest and their side file."""
    (folder := tmp_path / "data").mkdir()
    (folder / "s").write_bytes(gzip.compress(PLAIN, 6))
    assert main(["index", f"{folder}/s", "-o", f"{folder}/m.json"]) == 0
    return folder


def read(urls, ranks=1, shuffle=100, **options):
    """What all ranks get in an epoch, by shard and number."""
    found = []
    for rank in range(ranks):
        place = {"rank": rank, "world_size": ranks, "equal_steps": False}
        data = wt.TFRecordDataset(urls, parse="raw", **place, **options).shuffle(shuffle)
        found += [(sample["__key__"], sample["record"]) for sample in data]
    return found


def keyed(records, shard=0):
    return [(f"{shard}:{number}", record) for number, record in enumerate(records)]


def side_files():
    return list(Path(os.environ["WDS_TFREC_CACHE"]).rglob("*.points"))


@pytest.mark.parametrize("writer", COMPRESSORS)
def test_ranks_share_a_shard_whoever_wrote_it(tmp_path, writer):
    (tmp_path / "s").write_bytes(COMPRESSORS[writer](PLAIN))
    assert "indexed" in repr(wt.TFRecordDataset(tmp_path / "s").shuffle(9))
    assert sorted(read(tmp_path / "s", 3)) == sorted(keyed(RECORDS))
    assert read(tmp_path / "s", 3, shuffle=0) == keyed(RECORDS)


def test_plain_compressed_and_empty_shards_make_one_dataset(tmp_path):
    contents = PLAIN, gzip.compress(b""), zlib.compress(PLAIN), b"", gzip.compress(PLAIN[:19])
    for number, content in enumerate(contents):
        (tmp_path / f"s{number}").write_bytes(content)
    assert main(["index", f"{tmp_path}/s?", "-o", f"{tmp_path}/m.json"]) == 0
    due = sorted(keyed(RECORDS) + keyed(RECORDS, 2) + keyed(RECORDS[:1], 4))
    with HttpServer(tmp_path) as server:
        for urls in f"{tmp_path}/s?", f"{server.url}/m.json":
            assert "indexed" in repr(wt.TFRecordDataset(urls).shuffle(9))
            assert sorted(read(urls, 2)) == due


@pytest.mark.parametrize("shuffle", [0, 100])
def test_many_ranks_fetch_one_compressed_shard_about_once(tmp_path, shuffle):
    records = [os.urandom(1000) for _ in range(8000)]
    (tmp_path / "s").write_bytes(stored := gzip.compress(wire.shard(records), 1))
    assert main(["index", f"{tmp_path}/s", "-o", f"{tmp_path}/m.json"]) == 0
    assert (tmp_path / "m.points").stat().st_size < len(stored) / 20
    with HttpServer(tmp_path) as server:
        found = read(f"{server.url}/s", 8, shuffle, index=tmp_path / "m.json")
        assert sorted(found) == sorted(keyed(records))
        assert server.bytes_served < 1.2 * len(stored)


@pytest.mark.parametrize("shuffle", [0, 100])
def test_a_resume_inflates_little_of_a_compressed_shard(folder, shuffle):
    with HttpServer(folder) as server:

        def make(**place):
            data = wt.TFRecordDataset(f"{server.url}/m.json", parse="raw", **place)
            return data.shuffle(shuffle, max_bytes=100_000).listed(10)

        [whole], _ = run_leg(make, 1)
        _, state = run_leg(make, 1, steps=len(whole) - 3)
        server.log.clear()
        assert run_leg(make, 1, state, num_threads=1)[0] == [whole[-3:]]
        assert server.bytes_served < (folder / "s").stat().st_size / 3


def test_the_order_is_the_same_whatever_the_cache_holds(folder, monkeypatch, tmp_path):
    monkeypatch.setattr("wds_tfrec.index.points._POINTS_OF_A_DATASET", 32)
    order = read(folder / "m.json", 2)
    assert read(folder / "s", 2) == order
    read([folder / "s"] * 6, shuffle=1)  # as one of many, it gets fewer points
    assert len(side_files()) == 2 and read(folder / "s", 2) == order
    for file in side_files():
        file.unlink()
    assert read(folder / "s", 2) == order
    monkeypatch.setenv("WDS_TFREC_CACHE", str(folder / "s" / "nothing can be written here"))
    assert read(folder / "s", 2) == order


def test_points_are_no_more_readable_than_their_shard(tmp_path):
    (tmp_path / "s").write_bytes(gzip.compress(PLAIN))
    (tmp_path / "s").chmod(0o600)
    assert main(["index", f"{tmp_path}/s", "-o", f"{tmp_path}/m.json"]) == 0
    modes = [stat.S_IMODE(file.stat().st_mode) for file in (*side_files(), tmp_path / "m.points")]
    assert modes == [0o600, 0o600]


def test_index_replaces_its_own_side_file_and_no_other_file(folder, capsys):
    assert main(["index", f"{folder}/s", "-o", f"{folder}/m.json", "--every-record"]) == 0
    assert sorted(read(folder / "m.json")) == sorted(keyed(RECORDS))
    (folder / "other.points").write_text("1, 2\n")
    assert main(["index", f"{folder}/s", "-o", f"{folder}/other.json"]) == 2
    assert "other.points exists" in capsys.readouterr().err
    assert (folder / "other.points").read_text() == "1, 2\n"


def test_reshard_writes_the_points_of_its_shards(folder, tmp_path):
    assert main(["reshard", f"{folder}/s", "-o", f"{tmp_path}/out/t-%d.gz", "--shards", "2"]) == 0
    assert main(["index", f"{tmp_path}/out/t-?.gz", "-o", f"{tmp_path}/again.json"]) == 0
    assert (tmp_path / "out/t.points").read_bytes() == (tmp_path / "again.points").read_bytes()
    assert sorted(record for _, record in read(tmp_path / "out/t.json", 2)) == sorted(RECORDS)


# Stored files.


def test_a_manifest_of_version_2_and_its_side_file_are_read(data):
    formats = data / "formats"
    whole = list(wire.open_reader(gzip.decompress((formats / "points.tfrecord.gz").read_bytes())))
    [shard] = json.loads((formats / "manifest-2.json").read_text())["shards"]
    assert shard["points"]["number"] >= 3
    assert sorted(read(formats / "manifest-2.json", 4)) == sorted(keyed(whole))
    assert read(formats / "manifest-2.json", 4, shuffle=0) == keyed(whole) and not side_files()


@pytest.mark.parametrize("copies", [1, 200])
def test_a_released_manifest_of_compressed_shards_has_no_points(folder, copies):
    records = RECORDS if copies == 1 else RECORDS[:5]
    entry = {"records": len(records), "compression": "gzip", "stride": 1, "offsets": []}
    for number in range(copies):
        (folder / f"s{number}").write_bytes(gzip.compress(wire.shard(records)))
    shards = [{"name": f"s{number}", **entry} for number in range(copies)]
    manifest = {"format": "wds_tfrec manifest", "version": 1, "folder": "", "shards": shards}
    (folder / "old.json").write_text(json.dumps(manifest))
    due = sorted(pair for number in range(copies) for pair in keyed(records, number))
    with HttpServer(folder) as server:
        for url, is_indexed in (folder / "old.json", True), (f"{server.url}/old.json", copies == 1):
            assert ("indexed" in repr(wt.TFRecordDataset(url).shuffle(9))) == is_indexed
            assert sorted(read(url, 2)) == due


# Faults.


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x10
    path.write_bytes(content)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    "harm, words",
    [
        (Path.unlink, "no such file"),
        (lambda path: flip(path, 30), "damaged, or belongs to another index"),
        (lambda path: flip(path, -5), "it is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "it is damaged"),
    ],
)
def test_no_handler_skips_a_bad_side_file(folder, harm, words, is_remote):
    harm(folder / "m.points")
    with HttpServer(folder) as server:
        url = f"{server.url if is_remote else folder}/m.json"
        with pytest.raises(StaleError, match=f"m.points.*{words}.*wds-tfrec index"):
            read(url, 8, handler=wds.ignore_and_continue)
        assert read(url, shuffle=0) == keyed(RECORDS)  # which needs no point


def test_no_handler_skips_a_shard_that_was_compressed_anew(folder):
    (folder / "s").write_bytes(gzip.compress(PLAIN, 1))
    with pytest.raises(StaleError, match="wds-tfrec index"):
        read(folder / "m.json", 8, handler=wds.ignore_and_continue)


def test_a_member_that_was_added_since_is_noticed(folder):
    with open(folder / "s", "ab") as shard:
        shard.write(gzip.compress(PLAIN[:19]))
    with pytest.raises(wt.DataError, match="stale"):
        read(folder / "m.json", 8)


def test_a_shard_that_is_replaced_during_an_epoch_is_an_error(folder):
    data = wt.TFRecordDataset(folder / "m.json", parse="raw").shuffle(9, max_bytes=100_000)
    samples = iter(wt.Loader(data, num_threads=1))
    next(samples)
    os.replace(shutil.copy(folder / "s", folder / "copy"), folder / "s")
    with pytest.raises(StaleError, match="changed while"):
        list(samples)


def test_later_damage_is_named_and_gives_no_wrong_record(folder):
    flip(folder / "s", 200_000)
    with pytest.raises(wt.DataError, match=r"data/(\./)?s, record \d+, byte offset"):
        read(folder / "m.json", 8)
    found = read(folder / "m.json", 8, handler=wds.ignore_and_continue, max_skips=1000)
    assert set(found) < set(keyed(RECORDS)) and len(set(found)) == len(found) > len(RECORDS) * 0.8


@pytest.mark.parametrize(
    "harm",
    [
        lambda stored: stored[:300_000],
        lambda stored: stored[:-3],
        lambda stored: stored[:-8] + bytes(8),
        lambda stored: stored + b"not another member",
        lambda stored: stored[:300_000] + b"\xff" * 2000 + stored[302_000:],
        lambda stored: stored[:12],
    ],
)
def test_a_shard_that_was_counted_with_damage_gives_the_same_records_to_all(tmp_path, harm):
    (tmp_path / "s").write_bytes(harm(gzip.compress(PLAIN, 6)))
    options = {"handler": wds.ignore_and_continue, "max_skips": 1000}
    warnings.filterwarnings("ignore", "This epoch has no batch|.*counted as one record")
    streamed = read(tmp_path / "s", shuffle=0, **options)
    assert set(streamed) <= set(keyed(RECORDS))
    assert read(tmp_path / "s", 5, shuffle=0, **options) == streamed
    assert sorted(read(tmp_path / "s", 5, **options)) == sorted(streamed)
    assert main(["index", f"{tmp_path}/s", "-o", f"{tmp_path}/m.json", "--skip-damaged"]) == 0
    with pytest.raises(wt.DataError):
        read(tmp_path / "m.json", 5)


@pytest.mark.parametrize(
    "change",
    [
        {"points": None},
        {"points": {"number": 3}},
        {"compression": "none"},
        {"compression": "snappy"},
        {"offsets": []},
        {"number": 1 << 40},
        {"number": "7"},
        {"stride": 0},
        {"at": -1},
        {"at": 1 << 50},
        {"size": 1 << 50},
        {"stored": 9},
    ],
    ids=str,
)
def test_what_a_manifest_claims_of_its_points_is_checked(folder, change):
    manifest = json.loads((folder / "m.json").read_text())
    [shard] = manifest["shards"]
    (shard["points"] if set(change) <= set(shard["points"]) else shard).update(change)
    (folder / "m.json").write_text(json.dumps(manifest))
    with pytest.raises((ValueError, StaleError), match="m.json|m.points"):
        read(folder / "m.json", 8, handler=wds.ignore_and_continue)
