"""check_uniqueness, and the command over it."""

import json

import pytest
import webdataset as wds
from conftest import ROOT
from processes import need_xla, python, torchrun
from shards import ID, UNEVEN, write_shards
from torch.utils.data import DataLoader

import wds_tfrec as wt
from wds_tfrec.cli import main

SCRIPT = ROOT / "scripts" / "check_uniqueness.py"


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("check"), UNEVEN)


@pytest.fixture(scope="module")
def tar(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("tar") / "a.tar")
    with wds.TarWriter(path) as writer:
        for number in range(6):
            writer.write({"__key__": f"k{number}", "txt": str(number % 5)})
    return path


def on_gloo(*arguments, ranks=2, status=0, **environment):
    options = ["--backend", "torch", "--num-cores", ranks, "--json"]
    done = python(SCRIPT, *arguments, *options, status=status, **environment)
    return done.stderr if status == 2 else json.loads(done.stdout)


def places(example):
    return [(seen["rank"], seen["worker"]) for seen in example["seen"]]


def test_eight_xla_cores_of_two_workers_are_clean(urls):
    need_xla()
    printed = python(SCRIPT, *urls, "--backend", "xla", "--num-cores", 8, "--num-workers", 2).stdout
    assert "Delivered 1011 samples, 1011 of them unique." in printed
    assert f"Steps per rank: {[4] * 8}" in printed
    assert printed.endswith("All examples unique.\n")


def test_one_host_under_spmd_is_clean(urls):
    need_xla()
    report = json.loads(python(SCRIPT, *urls, "--spmd", "--id-feature", "id", "--json").stdout)
    assert (report["unique"], report["missing"], report["steps_per_rank"]) == (1011, 0, [32])


@pytest.mark.parametrize(
    "flag, copies, ranks, workers",
    [("--no-split-per-core", 8, 8, 1), ("--no-split-per-worker", 2, 1, 2)],
)
def test_a_broken_split_fails_on_xla(urls, flag, copies, ranks, workers):
    need_xla()
    report = json.loads(python(SCRIPT, *urls, flag, "--json", status=1).stdout)
    assert (report["delivered"], report["unique"], report["missing"]) == (1011 * copies, 1011, 0)
    assert report["duplicates"] == 1011 * (copies - 1)
    seen = places(report["duplicate_examples"][0])
    assert (len({rank for rank, _ in seen}), len({worker for _, worker in seen})) == (
        ranks,
        workers,
    )


def test_ranks_with_unequal_or_no_data_do_not_hang(data):
    report = on_gloo(f"pipe:cat {data}/starts-like-zlib.tfrecord", ranks=3)
    assert (report["steps_per_rank"], report["delivered"], report["missing"]) == ([1, 0, 0], 1, 0)


def test_under_torchrun(urls):
    done = torchrun(
        2, SCRIPT, *urls, "--json", "--num-iters", 3, "--batch-size", 5, "--num-workers", 0
    )
    report = json.loads(done.stdout)
    assert (report["delivered"], report["steps_per_rank"], report["missing"]) == (30, [3, 3], None)


def test_identity_by_content_and_by_feature(tmp_path):
    path, long = tmp_path / "twice", list(range(5000))
    with wt.TFRecordWriter(path) as writer:
        for name, tokens in [
            ("a", long),
            ("b", [*long[:2500], 0, *long[2501:]]),
            ("a", [1]),
            ("c", []),
            ("c", []),
        ]:
            writer.write({"name": name, "tokens": tokens})
    [example] = on_gloo(path, "--by-content", status=1)["duplicate_examples"]
    assert sorted(seen["record"] for seen in example["seen"]) == [
        f"{path} record 3",
        f"{path} record 4",
    ]
    assert on_gloo(path, "--id-feature", "name", status=1)["duplicates"] == 2
    assert on_gloo(path, "--id-feature", "tokens", status=1)["duplicates"] == 1


def test_a_users_pipeline_after_to_tuple(urls):
    report = on_gloo(*urls, "--pipeline", "pipelines:tuples")
    assert (report["delivered"], report["dropped"], report["missing"]) == (1008, 3, 0)


def test_a_small_source_that_goes_round_gives_no_duplicates(urls):
    report = on_gloo(*urls, "--pipeline", "pipelines:mix_with_a_small_source")
    assert (report["ok"], report["delivered"], report["later_passes"]) == (True, 24, 6)


def test_records_that_no_one_received(urls):
    report = on_gloo(*urls, "--pipeline", "pipelines:forgets_shards", status=1)
    assert (report["duplicates"], report["missing"]) == (0, 997)
    assert report["missing_examples"][0] == f"{urls[2]} record 0"


