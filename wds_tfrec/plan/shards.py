"""Deals whole shards, which needs no counts."""

from __future__ import annotations

from itertools import accumulate

from .lanes import after
from .order import Order
from .runs import Visit, size
from .seeds import derive, permutation
from .steps import Layout, Partition, dealt


def in_order(shards: list[int], order: Order, pass_number: int) -> list[int]:
    seed = derive(order.seed, pass_number)
    if order.shuffles:
        return [shards[place] for place in permutation(seed, len(shards))]
    first = seed % (len(shards) or 1) * order.rotates
    return shards[first:] + shards[:first]


def share_of_shards(shards: list[Visit], layout: Layout) -> list[Visit]:
    """By rank and then by worker. Consumers that must share a shard stride over it."""
    consumer = layout.worker * layout.ranks + layout.rank
    if len(shards) >= layout.consumers:
        return shards[consumer :: layout.consumers]
    first, place = divmod(consumer, len(shards))
    sharers = dealt(layout.consumers, place, len(shards))
    return [shards[place]._replace(numbers=shards[place].numbers[first::sharers])]


def records_of_worker(visits: list[Visit], job: Partition, layout: Layout) -> list[Visit]:
    """A worker's range of its rank's shards. It is just its quota if these are an even share."""
    rank, records = layout.rank, size(visits)
    if records != job.rank_size(rank):
        rank, job = 0, Partition(records, 1, job.workers, job.batch, "free")
    rest = after(visits, sum(job.size(rank, worker) for worker in range(layout.worker)))
    return _first(rest, job.size(rank, layout.worker))


def rotated(visits: list[Visit], seed: int) -> list[Visit]:
    """From a random item round to the one before it, so that a cut leaves out others each time."""
    start = seed % size(visits)
    return [*after(visits, start), *_first(visits, start)]


def _first(visits: list[Visit], items: int) -> list[Visit]:
    starts = accumulate((len(visit.numbers) for visit in visits), initial=0)
    pairs = zip(visits, starts, strict=False)
    return [v._replace(numbers=v.numbers[: items - start]) for v, start in pairs if start < items]
