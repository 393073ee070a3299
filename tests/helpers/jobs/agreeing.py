"""Programs whose ranks agree or don't, on gloo processes or on XLA's threads.

Usage: agreeing.py FOLDER tcp|file|xla. It prints each program's outcome on each rank, as JSON.
"""

import copy
import json
import multiprocessing
import os
import shutil
import sys
import traceback
from datetime import timedelta
from itertools import islice
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from shards import ID, write_shards
from torch.utils.data import DataLoader

import wds_tfrec as wt
from wds_tfrec.backends import agreement
from wds_tfrec.backends.callers import Wrapping

RANKS, RECORDS = 3, 1200
PROGRAMS, WITH_WORKERS, WITH_A_STORE = {}, {}, {}
# All programs run in one job. So many would now and then take each other's keys, and go uncompared.
agreement._TOPIC_KEYS = agreement._KEYS_OF_A_RANK = 1 << 48
FOLDER, STORE = sys.argv[1:3]
PATHS = [f"{FOLDER}/train/part-{shard:03d}.tfrecord" for shard in range(4)]
OTHER_PATHS = [path.replace("train", "other") for path in PATHS]


def among(programs):
    return lambda program: programs.setdefault(program.__name__, program)


def data(paths=PATHS, batch=5, **options):
    return wt.TFRecordDataset(paths, features=ID, **options).shuffle(100).batched(batch)


def stock(dataset, workers=2, **options):
    return DataLoader(dataset, None, num_workers=workers, **options)