def test_a_stock_loader_on_unsplit_tar_shards(tar):
    report = on_gloo("--pipeline", "pipelines:unsplit_tar", status=1, TAR=tar)
    assert (report["duplicates"], places(report["duplicate_examples"][0])) == (6, [(0, 0), (1, 0)])


def test_an_error_on_one_rank_ends_all(urls, data):
    assert "division by zero" in on_gloo(
        *urls, "--pipeline", "pipelines:fails_on_one_rank", status=2
    )
    message = on_gloo(data / "bad" / "flipped-payload.tfrecord", status=2)
    assert "record 1, byte offset 77" in message
    assert "Traceback" not in message


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "URLS"),
        (["absent-*"], "absent-*"),
        (["x", "--batch-size", "0"], "--batch-size"),
        (["x", "--no-split-per-worker", "--num-workers", "1"], "fewer than 2"),
        (["--pipeline", "module"], "MODULE:FUNCTION"),
    ],
)
def test_wrong_use(arguments, message, capsys):
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_id_fn_serves_any_loader(tar):
    dataset = wds.WebDataset(tar, shardshuffle=False).to_tuple("txt").batched(4)
    report = wt.check_uniqueness(dataset, id_fn=lambda batch: batch[0])
    assert (report.ok, report.delivered, report.unique, report.missing) == (False, 6, 5, None)
    assert "b'0': rank 0; rank 0" in str(report)
    with pytest.raises(ValueError, match="id_fn"):
        wt.check_uniqueness(dataset)


def test_the_check_leaves_a_loader_where_it_was(urls):
    loader = wt.Loader(wt.TFRecordDataset(urls, features=ID).shuffle(9).batched(100, pad=True))
    loader.set_epoch(3)
    before = loader.state_dict()
    report = wt.check_uniqueness(loader, id_fn=lambda batch: batch["id"])
    assert (report.ok, report.delivered, report.padded, report.missing) == (True, 1011, 89, 0)
    assert loader.state_dict() == before


def test_planned_losses_are_no_failure_and_others_are(urls, data):
    base = wt.TFRecordDataset(urls).shuffle(9).to_tuple("id")
    for loader, expected in [
        (base.select(lambda t: t[0] < 1000), {"filtered": 11}),
        (base.batched(10).with_epoch(5), {"dropped": 961}),
        (DataLoader(base, batch_size=100, drop_last=True), {"dropped": 11, "steps_per_rank": [10]}),
        (base.with_epoch(1020), {"ok": False, "duplicates": 9, "repeats": 9}),
        (wt.TFRecordDataset([urls[3], urls[3]]), {"ok": False, "duplicates": 13}),
        (
            wt.TFRecordDataset(
                data / "bad/flipped-payload.tfrecord", handler=wds.ignore_and_continue
            ),
            {"ok": False, "missing": 1},
        ),
    ]:
        assert (
            wt.check_uniqueness(loader).to_dict().items()
            >= ({"ok": True, "missing": 0} | expected).items()
        )


@pytest.mark.parametrize("fault", ["checksum", "parse", "map"])
def test_a_with_epoch_that_cuts_the_data_hides_no_loss(tmp_path, fault):
    [url] = write_shards(tmp_path, [50], first=200)
    if fault == "checksum":
        with open(url, "r+b") as file:
            file.seek(20)
            file.write(b"!")

    def unless_first(stage, value):
        if stage == fault and b"n200" in value:
            raise ValueError("unusable")
        return {"record": value}

    skip = {"handler": wds.ignore_and_continue}
    dataset = wt.TFRecordDataset(url, parse=lambda record: unless_first("parse", record), **skip)
    dataset = dataset.map(lambda sample: unless_first("map", sample["record"]), **skip)
    report = wt.check_uniqueness(dataset.with_epoch(20))
    assert (report.ok, report.delivered, report.missing, report.dropped) == (False, 20, 1, 30)
    assert str(report).endswith("Found 1 missing records.")


def test_a_dropped_tail_explains_no_loss_in_repeated_passes(tmp_path):
    def unless_first(sample):
        if sample["id"] == 0:
            raise ValueError("unusable")
        return sample

    records = wt.TFRecordDataset(write_shards(tmp_path, [20]), features=ID)
    lossy = records.map(unless_first, handler=wds.ignore_and_continue)
    for dataset, expected in (records, (True, 0, 5)), (lossy, (False, 2, 3)):
        report = wt.check_uniqueness(dataset.repeat(2).batched(7, partial=False))
        assert (report.ok, report.missing, report.dropped) == expected
