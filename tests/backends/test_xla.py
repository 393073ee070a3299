"""Real torch_xla on CPU devices. One launch serves many tests, since each is slow to start."""

import json
import shutil

import pytest
from conftest import ROOT
from own_to import expected_on
from processes import HELPERS, XLA, need, need_xla, python
from shards import UNEVEN, flat, write_shards

PUBLIC = {
    "flowers": ("flowers/flowers.tfrecord", "image_raw"),
    "cifar10": ("cifar10/cifar10_test.tfrecord", "image"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    need_xla()
    folder = tmp_path_factory.mktemp("xla")
    write_shards(folder / "uneven", UNEVEN)
    shutil.copy(data / "bad" / "flipped-payload.tfrecord", folder / "damaged")
    return folder


@pytest.fixture(scope="module")
def cores(folder):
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


def test_a_loader_from_outside_is_refused_on_every_core(cores):
    for errors in cores["outside_loader"]:
        assert ["Build the Loader inside" in error for error in errors] == [True] * 3


def test_a_chain_from_outside_keeps_a_place_for_each_core(cores):
    first, second, fifth = map(flat, zip(*cores["outside_chain"], strict=True))
    assert sorted(first) == sorted(second) == sorted(fifth) == list(range(1011))
    assert first != second != fifth != first


def test_a_cores_set_epoch_reaches_the_thread_of_its_mp_device_loader(cores):
    assert all(behind == direct for behind, direct in cores["set_epoch_behind_the_wrapper"])


def test_split_by_core_fixes_tar_shards(cores):
    assert cores["tar_shards"] == [[f"k{4 * core + n}" for n in range(4)] for core in range(8)]


def test_an_error_reaches_the_training_loop(cores):
    assert cores["damaged"] == [[["0:0"], 1]] * 8


def test_resume_at_every_step_behind_mp_device_loader(cores):
    assert cores["resume"] == [8] * 8


def test_an_error_of_a_stock_loader_gets_past_mp_device_loader(cores):
    assert all("checksum" in error for error in cores["damaged_behind_the_wrapper"])


def test_packed_batches_have_one_shape_and_each_token_once(cores):
    assert len({steps for steps, _ in cores["packed_mix"]}) == 1
    assert sorted(flat(tokens for _, tokens in cores["packed_mix"])) == list(range(1, 1101))


def test_public_images_reach_the_device(public, cores):
    assert (sum(cores["flowers"]), sum(cores["cifar10"])) == (25, 128)


def test_the_name_xla_means_each_replicas_own_device(cores):
    for core, (device, error) in enumerate(cores["device_by_name"]):
        assert device == f"xla:{core}"
        assert f"This replica runs on xla:{core}" in error


@pytest.mark.parametrize("source", ["busy", "stalled"])
def test_a_program_that_ends_with_a_pass_open_neither_aborts_nor_hangs(source):
    need_xla()
    job = python(HELPERS / "jobs" / "xla_exit.py", source, PJRT_DEVICE="CPU")
    assert job.stdout == "1.0\n"


@pytest.fixture(scope="module")
def spmd(folder):
    job = python(HELPERS / "jobs" / "xla_spmd.py", folder / "uneven" / "*", **XLA)
    return json.loads(job.stdout)


def assert_all_sharded_by_rows(seen):
    assert seen["rows line up"] and seen["text lines up"]
    assert seen["shardings"] == {
        "id": "{devices=[8,1]0,1,2,3,4,5,6,7}",
        "picture": "{devices=[8,1,1,1]0,1,2,3,4,5,6,7}",
        "__mask__": "{devices=[8]0,1,2,3,4,5,6,7}",
    }


MINIBATCH = ["one", "dict", "another order", "data axis alone", "another axis", "no axis"]


@pytest.mark.parametrize("name", MINIBATCH)
def test_spmd_shards_tensors_of_any_rank_by_a_minibatch_spec(spmd, name):
    assert_all_sharded_by_rows(spmd["host"][name])
    assert spmd["host"][name]["ids"] == list(range(1011))


def test_spmd_on_one_host_may_replicate(spmd):
    assert spmd["host, not minibatch"]["ids"] == list(range(1011))
    assert spmd["host, not minibatch"]["rows line up"]
    assert spmd["host, scalar"] == 7


def test_sharded_values_keep_their_types(spmd):
    assert spmd["host, types"] == {
        "shardings": ["{devices=[8]0,", "{devices=[8,1]"],
        "types": ["BatchEncoding", "torch.uint16", "XYWH"],
        "halves": [20_000] * 8,
    }


def test_spmd_names_a_batch_that_does_not_fit(spmd):
    error, arrived = spmd["uneven"]
    assert "115 rows does not divide among this host's 8 devices" in error
    assert arrived == 7
    assert "has no spec for 'picture'" in spmd["host, missing key"]


@pytest.mark.parametrize("name", [*MINIBATCH, "none", "dict with gaps"])
def test_on_a_pod_no_tensor_is_labelled_replicated(spmd, name):
    seen = spmd["pod"][name]
    assert_all_sharded_by_rows(seen)
    assert len(set(seen["ids"])) == len(seen["ids"]) == 253


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("not minibatch", "would take for the whole"),
        ("scalar", "'step' has no batch axis"),
        ("uneven", "12 rows does not divide"),
    ],
)
def test_on_a_pod_what_cannot_be_sharded_is_refused(spmd, name, reason):
    assert reason in spmd["pod refuses"][name]


