"""Real ranks under torchrun."""

import json
import sys

import pytest
from processes import HELPERS, torchrun
from shards import UNEVEN, flat, write_shards

JOB = HELPERS / "jobs" / "gloo_ranks.py"


def logged(folder, ranks):
    return [
        list(map(json.loads, log.read_text().splitlines()))
        for log in folder.glob(f"ranks-{ranks}-*")
    ]


def test_uneven_shards_hang_nothing_and_each_record_counts_once(tmp_path):
    write_shards(tmp_path / "d", UNEVEN)
    result = json.loads(torchrun(3, JOB, tmp_path / "d" / "*", tmp_path).stdout.splitlines()[-1])
    assert result == {"len": 43, "gathered": ["rank 1", "rank 2", "rank 2"]}
    assert [len(rank) for rank in logged(tmp_path, 3)] == [43] * 3
    assert sorted(flat(logged(tmp_path, 3))) == list(range(1011))


def test_a_job_killed_on_four_ranks_continues_on_three(tmp_path):
    write_shards(tmp_path / "d", UNEVEN)
    assert "SIGKILL" in torchrun(4, JOB, tmp_path / "d" / "*", tmp_path, 9, status=1).stderr
    assert [len(rank) for rank in logged(tmp_path, 4)] == [9] * 4
    torchrun(3, JOB, tmp_path / "d" / "*", tmp_path)
    up_to_the_checkpoint = [rank[:5] for rank in logged(tmp_path, 4)]
    assert sorted(flat([up_to_the_checkpoint, logged(tmp_path, 3)])) == list(range(1011))


@pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's scheduler")
@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_a_job_that_ends_with_a_gather_exits_cleanly(backend):
    job = torchrun(2, HELPERS / "jobs" / "gloo_exit.py", backend)
    assert "terminate called" not in job.stderr
