"""Stages that bring TFRecords and XLA ranks to an existing `wds.DataPipeline`."""

from __future__ import annotations

import hashlib
import os
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import webdataset as wds

from .backends.ranks import RankFinder
from .dataset.tally import Tally
from .errors import DataError, ParseError
from .features import Parser, make_parser
from .format import MAX_RECORD_SIZE, RecordReader
from .stages.verbs import Handler
from .storage import Storage, redact
from .storage.urls import unsigned

Stage = Callable[[Iterable[Any]], Iterator[Any]]


def split_by_core(*, rank: int | None = None, world_size: int | None = None) -> Stage:
    """Keeps this XLA core's or this rank's shards. It also serves as `nodesplitter=`."""
    return partial(_split, RankFinder(rank, world_size))


def _split(finder: RankFinder, shards: Iterable[Any]) -> Iterator[Any]:
    rank, ranks = finder.find()
    yield from islice(shards, rank, None, ranks)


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
    name = redact(url)
    # This stage never sees the whole list, so a hash stands for the shard's place in it.
    place = hashlib.blake2b(os.fsencode(unsigned(url)), digest_size=8).hexdigest()
    try:
        with RecordReader(storage.open(url), name, **options) as reader:
            while True:
                try:
                    records = reader.read()
                except DataError as error:
                    storage.forget(url)
                    yield error
                    continue
                if not len(records):
                    if reader.first_damage:  # reading on has completed the copy
                        storage.forget(url)
                    return
                for (_, number, offset, _), payload in zip(
                    records.places().tolist(), records, strict=True
                ):
                    try:
                        sample = parser.sample(
                            payload, random.getrandbits(64) if parser.random else 0
                        )
                    except ParseError as error:
                        yield DataError(str(error), name, number, offset)
                    else:
                        yield {**sample, "__url__": name, "__key__": f"{place}:{number}"}
    except OSError as error:
        yield error