def test_the_advice_for_a_pod_works_with_a_model_axis(spmd):
    assert spmd["pod, model axis"]
    assert spmd["pod, whole batch"] == list(range(1011))


def test_len_is_a_hosts_before_the_runtime_starts_too(spmd):
    assert spmd["lengths"] == [32] * 4


def test_a_worker_that_cannot_know_its_host_raises(spmd):
    assert "can't tell which host" in spmd["forked early"]


@pytest.fixture(scope="module")
def one_core(folder):
    need("lightning")
    job = python(HELPERS / "jobs" / "xla_wrappers.py", folder, PJRT_DEVICE="CPU")
    return json.loads(job.stdout.splitlines()[-1])


def test_the_queues_fit_the_budget_unless_their_lengths_are_given(one_core):
    (fitted, is_whole), (given, is_whole_too) = one_core["made_ahead"]
    assert fitted <= 8 and given > 20 and is_whole and is_whole_too


@pytest.mark.parametrize("threads", ["2", "4"])
def test_transfer_threads_keep_batches_whole_and_in_order(one_core, threads):
    assert one_core["transfer_threads"][threads] == [[f"n{n}", n] for n in range(1011)]


def test_a_failed_transfer_leaves_no_gap(one_core):
    error, arrived = one_core["failed_transfer"]
    assert error != "no error"
    assert arrived == list(range(9))


def test_an_object_arrives_as_its_own_to_gives_it(one_core):
    assert one_core["own_to"] == [expected_on("xla")] * 2


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_unsigned_types_arrive_unsigned(one_core, bits):
    dtype, values, halves = one_core["unsigned"][f"uint{bits}"]
    assert (dtype, values) == (f"torch.uint{bits}", [1, 2**bits - 1])
    assert halves == pytest.approx([0.5, (2**bits - 1) / 2])


def test_unsigned_types_stay_so_behind_mp_device_loader(one_core):
    seen = one_core["unsigned_from_a_stock_loader"]
    assert seen == ["xla", "torch.uint16", [20_000] * 2, ["n0", "n1"]]


def test_any_error_of_a_stock_loader_gets_past_mp_device_loader(one_core):
    seen = one_core["errors_of_a_stock_loader"]
    assert ["checksum" in error for error in seen["persistent"] + seen["spawned"]] == [True] * 3
    assert all("equal size" in e or "resize" in e for e in seen["collation"]), seen["collation"]
    assert seen["sound"] == ["no error"]


def test_gather_puts_its_tensors_on_the_backends_device(one_core):
    assert one_core["backend_for_one_device"] == [["row"] * 3, ["xla"]]


def test_inside_an_mp_device_loader_errors_arrive_and_a_state_is_exact_or_refused(one_core):
    seen = one_core["wrapped_by_hand"]
    assert seen["damaged"].startswith("DataError")
    assert seen["states"] == [[0, 100], [0, 1000], [1, 0]]
    assert "a state would skip them" in seen["threads"]
    assert "a state would skip them" in seen["code between"]


@pytest.mark.parametrize("size", [8, 40], ids=["long epoch", "all read ahead"])
@pytest.mark.parametrize("form", ["Loader", "chain", "DataLoader", "workers", "persistent"])
def test_behind_mp_device_loader_only_what_the_loop_took_counts(one_core, form, size):
    first, after_a_look, *after_more = one_core["passes_left_early"][f"{form}, {size}"]
    assert after_a_look == first
    assert first not in after_more
    assert after_more[0] == after_more[1]


@pytest.mark.parametrize("form", ["device", "no device", "by hand"])
def test_lightnings_xla_strategy_resumes_a_loader(one_core, form):
    seen = one_core["lightning"][form]
    batches, warnings = seen["whole"]
    assert (len(batches), warnings) == (6, [])
    assert seen["resumed"] == batches == one_core["lightning"]["device"]["whole"][0]
    assert seen["damaged"].startswith("DataError")
