"""Whole pipelines on buckets and web servers, through real clients on loopback."""

import json
import shutil
import signal

import pytest
import webdataset as wds
from processes import python
from servers import HttpServer, gcs_bucket, gcs_options, s3_bucket
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main


@pytest.mark.parametrize("start", [gcs_bucket, s3_bucket])
def test_forked_workers_read_a_bucket_by_a_manifest_kept_away_from_it(tmp_path, start):
    write_shards(tmp_path / "d", [1500, 0, 13])
    with start() as bucket:
        pattern, manifest = bucket.upload(tmp_path / "d", "d") + "/part-*", tmp_path / "index.json"
        options = {"storage_options": bucket.storage_options, "features": ID}
        assert (
            main(
                [
                    "index",
                    pattern,
                    "-o",
                    str(manifest),
                    "--storage-options",
                    json.dumps(bucket.storage_options),
                ]
            )
            == 0
        )
        datasets = [wt.TFRecordDataset(manifest, rank=r, world_size=2, **options) for r in range(2)]
        result = [
            steps(wt.Loader(d.shuffle(50).batched(64, pad=True), num_workers=2)) for d in datasets
        ]
        assert sorted(flat(result)) == list(range(1513))
        unindexed = wt.Loader(wt.TFRecordDataset(pattern, **options).batched(64), num_workers=2)
        assert sorted(flat(steps(unindexed))) == list(range(1513))


