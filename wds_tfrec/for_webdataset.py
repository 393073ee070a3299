"""Stages that bring TFRecords and XLA ranks to an existing `wds.DataPipeline`."""

from __future__ import annotations

import hashlib
import os
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import webdataset as wds

from .engine.lanes import Lane
from .engine.samples import key_of, sample_of
from .engine.shards import ShardReader
from .features import Parser, make_parser
from .format import MAX_RECORD_SIZE, Records
from .index import Catalog
from .plan.runs import UNCOUNTED, Visit
from .stages.seeded_keys import SeededKey
from .stages.splitting import SplitByCore
from .stages.tally import Handler, Tally
from .storage import Storage
from .storage.urls import unsigned

Stage = Callable[[Iterable[Any]], Iterator[Any]]


def split_by_core(*, rank: int | None = None, world_size: int | None = None) -> Stage:
    """Keeps this XLA core's or this rank's shards. It also serves as `nodesplitter=`."""
    return SplitByCore(rank, world_size)


def tfrecord_to_samples(
    *,
    features: Any = None,
    parse: Any = "example",
    handler: Handler = wds.reraise_exception,
    verify: bool = True,
    max_record_size: int = MAX_RECORD_SIZE,
    max_skips: int = 1000,
    **storage_settings: Any,
) -> Stage:
    """Takes the place of `wds.tarfile_to_samples()`: shards in, samples out."""
    storage = Storage(**storage_settings)
    options = {"verify": verify, "max_record_size": int(max_record_size)}
    return partial(_samples, storage, make_parser(features, parse), handler, max_skips, options)


def _samples(
    storage: Storage,
    parser: Parser,
    handler: Handler,
    max_skips: int,
    options: dict[str, Any],
    shards: Iterable[Any],
) -> Iterator[dict[str, Any]]:
    tally = Tally(warnings.warn, max_skips)
    for shard in shards:
        url = os.fspath(shard["url"] if isinstance(shard, dict) else shard)
        for sample in _samples_or_errors(storage, parser, options, url):
            if not isinstance(sample, Exception):
                yield sample
            elif not tally.handle(handler, sample):
                return


def _samples_or_errors(
    storage: Storage, parser: Parser, options: dict[str, Any], url: str
) -> Iterator[dict[str, Any] | Exception]:
    catalog = Catalog(storage, [url])
    # This stage never sees the whole list, so a hash stands for the shard's place in it.
    shard = hashlib.blake2b(os.fsencode(unsigned(url)), digest_size=8).hexdigest()
    with closing(ShardReader(catalog, **options)) as reader:
        for piece in Lane(reader, [Visit(0, range(UNCOUNTED))]):
            if isinstance(piece, Exception):
                yield piece
            elif isinstance(piece, Records):
                for place, payload in zip(piece.places().tolist(), piece, strict=True):
                    seed = random.getrandbits(64) if parser.random else 0
                    sample = sample_of(parser, payload, seed, place, catalog.names)
                    if isinstance(sample, dict):
                        key = key_of(shard, place[1])
                        sample["__key__"] = SeededKey(key, seed) if parser.random else key
                    yield sample
