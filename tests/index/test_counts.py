"""Counting, its cache, manifests and .idx files."""

import hashlib
import json
import multiprocessing
import os
import shutil
import struct
import tracemalloc
from pathlib import Path

import pytest
import webdataset as wds
from shards import flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.index import scanning


@pytest.fixture
def scans(monkeypatch, tmp_path):
    """The shards that were scanned, also by forked processes."""
    log, scan = tmp_path / "scans.log", scanning.scan_shard
    log.touch()

    def logged(storage, url, *rest):
        with log.open("a") as file:
            print(url, file=file)
        return scan(storage, url, *rest)

    monkeypatch.setattr(scanning, "scan_shard", logged)
    return lambda: log.read_text().split()


def everything(urls, ranks=3, **options):
    datasets = [wt.TFRecordDataset(urls, rank=r, world_size=ranks, **options) for r in range(ranks)]
    return sorted(flat([steps(dataset.batched(4, pad=True)) for dataset in datasets]))


def indexed(urls, manifest):
    assert main(["index", *urls, "-o", str(manifest)]) == 0
    return manifest


def write_idx(path):
    content, lines, at = Path(path).read_bytes(), [], 0
    while at < len(content):
        size = struct.unpack_from("<Q", content, at)[0] + 16
        lines.append(f"{at} {size}\n")
        at += size
    Path(f"{path}.idx").write_text("".join(lines))


def test_a_single_consumer_starts_in_the_stored_order_without_counting(tmp_path, scans):
    dataset = wt.TFRecordDataset(write_shards(tmp_path / "d", [5, 0, 9])).batched(3, partial=False)
    loader = wt.Loader(dataset)
    uncounted = steps(loader)
    loader.state_dict()
    assert scans() == []
    assert len(dataset) == 4
    assert steps(dataset) == uncounted  # the order never depends on what happens to be known


def test_counts_are_cached_until_a_file_changes(tmp_path, scans):
    urls = write_shards(tmp_path / "d", [5, 7])
    assert len(wt.TFRecordDataset(urls)) == len(wt.TFRecordDataset(urls)) == 12
    assert sorted(scans()) == urls
    before = os.stat(urls[0])
    write_shards(tmp_path / "d", [6])
    os.utime(urls[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(wt.TFRecordDataset(urls)) == 13
    assert scans()[2:] == urls[:1]
    assert sorted(map(str, (tmp_path / "d").iterdir())) == urls  # nothing beside the data


def count_in_child(urls, barrier, results):
    barrier.wait()
    results.put(len(wt.TFRecordDataset(urls)))


def test_eight_ranks_at_once_count_each_shard_once(tmp_path, scans):
    urls, context = (
        write_shards(tmp_path / "d", [50] * 20, "gzip"),
        multiprocessing.get_context("fork"),
    )
    barrier, results = context.Barrier(8), context.Queue()
    ranks = [
        context.Process(target=count_in_child, args=(urls, barrier, results)) for _ in range(8)
    ]
    for rank in ranks:
        rank.start()
    assert [results.get(timeout=60) for _ in ranks] == [1000] * 8
    for rank in ranks:
        rank.join()
    assert sorted(scans()) == urls


@pytest.mark.parametrize("content", ["", "{", "[1]", '{"part-000.tfrecord": 3}'])
def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch, content):
    urls = write_shards(tmp_path / "d", [5, 7])
    len(wt.TFRecordDataset(urls))
    cache, _ = Path(os.environ["WDS_TFREC_CACHE"]).glob("index-2/*/*")
    cache.write_text(content)
    assert len(wt.TFRecordDataset(urls)) == 12
    monkeypatch.setenv("WDS_TFREC_CACHE", urls[0])  # a file, which not even root can write into
    assert everything(urls) == list(range(12))


def test_a_manifest_follows_its_folder_and_needs_no_counting(tmp_path, scans):
    indexed(write_shards(tmp_path / "d", [2000, 0, 9]), tmp_path / "d" / "index.json")
    counted = scans()
    shutil.move(tmp_path / "d", tmp_path / "moved")
    manifest = tmp_path / "moved" / "index.json"
    assert len(json.loads(manifest.read_text())["shards"][0]["offsets"]) > 2
    assert everything(manifest) == list(range(2009))
    assert scans() == counted


def test_a_manifest_kept_elsewhere(tmp_path):
    urls = write_shards(tmp_path / "d", [20, 9])
    (tmp_path / "x" / "y").mkdir(parents=True)
    manifest = shutil.move(indexed(urls, tmp_path / "index.json"), tmp_path / "x" / "y")
    assert everything(manifest) == list(range(29))
    assert everything([f"pipe:cat {url}" for url in urls], index=manifest) == list(range(29))
    shutil.move(tmp_path / "d", tmp_path / "e")
    with pytest.raises(FileNotFoundError, match="index="):
        wt.TFRecordDataset(manifest)
    assert everything(tmp_path / "e" / "part-001*", index=manifest) == list(range(20, 29))


@pytest.mark.parametrize("field", ["name", "folder", "relative_folder"])
@pytest.mark.parametrize("prefix", ["pipe:", " pipe:", "x::pipe:"])
def test_a_manifest_never_runs_a_command(tmp_path, field, prefix):
    manifest = indexed(write_shards(tmp_path / "d", [3]), tmp_path / "index.json")
    content = json.loads(manifest.read_text()) | {"folder": "", "relative_folder": ""}
    (content["shards"][0] if field == "name" else content)[field] = (
        f"{prefix}touch {tmp_path}/ran #"
    )
    manifest.write_text(json.dumps(content))
    with pytest.raises((ValueError, OSError)):
        list(wt.TFRecordDataset(manifest))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"format": "other"}, "not a manifest"),
        ({"shards": []}, "no shards"),
        ({"shards": [{"name": "a", "records": -1}]}, "shard 0"),
        ({"shards": [{"name": "a", "records": 1, "stride": 0}]}, "shard 0"),
    ],
)
def test_a_bad_manifest_says_what_is_wrong(tmp_path, data, change, message):
    content = json.loads((data / "formats" / "manifest-1.json").read_text())
    (tmp_path / "m.json").write_text(json.dumps(content | change))
    with pytest.raises(ValueError, match=message):
        wt.TFRecordDataset(tmp_path / "m.json")


