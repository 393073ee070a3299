"""Two hosts under SPMD, each a process with real torch_xla. The job says what is simulated."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import PIL.Image
import pytest
from processes import HELPERS, XLA, need_xla, python
from shards import write_shards

import wds_tfrec as wt


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    need_xla()
    folder = tmp_path_factory.mktemp("pod")
    write_shards(folder / "records", (30, 7))
    with wt.ShardWriter(folder / "data" / "test-%d") as writer:
        for label in range(70):
            PIL.Image.new("RGB", (8, 8), (label,) * 3).save(png := io.BytesIO(), "PNG")
            writer.write({"image": png.getvalue(), "label": label if label % 10 else -1})

    def run(host):
        cache = str(folder / "cache")
        return python(HELPERS / "jobs" / "xla_pod.py", folder, host, WDS_TFREC_CACHE=cache, **XLA)

    with ThreadPoolExecutor(2) as pool:
        return [job.stdout for job in pool.map(run, (0, 1))]


@pytest.fixture(params=[0, 1])
def seen(printed, request):
    return json.loads(printed[request.param].splitlines()[-1])


def test_gather_joins_the_hosts_lists_without_a_process_group(seen):
    assert seen["lists"] == ["host 0"] + ["host 1"] * 3001


def test_the_readmes_evaluation_counts_each_record_once(seen):
    assert (len(seen["readme"]), sum(seen["readme"])) == (70, 63)


def test_gathered_text_and_tensors_line_up(seen):
    assert sorted(seen["text_beside_tensors"]) == sorted([f"n{n}", 2 * n] for n in range(37))


def test_rows_that_every_host_holds_already_are_not_gathered_again(seen):
    assert ["once for each host" in error for error in seen["copies"]] == [True, True]


def test_mp_device_loader_is_refused_unless_each_host_has_the_whole_batch(seen):
    *split, whole = seen["stock_loaders"]
    assert ['Loader(dataset, device="xla") in its place' in e for e in split] == [True, True]
    assert whole == "no error"


def test_an_object_that_cannot_be_sharded_is_refused(seen):
    assert "is a PackedSequence, whose own .to can't shard it" in seen["unshardable"]


def test_the_check_passes_and_can_fail(seen, printed):
    assert seen["checks"] == [0, 0, 1]
    assert printed[0].count("Delivered 37 samples, 37 of them unique.") == 2
    assert "Delivered 74 samples, 37 of them unique." in printed[0]


def test_ids_on_the_device_count_once(seen):
    report = seen["check_by_a_tensor"]
    assert (report["delivered"], report["unique"], report["missing"]) == (37, 37, 0)
