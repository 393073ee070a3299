"""Real processes under jax.distributed."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import skip_outside_ci
from processes import HELPERS, python
from shards import write_shards


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if not (jax := os.environ.get("WDS_TFREC_JAX")):
        skip_outside_ci("scripts/test installs JAX and sets WDS_TFREC_JAX")
    folder = tmp_path_factory.mktemp("jax")
    write_shards(folder / "d", (30, 7))
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(rank):
        variables = {"JAX_PLATFORMS": "cpu", "WDS_TFREC_CACHE": str(folder / "cache")}
        job = HELPERS / "jobs" / "jax_ranks.py"
        return python(job, folder / "d" / "*", address, rank, packages=[jax], **variables)

    with ThreadPoolExecutor(2) as pool:
        return [json.loads(job.stdout.splitlines()[-1]) for job in pool.map(run, (0, 1))]


@pytest.mark.parametrize("loader", ["ours", "fork", "spawn"])
def test_each_record_reaches_one_process(ranks, loader):
    assert sorted(ranks[0][loader] + ranks[1][loader]) == list(range(37))


def test_finding_the_rank_starts_no_backend(ranks):
    assert [rank["started the backends"] for rank in ranks] == [False, False]


def test_gather_reaches_the_other_process(ranks):
    assert ranks[0]["gathered"] == ranks[1]["gathered"] == ranks[0]["ours"] + ranks[1]["ours"]
