"""Ranks agree, or all fail. Each job runs many programs, since it is slow to start."""

import json
import re

import pytest
from process_groups import simulated_ranks
from processes import HELPERS, XLA, need_xla, python
from shards import ID, flat, steps, write_shards

import wds_tfrec as wt

RANKS, RECORDS = 3, 1200
SEED, SHARDS = r"The seed is \d+ on rank.*same seed", "The shard list is .*all the shards"
POSITION = ".*set_epoch, load_state_dict and skip on all ranks"
REFUSED = {
    "seed": SEED,
    "seed_in_a_bare_loop": SEED,
    "seed_with_the_true_rank_given": SEED,
    "seed_in_other_folders": SEED,
    "seed_of_a_source": "The seed of the source 0 is",
    "order_of_shards": SHARDS,
    "shard_missing_on_a_host": SHARDS,
    "shards_split_by_hand": SHARDS,
    "batch_size": "The batch size is 5 on rank 0, and 4 on rank.*same chain",
    "verbs": r"The chain is .*shuffle\(100\).*same chain",
    "filter_of_each_rank": "The digest of the counts is .*filters that keep the same",
    "epoch": "The epoch is 3 on rank 0, and 0 on rank" + POSITION,
    "epoch_in_a_later_pass": "The epoch is 3 on rank 0, and 1 on rank" + POSITION,
    "more_than_a_look": r"The epoch is 0 \(restart 1\) on rank 0" + POSITION,
    "more_than_a_look_in_a_bare_loop": "The epoch is 1 on rank 0" + POSITION,
}
REFUSED_WITH_WORKERS = {
    "seed_in_our_workers": SEED,
    "number_of_workers": "The number of workers is 1 on rank 0, and 2 on rank.*num_workers",
    "seed_in_stock_workers": SEED,
    "seed_in_spawned_workers": SEED,
    "seed_of_a_dataset_that_is_older_than_its_group": SEED,
}


def launched(folders, job, **environment):
    folder = folders.mktemp(job)
    environment |= {"WDS_TFREC_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    printed = python(HELPERS / "jobs" / "agreeing.py", folder, job, **environment).stdout
    return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def tcp(tmp_path_factory):
    return launched(tmp_path_factory, "tcp")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return launched(tmp_path_factory, "file")


@pytest.fixture(scope="module")
def xla(tmp_path_factory):
    need_xla()
    return launched(tmp_path_factory, "xla", **XLA | {"CPU_NUM_DEVICES": str(RANKS)})


@pytest.fixture
def outcomes(request):
    return request.getfixturevalue


def all_say(words, results):
    return bool(results) and all(re.search(words, str(result)) for result in results)


@pytest.mark.parametrize("job", ["tcp", "xla"])
@pytest.mark.parametrize("program", REFUSED)
def test_all_ranks_fail_at_one_step_and_name_what_differs(outcomes, job, program):
    assert all_say(REFUSED[program], outcomes(job)[program])


@pytest.mark.parametrize("job", ["tcp", "file"])
@pytest.mark.parametrize("program", REFUSED_WITH_WORKERS)
def test_workers_fail_too(outcomes, job, program):
    assert all_say(REFUSED_WITH_WORKERS[program], outcomes(job)[program])


@pytest.mark.parametrize("job", ["tcp", "file", "xla"])
def test_sound_programs_get_each_record(outcomes, job):
    fine = {name: results for name, results in outcomes(job).items() if name.startswith("fine_")}
    assert fine and fine == {name: [RECORDS] * RANKS for name in fine}


@pytest.mark.parametrize("job", ["tcp", "xla"])
def test_the_cure_works_in_the_same_run(outcomes, job):
    refusals, records = zip(*outcomes(job)["state_on_one_rank_and_then_on_all"], strict=True)
    assert all_say("The cursor is 10 batches past item 0 on rank 0" + POSITION, refusals)
    assert records == (RECORDS - 10 * 5 * RANKS,) * RANKS


@pytest.mark.parametrize("job", ["tcp", "xla"])
@pytest.mark.parametrize("fact", ["seed", "epoch"])
def test_a_rank_that_had_finished_hears_of_it_in_its_next_pass(outcomes, job, fact):
    (first, second), *others = outcomes(job)[f"{fact}_with_no_collective"]
    assert first == RECORDS // RANKS
    assert all_say(f"The {fact} is", [second, *(passes[0] for passes in others)])


@pytest.mark.parametrize("job", ["tcp", "file"])
def test_stock_workers_compare_epochs(outcomes, job):
    assert all_say("The epoch is 0 on rank 0", outcomes(job)["epoch_in_stock_workers"][1:])


@pytest.mark.parametrize("program", ["uniqueness", "uniqueness_in_stock_workers"])
def test_check_uniqueness_still_reports_the_duplicates(outcomes, program):
    assert outcomes("tcp")[program] == [[False, True]] * RANKS


@pytest.mark.parametrize("job", ["tcp", "file"])
def test_the_store_does_not_grow_with_the_passes(outcomes, job):
    assert max(outcomes(job)["keys_of_many_passes"]) <= 4 + 2 * RANKS


def test_a_rank_whose_peers_never_come_does_not_wait(tmp_path):
    paths = write_shards(tmp_path / "d", [100])
    with simulated_ranks(4, "cpu", lambda row, rank: row) as sent:
        loader = wt.Loader(wt.TFRecordDataset(paths, features=ID).shuffle(10).batched(5))
        assert [len(flat(steps(loader))) for _ in range(3)] == [25] * 3
    assert not sent