def read(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def train(batches):
    """With a collective in each step, so a rank that failed alone would leave the others there."""
    steps = [wt.gather(batch["id"].tolist()) for batch in batches]
    return len({number for step in steps for number in step})


def in_turn(rank, work):
    """Each rank does all its work before the next one starts."""
    results = []
    for turn in range(RANKS):
        results.append(attempt(work) if turn == rank else None)
        wt.gather([])
    return results[rank]


def attempt(work):
    try:
        return work()
    except ValueError as error:
        # A DataLoader that raised lies in a cycle, and may hang the next worker that collects it.
        traceback.clear_frames(error.__traceback__)
        return str(error)


def host_copy(rank):
    return [path.replace("train", f"host-{rank}") for path in PATHS]


@among(PROGRAMS)
def seed(rank):
    return train(wt.Loader(data(seed=42 + rank)))


@among(PROGRAMS)
def seed_in_a_bare_loop(rank):
    return train(data(seed=int(rank == 2)))


@among(PROGRAMS)
def seed_with_the_true_rank_given(rank):
    return train(wt.Loader(data(seed=rank, rank=rank, world_size=RANKS)))


@among(PROGRAMS)
def seed_in_other_folders(rank):
    return train(wt.Loader(data(host_copy(rank), seed=rank)))


@among(PROGRAMS)
def seed_of_a_source(rank):
    sources = [wt.TFRecordDataset(each, features=ID, seed=rank) for each in (PATHS, OTHER_PATHS)]
    return train(wt.Loader(wt.mix(sources).shuffle(100).batched(5)))


@among(PROGRAMS)
def order_of_shards(rank):
    return train(wt.Loader(data(PATHS[::-1] if rank == 1 else PATHS)))


@among(PROGRAMS)
def shard_missing_on_a_host(rank):
    return train(wt.Loader(data(host_copy(rank)[rank == 1 :])))


@among(PROGRAMS)
def shards_split_by_hand(rank):
    return train(wt.Loader(data(PATHS[rank : rank + 1])))


@among(PROGRAMS)
def batch_size(rank):
    return train(wt.Loader(data(batch=4 if rank else 5)))


@among(PROGRAMS)
def verbs(rank):
    dataset = wt.TFRecordDataset(PATHS, features=ID)
    return train(wt.Loader((dataset.shuffle(100) if rank else dataset).batched(5)))


@among(PROGRAMS)
def epoch(rank):
    loader = wt.Loader(data())
    if rank == 0:
        loader.set_epoch(3)
    return train(loader)


@among(PROGRAMS)
def epoch_in_a_later_pass(rank):
    loader = wt.Loader(data(batch=40))
    train(loader)
    if rank == 0:
        loader.set_epoch(3)
    return train(loader)


@among(PROGRAMS)
def state_on_one_rank_and_then_on_all(rank):
    first, loader = wt.Loader(data()), wt.Loader(data())
    train(islice(first, 10))
    if rank == 0:
        loader.load_state_dict(first.state_dict())
    refusal = attempt(lambda: train(loader))
    loader.load_state_dict(first.state_dict())
    return [refusal, train(loader)]


@among(PROGRAMS)
def more_than_a_look(rank):
    loader = wt.Loader(data(batch=2))
    batches = iter(loader) if rank == 0 else iter(())
    read(islice(batches, 6))
    return train(loader)


@among(PROGRAMS)
def more_than_a_look_in_a_bare_loop(rank):
    dataset = data()
    if rank == 0:
        read(dataset)
    return train(wt.Loader(dataset))


@among(PROGRAMS)
def seed_with_no_collective(rank):
    loader = wt.Loader(data(seed=rank))
    return [in_turn(rank, lambda: len(read(loader))) for _ in range(2)]


@among(PROGRAMS)
def epoch_with_no_collective(rank):
    loader = wt.Loader(data())
    loader.set_epoch(rank)
    return [in_turn(rank, lambda: len(read(loader))) for _ in range(2)]


@among(PROGRAMS)
def uniqueness(rank):
    report = wt.check_uniqueness(wt.Loader(data(seed=rank)))
    return [report.ok, report.duplicates > 0]


@among(PROGRAMS)
def fine_seed_that_orders_nothing(rank):
    return train(wt.Loader(wt.TFRecordDataset(PATHS, features=ID, seed=rank).batched(50)))


@among(PROGRAMS)
def fine_other_folders(rank):
    return train(wt.Loader(data(host_copy(rank))))


@among(PROGRAMS)
def fine_looks_and_a_resume(rank):
    first, loader = wt.Loader(data()), wt.Loader(data())
    first.set_epoch(2)
    for batches in (1, 3, 2) * (rank == 0):
        read(islice(loader, batches))
    loader.load_state_dict(first.state_dict())
    return train(loader)


@among(PROGRAMS)
def fine_evaluation_by_one_rank(rank):
    base = wt.TFRecordDataset(PATHS, features=ID)
    loader, seen = wt.Loader(base.shuffle(100).batched(40)), []
    for _ in range(2):
        if rank == 0:
            read(wt.Loader(data(OTHER_PATHS, seed=9)))
            read(base.batched(7))
            read(wt.Loader(data(rank=0, world_size=1)))
        seen.append(train(loader))
    return min(seen)


@among(PROGRAMS)
def fine_phases_of_one_loop(rank):
    for epoch in range(3):
        for paths in [OTHER_PATHS] * (rank == 0) + [PATHS]:
            seen = read(wt.Loader(data(paths, batch=40, seed=epoch)))
    return len(set(wt.gather(seen)))


@among(PROGRAMS)
def fine_pass_by_one_rank_and_set_epoch(rank):
    loader = wt.Loader(data(batch=40))
    if rank == 0:
        read(loader)
    loader.set_epoch(0)
    return min(train(loader), train(loader))


@among(PROGRAMS)
def fine_paces(rank):
    kept, bare, long = wt.Loader(data(batch=40)), data(batch=40), wt.Loader(data())

    def work():
        for epoch in range(3):
            read(kept), read(bare), read(islice(long, 9 + 20 * epoch))
            seen = read(wt.Loader(data(batch=40, seed=epoch)))
        return seen

    return len(set(wt.gather(in_turn(rank, work))))


@among(PROGRAMS)
def fine_groups_that_give_their_ranks(rank):
    """Two ranks of a tensor-parallel group get the same rows, and each reads all of another."""
    read(wt.Loader(data(seed=rank, rank=0, world_size=1)))
    return len(set(wt.gather(read(wt.Loader(data(rank=rank // 2, world_size=2))))))


@among(PROGRAMS)
def fine_side_by_side(rank):
    loaders = [wt.Loader(data(each, 20, seed=n)) for n, each in enumerate([PATHS, OTHER_PATHS] * 2)]
    for _ in range(2):  # each rank takes them in another order
        seen = train(
            batches[-rank] for batches in zip(*loaders[rank:], *loaders[:rank], strict=True)
        )
    return seen


@among(PROGRAMS)
def fine_two_batch_sizes(rank):
    dataset = wt.TFRecordDataset(PATHS, features=ID).shuffle(100)
    small, large = (wt.Loader(dataset, batch_size=size) for size in (20, 40))
    return min(train(each) for each in ([small, large] * 2))


@among(PROGRAMS)
def fine_pass_within_a_pass(rank):
    dataset, seen = data(), []
    for step, batch in enumerate(dataset):
        seen += wt.gather(read([batch]))
        if step == 5:
            train(islice(dataset, 6))
    return len(set(seen))


@among(PROGRAMS)
def fine_copy_for_one_rank(rank):
    dataset = data(batch=40)
    if rank == 0:
        own = copy.deepcopy(dataset)
        own.set_epoch(7)
        read(own)
    return train(dataset)


@among(PROGRAMS)
def fine_states_of_ranks_that_keep_no_step(rank):
    first, loader = (wt.Loader(data(equal_steps=False)) for _ in range(2))
    seen = read(islice(first, 10 * rank))
    loader.load_state_dict(first.state_dict())
    return len(set(wt.gather(seen + read(loader))))


@among(PROGRAMS)
def filter_of_each_rank(rank):
    dataset = wt.TFRecordDataset(PATHS, features=ID).select(lambda s: s["id"] % RANKS == rank)
    return train(wt.Loader(dataset.select(lambda s: s["id"] >= 100 * rank).shuffle(50).batched(5)))


@among(WITH_WORKERS)
def fine_workers_of_an_unshuffled_pass(rank):
    dataset = wt.TFRecordDataset(PATHS, features=ID).batched(40)
    return train(wt.Loader(dataset, num_workers=2 if rank else 0))


@among(WITH_WORKERS)
def uniqueness_in_stock_workers(rank):
    report = wt.check_uniqueness(stock(data(seed=rank)), id_fn=lambda batch: batch["id"])
    return [report.ok, report.duplicates > 0]


@among(WITH_WORKERS)
def seed_in_our_workers(rank):
    return train(wt.Loader(data(seed=rank), num_workers=1))


@among(WITH_WORKERS)
def number_of_workers(rank):
    return train(wt.Loader(data(), num_workers=2 if rank else 0))


def until_it_fails(rank, loader):
    """Workers read ahead of the loop, so ranks may hear of a dispute at different steps."""
    return [in_turn(rank, lambda: len(read(loader))) for _ in range(2)][-1]


@among(WITH_WORKERS)
def seed_in_stock_workers(rank):
    return until_it_fails(rank, stock(data(seed=rank)))


@among(WITH_WORKERS)
def seed_in_spawned_workers(rank):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["wds_tfrec.loader"])
    return until_it_fails(rank, stock(data(seed=rank), 1, multiprocessing_context=context))


@among(WITH_WORKERS)
def epoch_in_stock_workers(rank):
    dataset = data()
    dataset.set_epoch(rank)
    return in_turn(rank, lambda: len(read(stock(dataset))))


@among(WITH_WORKERS)
def fine_stock_workers(rank):
    seen = []
    for loader in stock(data(batch=20)), stock(data(batch=20), persistent_workers=True):
        if rank == 0:
            next(iter(loader))
        in_turn(rank, lambda loader=loader: [read(loader) for _ in range(2)])
        seen.append(train(loader))
    return min(seen)


@among(WITH_A_STORE)
def fine_read_ahead_that_differs(rank):
    """A wrapper's thread gets further on some ranks than on others before the loop leaves."""
    loader = wt.Loader(data())
    with mock.patch("wds_tfrec.loader.loader.wrapping", lambda: Wrapping(ahead=8)):
        for epoch in range(RANKS):
            read(islice(loader, 15 if rank == epoch else 8))
            loader.set_epoch(epoch + 1)
        return train(loader)


@among(WITH_A_STORE)
def keys_of_many_passes(rank):
    store = dist.distributed_c10d._get_default_store()
    wt.gather([])
    before, loader = store.num_keys(), wt.Loader(data(batch=100))
    with mock.patch.multiple(agreement, _TOPIC_KEYS=4, _KEYS_OF_A_RANK=2):
        for epoch in range(20):
            read(loader), read(data(batch=100, seed=epoch))
    wt.gather([])
    return store.num_keys() - before


@among(WITH_A_STORE)
def fine_group_made_again(rank):
    loader = wt.Loader(data(batch=20))
    train(loader)
    batches = iter(loader)
    seen = read(islice(batches, 5))
    join_again(rank, "second")
    seen += read(batches)
    return min(len(set(wt.gather(seen))), train(loader))


@among(WITH_A_STORE)
def seed_of_a_dataset_that_is_older_than_its_group(rank):
    dataset = data(seed=rank)
    join_again(rank, "third")
    return until_it_fails(rank, stock(dataset))


@among(WITH_A_STORE)
def fine_store_that_has_gone(rank):
    """As when the rank that holds it finishes first."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = wt.gather([server.port])[0]
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), **place_of(rank))
    dataset = data(batch=40)
    train(dataset)
    del server
    wt.gather([])
    seen = min(train(stock(dataset)), train(wt.Loader(dataset)))
    join_again(rank, "last")
    return seen


def place_of(rank):
    return {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=120)}


def join(rank, name):
    if STORE == "file":
        return dist.init_process_group("gloo", f"file://{FOLDER}/{name}", **place_of(rank))
    store = dist.PrefixStore(name, dist.TCPStore("127.0.0.1", int(os.environ["STORE_PORT"])))
    dist.init_process_group("gloo", store=store, **place_of(rank))


def join_again(rank, name):
    wt.gather([])
    dist.destroy_process_group()
    join(rank, name)


def run(rank, programs):
    outcomes = {}
    for name, program in programs.items():
        outcomes[name] = wt.gather([attempt(lambda program=program: program(rank))])
    if rank == 0:
        print(json.dumps(outcomes), flush=True)


def gloo_rank(rank, ports):
    os.environ["STORE_PORT"] = str(ports.get())
    join(rank, "first")
    run(rank, (PROGRAMS if STORE == "tcp" else {"seed": seed}) | WITH_WORKERS | WITH_A_STORE)
    dist.destroy_process_group()


def xla_rank(_):
    import torch_xla

    run(torch_xla.runtime.global_ordinal(), PROGRAMS)


if __name__ == "__main__":
    write_shards(Path(FOLDER, "train"), [RECORDS // 4] * 4)
    write_shards(Path(FOLDER, "other"), [RECORDS // 4] * 4, first=RECORDS)
    for host in range(RANKS):
        shutil.copytree(f"{FOLDER}/train", f"{FOLDER}/host-{host}")
    if STORE == "xla":
        import torch_xla

        torch_xla.launch(xla_rank)
    else:
        fork = multiprocessing.get_context("fork")
        ports = fork.SimpleQueue()
        ranks = [fork.Process(target=gloo_rank, args=(rank, ports)) for rank in range(RANKS)]
        for process in ranks:
            process.start()
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for _ in ranks:
            ports.put(server.port)
        for process in ranks:
            process.join()
        sys.exit(any(process.exitcode for process in ranks))
