"""Real Accelerate and Trainer on 2 ranks. One launch serves all, since it is slow to start."""

import json

import pytest
from processes import HELPERS, need, torchrun
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    need("transformers")
    folder = tmp_path_factory.mktemp("trainers")
    variables = {"WDS_TFREC_CACHE": str(folder / "cache")}
    torchrun(2, HELPERS / "jobs" / "trainers.py", folder, **variables)
    return json.loads((folder / "seen.json").read_text())


def test_a_second_split_raises_on_every_rank_and_names_the_cure(seen):
    assert len(seen["second_splits"]) == 8
    for name, errors in seen["second_splits"].items():
        assert ["wds_tfrec.for_transformers.Trainer" in e for e in errors] == [True] * 2, name


@pytest.mark.parametrize("name", ["dispatched", "sharded", "ours"])
def test_each_cure_for_a_second_split_delivers_every_record(seen, name):
    assert seen["single_splits"][name] == list(range(50))


def test_trainer_sees_each_record_once_an_epoch(seen):
    ranks = seen["resumes"]["whole"]["batches"]
    epochs = [flat([rank[start : start + 7] for rank in ranks]) for start in (0, 7)]
    assert [len(rank) for rank in ranks] == [14, 14]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(50))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(
    ("whole", "resumed", "batches_before"),
    [
        ("whole", "step 4", 7),
        ("whole", "step 5", 9),
        ("whole", "step 5, then 7", 13),
        ("endless", "endless, step 8", 8),
    ],
)
def test_trainer_resumes_to_the_same_batches_and_weights(seen, whole, resumed, batches_before):
    whole, resumed = seen["resumes"][whole], seen["resumes"][resumed]
    assert resumed["batches"] == [rank[batches_before:] for rank in whole["batches"]]
    assert resumed["weights"] == whole["weights"]


def test_ignore_data_skip_starts_the_checkpoints_epoch_again(seen):
    whole, resumed = seen["resumes"]["whole"], seen["resumes"]["from an epoch's start"]
    assert resumed["batches"] == [rank[7:13] for rank in whole["batches"]]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("other accumulation", "gradient_accumulation_steps have changed"),
        ("other data", "data"),
        ("no position", "holds no position"),
        ("not split", "Leave rank= and world_size= out"),
        ("batched", "Leave .batched(...) out"),
    ],
)
def test_trainer_refuses_what_would_go_wrong(seen, name, reason):
    assert seen["refusals"][name].startswith("ValueError")
    assert reason in seen["refusals"][name]


@pytest.mark.parametrize("count", [83, 1])
def test_trainer_scores_each_record_once_and_predicts_in_stored_order(seen, count):
    result = seen["evaluation"][str(count)]
    assert result["scored"] == result["predicted"] == list(range(count))
    assert result["losses"][0] == pytest.approx(result["losses"][1], rel=1e-5)
    assert result["logits differ by"] < 1e-4


def test_values_that_are_not_rows_arrive_whole_from_uneven_ranks(seen):
    assert seen["boxes"] == [[number] * (1 + number % 5) for number in range(83)]


def test_a_state_goes_through_a_distributed_checkpoint_to_other_workers(seen):
    assert seen["distributed_checkpoint"] == list(range(50))


@pytest.mark.filterwarnings("ignore:::torchdata")
@pytest.mark.parametrize("workers", [0, 2])
def test_stateful_dataloader_resumes_by_reading_the_epoch_again(tmp_path, workers):
    need("torchdata")
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make_loader():
        dataset = wt.TFRecordDataset(paths, features=ID).shuffle(10).batched(4)
        dataset.set_epoch(3)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    paths = write_shards(tmp_path / "d", (20, 20))
    first, second = make_loader(), make_loader()
    batches = iter(first)
    before = steps(next(batches) for _ in range(3))
    second.load_state_dict(first.state_dict())
    assert before + steps(second) == steps(make_loader())
