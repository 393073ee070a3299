"""Real torch_xla on 8 CPU devices. One launch serves many tests, since each is slow to start."""

import json
import shutil

import pytest
from conftest import ROOT
from processes import HELPERS, XLA, need_xla, python
from shards import UNEVEN, flat, write_shards

PUBLIC = {
    "flowers": ("flowers/flowers.tfrecord", "image_raw"),
    "cifar10": ("cifar10/cifar10_test.tfrecord", "image"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need_xla()
    folder = tmp_path_factory.mktemp("xla")
    write_shards(folder / "uneven", UNEVEN)
    return folder


@pytest.fixture(scope="module")
def cores(folder, data):
    shutil.copy(data / "bad" / "flipped-payload.tfrecord", folder / "damaged")
    tfx = ROOT.parent / "shared" / "samples" / "public" / "tfx"
    public = {name: (str(tfx / path), key) for name, (path, key) in PUBLIC.items() if tfx.is_dir()}
    cache = str(folder / "cache")
    job = python(
        HELPERS / "jobs" / "xla_replicas.py",
        folder,
        json.dumps(public),
        WDS_TFREC_CACHE=cache,
        **XLA,
    )
    return json.loads(job.stdout)


def test_the_hand_split_form(cores):
    assert [len(core) for core in cores["hand_split"]] == [20] * 8
    assert len(set(flat(cores["hand_split"]))) == 160


def test_the_stock_form(cores):
    assert sorted(flat(cores["stock_form"])) == list(range(1011))


def test_pad_scores_each_record_once_with_names_and_keys_intact(cores):
    keys = [f"{shard}:{number}" for shard, count in enumerate(UNEVEN) for number in range(count)]
    rows = [tuple(row) for core in cores["padded_with_a_collective"] for row in core]
    assert sorted(rows) == sorted((f"n{number}", key) for number, key in enumerate(keys))


def test_an_unknown_rank_raises_in_the_training_loop(cores):
    assert all(
        "can't tell which" in message for message in cores["bare_loader_on_an_outside_dataset"]
    )


def test_split_by_core_fixes_tar_shards(cores):
    assert cores["tar_shards"] == [[f"k{4 * core + n}" for n in range(4)] for core in range(8)]


def test_an_error_reaches_the_training_loop(cores):
    assert cores["damaged"] == [[["0:0"], 1]] * 8


def test_resume_at_every_step_behind_mp_device_loader(cores):
    assert cores["resume"] == [8] * 8


def test_public_images_reach_the_device(public, cores):
    assert (sum(cores["flowers"]), sum(cores["cifar10"])) == (25, 128)


def test_spmd(folder):
    result = json.loads(
        python(HELPERS / "jobs" / "xla_spmd.py", folder / "uneven" / "*", **XLA).stdout
    )
    for name in ("one", "dict"):
        assert result[name]["ids"] == list(range(1011))
        assert result[name]["name"] == "n5"
        assert "devices=[8,1]" in result[name]["sharding"]
    assert result["uneven"][0] == 7
    assert "115 rows does not divide among this host's 8 devices" in result["uneven"][1]


@pytest.mark.parametrize("source", ["busy", "stalled"])
def test_a_program_that_ends_with_a_pass_open_neither_aborts_nor_hangs(source):
    need_xla()
    job = python(HELPERS / "jobs" / "xla_exit.py", source, PJRT_DEVICE="CPU")
    assert job.stdout == "1.0\n"
