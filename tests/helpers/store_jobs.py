"""Stores the jobs of stored_jobs.py in tests/data/formats, as the code that runs it saves them.

    python tests/helpers/store_jobs.py                       jobs-3.jsonl
    PYTHONPATH=CHECKOUT python tests/helpers/store_jobs.py   jobs-2.jsonl, and the files beside it

CHECKOUT is a built one of commit e1029f0. What has been stored is never written again.

A line has these fields. Items are those of all ranks, as `packed` writes them.

    states   rank 0's, and then what each other rank's has in its place
    earlier  the items of earlier epochs, if each epoch goes on where the last one ended
    before   those of the state's epoch, up to the state
    rest     and those after it, with the `steps` of each rank, and how many were `repeats`

ranks-1.json adds the other ranks to orders-1.jsonl and states-1.json, which each follow one rank.
before-2.json adds to states-2.json what had been delivered.
"""

import json
import os
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import small_jobs
from legs import run_legs
from released_cases import CASES
from servers import HttpServer
from shards import flat, ids, steps
from stored_jobs import (
    ENDLESS_STEPS,
    FORMATS,
    JOBS,
    JOBS_OF_VERSION_3,
    MANIFEST,
    packed,
    run_part,
    shards_of,
    write_data,
)

import wds_tfrec as wt
from wds_tfrec.cli import main as command

ONLY_IN_VERSION_2 = ("released_order", "last_rank", "counts", "plan")


def first_of_version_1(job, endpoint):
    """What the first release saved before its first step."""
    [state, *_] = run_part(job.chain, job.parts[0]._replace(steps=0), None, endpoint).states
    state = {key: value for key, value in state.items() if key not in ONLY_IN_VERSION_2}
    return {**state, "version": 1, "order": state["order"].replace(" parse", "")}


def stored(job, endpoint):
    states = [first_of_version_1(job, endpoint)] if job.is_from_version_1 else None
    earlier, before = Counter(), Counter()
    for part in job.parts:
        items, _, _, states = run_part(job.chain, part, states, endpoint)
        before += items
        if part.steps is None:
            earlier, before = earlier + before, Counter()
    last = job.parts[-1]._replace(steps=ENDLESS_STEPS if "for ever" in job.chain else None)
    first, *others = states
    is_under_way = job.parts[-1].steps is not None
    assert len({own["epoch"] for own in states}) == 1, f"a rank of {job.name} has ended its epoch"
    assert is_under_way == any(first["received"]), f"{job.name} is past its epoch's end"
    rest = run_part(job.chain, last if is_under_way else last._replace(steps=0), states, endpoint)
    continues = isinstance(first["plan"], dict) and first["plan"]["continues"]
    return {
        "job": job.name,
        "states": [first, *({k: v for k, v in own.items() if v != first[k]} for own in others)],
        "earlier": packed(earlier) if continues else None,
        "before": packed(before),
        "rest": packed(rest.items),
        "steps": rest.steps,
        "repeats": rest.repeats,
    }


def steps_of_all_ranks(line):
    """For each epoch and rank, the ids of each step from the case's first state on."""
    case, epochs = CASES[line["case"]], {}
    own, ranks, workers = case.layout
    for rank in range(ranks):
        loader = replace(case, layout=(rank, ranks, workers)).loader()
        loader.load_state_dict(line["state"])
        taken, _ = case.run(loader, len(line["steps"]) if "for ever" in case.chain else None)
        assert rank != own or taken == line["steps"]
        for step in taken:
            epoch, numbers = step.split(" #")[0].split(":")
            epochs.setdefault(epoch, [[] for _ in range(ranks)])[rank].append(numbers.strip())
    return [[",".join(taken) for taken in each] for each in epochs.values()]


def rest_of_all_ranks(case):
    rest = []
    for rank in range(case["ranks"]):
        place = {"rank": rank, "world_size": case["ranks"], "split_by": case["split_by"]}
        dataset = wt.TFRecordDataset("manifest-1.json", seed=5, **place)
        loader = wt.Loader(dataset.shuffle(6).batched(3, pad=True), num_workers=case["workers"])
        loader.load_state_dict(case["state"])
        rest.append([ids(batch) for batch in loader])
    assert rest[case["rank"]] == case["rest"][0]
    return rest


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def store_other_ranks():
    lines = map(json.loads, Path("orders-1.jsonl").read_text().splitlines())
    found = {
        line["case"]: steps_of_all_ranks(line)
        for line in lines
        if CASES[line["case"]].layout[1] > 1
    }
    cases = json.loads(Path("states-1.json").read_text())
    found["states-1.json"] = list(map(rest_of_all_ranks, cases))
    entries = (f"{compact(name)}:{compact(each)}" for name, each in found.items())
    Path("ranks-1.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


def store_what_came_before():
    found = {}
    for name, case in json.loads((FORMATS / "states-2.json").read_text()).items():
        batches, state = run_legs(small_jobs.CHAINS[name], small_jobs.BEFORE)
        assert state == case["state"]
        found[name] = sorted(flat(steps(batches)))
    (FORMATS / "before-2.json").write_text(compact(found) + "\n")


def store_jobs(path, jobs, endpoint):
    lines = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    known = {line["job"]: line for line in lines}
    lines = [known.get(name) or stored(job, endpoint) for name, job in jobs.items()]
    path.write_text("".join(compact(line) + "\n" for line in lines))


def main():
    warnings.simplefilter("ignore", UserWarning)
    version = wt.Loader([]).state_dict()["version"]
    with tempfile.TemporaryDirectory() as folder, HttpServer(folder) as server:
        os.environ["WDS_TFREC_CACHE"] = f"{folder}/cache"
        os.chdir(folder)
        write_data(Path(folder))
        if not MANIFEST.exists():
            command(["index", *shards_of("bucket"), "-o", "bucket/manifest.json"])
            manifest = Path("bucket/manifest.json").read_text()
            MANIFEST.write_text(manifest.replace(f"{folder}/", "gs://"))
        jobs = {2: JOBS, 3: JOBS_OF_VERSION_3}[version]
        store_jobs(FORMATS / f"jobs-{version}.jsonl", jobs, server.url)
        if version == 2 and not (FORMATS / "before-2.json").exists():
            store_what_came_before()
        os.chdir(FORMATS)
        if version == 2 and not Path("ranks-1.json").exists():
            store_other_ranks()


if __name__ == "__main__":
    main()