def test_a_manifest_of_version_1_opens(data):
    assert everything(data / "formats" / "manifest-1.json") == list(range(48))


def test_idx_files_give_counts_and_offsets(tmp_path, scans):
    urls = write_shards(tmp_path, [2000, 0, 9])
    for url in urls:
        write_idx(url)
    first = Path(urls[0] + ".idx")
    first.write_bytes(b"\xef\xbb\xbf" + first.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    for index in (tmp_path / "*.idx", lambda url: url + ".idx"):
        assert everything(urls, index=index) == list(range(2009))
    assert scans() == []
    with pytest.raises(ValueError, match="1 files for 3 shards"):
        wt.TFRecordDataset(urls, index=first)
    first.write_text("0 40\n41 40\n")
    with pytest.raises(ValueError, match="line 2"):
        wt.TFRecordDataset(urls[0], index=first)


@pytest.mark.parametrize("filling", [b"x", b" ", b"1 2\n"])
def test_a_wrong_idx_file_is_refused_from_its_first_line(tmp_path, filling):
    urls = write_shards(tmp_path, [1])
    (tmp_path / "wrong").write_bytes(filling * 8_000_000)
    wt.TFRecordDataset(urls)  # for the imports
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="wrong, line 1: expected the offset 0"):
            wt.TFRecordDataset(urls, index=tmp_path / "wrong")
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_an_idx_file_of_a_compressed_shard_is_not_seeked_by(tmp_path):
    [plain] = write_shards(tmp_path / "plain", [2000])
    write_idx(plain)
    assert everything(write_shards(tmp_path / "gz", [2000], "gzip"), index=plain + ".idx") == list(
        range(2000)
    )


def test_dalis_own_idx_file(public, tmp_path):
    index = public / "DALI_extra" / "index_only" / "train.idx"
    dataset = wt.TFRecordDataset(write_shards(tmp_path, [1]), index=index)
    assert len(dataset) == len(index.read_text().splitlines())