KILLED_JOB = """
import json, os, signal, sys
import servers, wds_tfrec as wt
from shards import ID, ids
url, options, checkpoint = sys.argv[1:]
dataset = wt.TFRecordDataset(url, features=ID, storage_options=json.loads(options))
loader = wt.Loader(dataset.shuffle(200, max_bytes=500_000).batched(50))
for step, batch in enumerate(loader, 1):
    print(json.dumps(ids(batch)), flush=True)
    if step == 90:
        with open(checkpoint, "w") as file:
            json.dump(loader.state_dict(), file)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_job_killed_on_gcs_resumes_exactly_and_reads_little_again(tmp_path):
    (folder := tmp_path / "bucket").mkdir()
    with wt.ShardWriter(folder / "s-%d", maxcount=2000) as writer:
        for number in range(8000):
            writer.write({"id": number, "filler": bytes(2000)})
    record = sum(path.stat().st_size for path in folder.iterdir()) / 8000
    assert main(["index", str(folder / "s-*"), "-o", str(folder / "index.json")]) == 0
    folder = folder.rename(tmp_path / "shards")
    with HttpServer(tmp_path) as server:
        url, options = "gs://shards/index.json", gcs_options(server.url)
        job = python(
            "-c", KILLED_JOB, url, json.dumps(options), tmp_path / "state", status=-signal.SIGKILL
        )
        dataset = wt.TFRecordDataset(url, features=ID, storage_options=options)
        dataset = dataset.shuffle(200, max_bytes=500_000).batched(50)
        expected, loader = steps(wt.Loader(dataset)), wt.Loader(dataset)
        loader.load_state_dict(json.loads((tmp_path / "state").read_text()))
        server.log.clear()
        assert [*map(json.loads, job.stdout.splitlines()), *steps(loader)] == expected
        read_again = server.bytes_served / record - (8000 - 90 * 50)
        assert 0 <= round(read_again) <= 250


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_faults_change_no_batch(tmp_path, compression):
    write_shards(tmp_path, [300] * 4, compression)

    def batches(server, **options):
        urls = server.url + "/part-{000..003}.tfrecord"
        dataset = wt.TFRecordDataset(urls, features=ID, counts=[300] * 4, **options)
        return steps(wt.Loader(dataset.shuffle(40).batched(32), num_workers=2))

    with HttpServer(tmp_path) as server:
        expected = batches(server)
    assert sorted(flat(expected)) == list(range(1200))
    with HttpServer(tmp_path, fault_rate=0.3, max_body=700) as server:
        assert batches(server, timeout=0.2, retries=30) == expected
        assert server.fault_count > 5


def test_secrets_stay_out_of_samples_errors_and_state(tmp_path):
    write_shards(tmp_path, [4])
    with HttpServer(tmp_path) as server:

        def loader(secret):
            host = server.url.replace("//", f"//user:{secret}@")
            urls = [
                f"{host}/{name}?X-Goog-Signature={secret}"
                for name in ("part-000.tfrecord", "absent")
            ]
            return wt.Loader(wt.TFRecordDataset(urls))

        first, seen = loader("hunter2"), []
        with pytest.raises(FileNotFoundError) as caught:
            seen.extend((sample, first.state_dict()) for sample in first)
        assert len(seen) == 4
        assert "hunter2" not in repr(seen) + str(caught.value)
        (signed_anew := loader("other")).load_state_dict(seen[1][1])
        assert next(iter(signed_anew))["__key__"] == "0:2"


def test_scanned_counts_are_cached_until_the_object_changes(tmp_path):
    write_shards(tmp_path, [400, 9])
    with HttpServer(tmp_path) as server:

        def count():
            server.log.clear()
            return len(wt.TFRecordDataset(server.url + "/part-00{0,1}.tfrecord", counts="scan"))

        assert (count(), count(), server.bytes_served) == (409, 409, 2)
        write_shards(tmp_path, [500])
        assert count() == 509


def test_a_passing_fault_never_becomes_a_count(tmp_path):
    write_shards(tmp_path, [9])
    with HttpServer(tmp_path) as server:
        server.script.extend([503] * 9)
        options = {"counts": "scan", "retries": 0, "handler": wds.ignore_and_continue}
        with pytest.raises(OSError, match="503"):
            len(wt.TFRecordDataset(server.url + "/part-000.tfrecord", **options))


def test_the_second_epoch_comes_from_the_cache(tmp_path):
    write_shards(tmp_path / "d", [30] * 4)
    with HttpServer(tmp_path / "d") as server:
        dataset = wt.TFRecordDataset(
            server.url + "/part-{000..003}.tfrecord", cache_dir=tmp_path / "cache"
        )
        loader = wt.Loader(dataset.shuffle(9), num_workers=2)
        steps(loader)
        server.log.clear()
        assert sorted(flat(steps(loader))) == list(range(120))
        assert not server.log


def test_a_bad_download_does_not_stay_in_the_cache(tmp_path, data):
    [path] = write_shards(tmp_path, [3])
    dataset = wt.TFRecordDataset(f"pipe:cat {tmp_path}/object", cache_dir=tmp_path / "cache")
    shutil.copy(data / "bad" / "error-page.tfrecord", tmp_path / "object")
    with pytest.raises(wt.DataError, match="looks like"):
        list(dataset)
    shutil.copy(path, tmp_path / "object")
    assert flat(steps(dataset)) == [0, 1, 2]


def test_a_manifest_of_names_that_a_url_escapes(tmp_path):
    shutil.move(write_shards(tmp_path, [3])[0], tmp_path / "a b=1.tfrecord")
    with HttpServer(tmp_path) as server:
        url, manifest = server.url + "/a%20b%3D1.tfrecord", tmp_path / "m.json"
        assert main(["index", url, "-o", str(manifest)]) == 0
        assert (
            len(list(wt.TFRecordDataset(manifest)))
            == len(wt.TFRecordDataset(url, index=manifest))
            == 3
        )


def test_a_damaged_shard_that_is_read_to_its_end_does_not_stay_in_the_cache(tmp_path):
    [path] = write_shards(tmp_path, [20_000])  # longer than a read, so the copy completes later
    with open(path, "r+b") as file:
        file.seek(20)
        file.write(b"!")
    url, cache = f"pipe:cat {path}", tmp_path / "cache"
    options = {"cache_dir": cache, "handler": wds.ignore_and_continue}
    for samples in wt.TFRecordDataset(url, **options), wt.tfrecord_to_samples(**options)([url]):
        assert sum(1 for _ in samples) == 19_999
        assert not list(cache.rglob("*.shard"))


def test_a_replay_through_compose_reads_nothing_twice(tmp_path):
    write_shards(tmp_path, [50] * 4)
    with HttpServer(tmp_path) as server:

        def loader():
            data = wt.TFRecordDataset(f"{server.url}/part-{{000..003}}.tfrecord", features=ID)
            return wt.Loader(data.compose(lambda samples: (s for s in samples)).batched(10))

        expected, whole = steps(loader()), server.bytes_served
        stopped, resumed = loader(), loader()
        stopped.skip(18)
        resumed.load_state_dict(stopped.state_dict())
        before = server.bytes_served
        assert steps(resumed) == expected[18:]
        assert server.bytes_served - before <= whole