@pytest.mark.parametrize("counts, told", [([9, 7], 9), ([11, 7], 11), ([0, 7], 0)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_wrong_count_goes_to_the_handler(tmp_path, counts, told, ranks):
    urls, errors = write_shards(tmp_path, [10, 7]), []
    with pytest.raises(wt.DataError, match=f"part-000.*has 10 records, but its count is {told}"):
        everything(urls, ranks, counts=counts)
    found = everything(
        urls, ranks, counts=counts, handler=lambda error: errors.append(error) or True
    )
    assert found == [*range(min(told, 10)), *range(10, 17)]
    assert errors


def test_counts_that_make_no_sense(tmp_path):
    urls = write_shards(tmp_path, [3, 4])
    assert everything(urls, counts=lambda url: 3 + urls.index(url)) == list(range(7))
    for counts in ([3], [3, -4], "all", 7, [3.5, 4]):
        with pytest.raises((TypeError, ValueError), match="counts="):
            wt.TFRecordDataset(urls, counts=counts)


@pytest.mark.parametrize("options", [{}, {"split_by": "shards", "equal_steps": False}])
def test_many_consumers_share_one_gzip_shard(tmp_path, options):
    assert everything(write_shards(tmp_path, [50], "gzip"), 8, **options) == list(range(50))


@pytest.mark.filterwarnings("ignore:Over 1%")
@pytest.mark.parametrize("part, at", [("payload", 20), ("length", 2)])
def test_damage_costs_one_record_and_steps_stay_equal(tmp_path, part, at):
    urls = write_shards(tmp_path, [40, 40], first=200)
    content = bytearray(Path(urls[1]).read_bytes())
    size = len(content) // 40
    content[7 * size + at] ^= 4
    Path(urls[1]).write_bytes(content)
    with pytest.raises(wt.DataError, match=f"part-001.tfrecord, record 7, byte offset {7 * size}"):
        everything(urls)
    options = {"world_size": 3, "handler": wds.ignore_and_continue}
    group = [wt.Loader(wt.TFRecordDataset(urls, rank=r, **options).batched(5)) for r in range(3)]
    result = [steps(loader) for loader in group]
    assert [len(rank) for rank in result] == [6] * 3
    assert set(flat(result)) == set(range(200, 280)) - {247}
    assert sum(loader.stats()["repeats"] for loader in group) == 1


def test_skips_are_capped_and_a_handler_can_stop(tmp_path):
    path = tmp_path / "text.tfrecord"
    with wt.TFRecordWriter(path) as writer:
        for number in range(12):
            writer.write({"id": number} if number in (0, 11) else b"not an Example")
    lenient = {"handler": wds.ignore_and_continue}
    with pytest.raises(wt.DataError, match="more than 9.*max_skips=.*record 10"):
        list(wt.TFRecordDataset(path, max_skips=9, **lenient))
    loader = wt.Loader(wt.TFRecordDataset(path, max_skips=10, **lenient))
    assert (steps(loader), loader.stats()["skips"]) == ([[0], [11]], 10)
    assert steps(wt.TFRecordDataset(path, handler=wds.ignore_and_stop)) == [[0]]


@pytest.mark.parametrize("start, size", [(8192, 4096), (31_000, 4096), (30_000, 70_000)])
@pytest.mark.parametrize("ranks", [1, 2, 23])
def test_a_hole_made_after_counting_costs_only_its_own_records(tmp_path, start, size, ranks):
    [path] = write_shards(tmp_path, [4000], first=1000)
    manifest, frame = indexed([path], tmp_path / "m.json"), os.path.getsize(path) // 4000
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(size))
    hit = range(start // frame, (start + size - 1) // frame + 1)
    found = everything(manifest, ranks, handler=wds.ignore_and_continue)
    assert found == [1000 + number for number in range(4000) if number not in hit]


@pytest.mark.parametrize(
    "name, counts, rank, message",
    [
        ("gzip-no-trailer", 5, 0, "cut short"),
        ("gzip-no-trailer", 5, 1, "cut short"),
        ("lfs-pointer", 10, 1, "LFS"),
    ],
)
def test_damage_is_not_mistaken_for_a_wrong_count(data, name, counts, rank, message):
    options = {"counts": [counts], "rank": rank, "world_size": rank + 1}
    with pytest.raises(wt.DataError, match=message):
        list(wt.TFRecordDataset(data / "bad" / f"{name}.tfrecord", **options).listed(2))


def test_a_dropped_tail_does_not_hide_a_wrong_count(tmp_path):
    dataset = wt.TFRecordDataset(
        write_shards(tmp_path, [25, 25]), counts=[25, 18], rank=0, world_size=2
    )
    with pytest.raises(wt.DataError, match="has 25 records, but its count is 18"):
        list(dataset.batched(10, partial=False))


def test_a_lost_shard_is_one_skip_and_all_its_records(tmp_path):
    urls = [*write_shards(tmp_path, [5]), "pipe:false"]
    loader = wt.Loader(wt.TFRecordDataset(urls, counts=[5, 900], handler=wds.ignore_and_continue))
    assert (len(steps(loader)), loader.stats()["skips"], loader.stats()["lost"]) == (5, 1, 900)


def test_the_cap_on_skips_holds_for_each_round_of_a_repeat(data):
    options = {"handler": wds.ignore_and_continue, "max_skips": 1}
    dataset = wt.TFRecordDataset(data / "bad" / "flipped-payload.tfrecord", **options)
    assert len(list(dataset.repeat(5))) == 20


def test_the_released_count_cache_is_read(tmp_path, data, scans):
    urls = write_shards(tmp_path / "shards", [3000, 0, 7])
    os.replace(write_shards(tmp_path / "gzip", [3000, 0, 7], "gzip")[2], urls[2])
    entries = json.loads((data / "formats" / "counts-1.json").read_text())
    for url in urls:  # a stamp can't be stored, since it names one file on one disk
        found, entry = os.stat(url), entries[Path(url).name]
        entry[0] = [found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino]
    name = hashlib.sha256(bytes(tmp_path / "shards")).hexdigest()[:32]
    cache = Path(os.environ["WDS_TFREC_CACHE"], "counts-1", f"{name}.json")
    cache.parent.mkdir()
    cache.write_text(json.dumps(entries))
    assert everything(urls) == list(range(3007))
    assert scans() == []


def test_a_manifest_may_have_keys_of_the_users(tmp_path):
    write_shards(tmp_path, [3])
    shard = {"name": "part-000.tfrecord", "records": 3, "format": "tfrecord"}
    manifest = {"format": "wds_tfrec manifest", "version": 1, "name": "mine", "records": 3}
    (tmp_path / "m.json").write_text(json.dumps({**manifest, "shards": [shard]}))
    assert len(wt.TFRecordDataset(tmp_path / "m.json")) == 3
