"""The packing section: ours from files, against Grain's packers on the same documents in memory."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from statistics import median
from typing import Any

import numpy as np
from passes import take_turns, time_passes
from processes import prepare, send
from report import Row, against, spread, verdict
from workloads import OURS, RECORDS, shards

LENGTH, BATCH, BUFFER, GRAIN_BINS = 2048, 8, 1000, 128
GRAIN, SHUFFLED = "Grain", f"{OURS}, shuffled"


def documents(rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """None is longer than a row, since Grain's first fit refuses those."""
    zipf = np.cumsum(1 / np.arange(1, 32_001))
    for length in rng.lognormal(np.log(500), 1, RECORDS["documents"]).clip(1, LENGTH):
        yield {"input_ids": np.searchsorted(zipf, rng.random(int(length)) * zipf[-1]).tolist()}


def packing(options: Namespace) -> tuple[str, list[Row]]:
    prepare("documents")
    loaders, rows = [OURS, SHUFFLED, *([] if options.only else [GRAIN])], []
    for split, least_fill in (False, 0.985), (True, 0.99):
        entries = [{"loader": loader, "split": split} for loader in loaders]
        found = dict(zip(loaders, take_turns("packing.run", entries, options), strict=True))
        for loader, result in found.items():
            row = {"split": str(split), "loader": loader, "full": f"{result['fill']:.2%}"}
            row["M tokens/s"] = spread([rate / 1e6 for rate in result["rates"]])
            if loader != GRAIN:
                row["full"] += f" ({verdict(f'{least_fill:.1%}', result['fill'] >= least_fill)})"
            if loader != GRAIN and GRAIN in found:
                ratio = median(result["rates"]) / median(found[GRAIN]["rates"])
                row[f"ours / {GRAIN}"] = against(ratio, 10 if loader == OURS else None)
            rows.append(row)
    caption = (
        f"Real tokens per second of CPU time on one core, in rows of {LENGTH:,} and batches of "
        f"{BATCH}. The documents' lengths are log-normal, with a median of 500 and a sigma of 1, "
        f"up to a row. {OURS} reads, checks and parses files; its shuffle is of {BUFFER:,} rows."
    )
    if GRAIN in found:
        caption += (
            f" Grain {found[GRAIN]['version']} starts from arrays in memory, with first fit over "
            f"{GRAIN_BINS} bins or concat-then-split, and does not shuffle."
        )
    return caption, rows


def run(loader: str, split: bool, seconds: float) -> None:
    """A runner: looks at one pass, and then times whole passes for each line of its input."""
    batches, segments = _grain(split) if loader == GRAIN else _ours(split, loader == SHUFFLED)
    tokens = slots = total = 0
    for batch in batches:
        is_real = np.asarray(batch[segments]) != 0
        tokens, slots = tokens + int(is_real.sum()), slots + is_real.size
        total += int(np.asarray(batch["input_ids"])[is_real].sum())
    send({"fill": tokens / slots, "sum": total, "version": version(loader.split(",")[0])})
    time_passes(batches, tokens, seconds)


def our_rows(urls: list[str], split: bool) -> Any:
    import wds_tfrec as wt

    features = {"input_ids": wt.Feature("int32", (-1,))}
    return wt.TFRecordDataset(urls, features=features).pack({"input_ids": LENGTH}, split=split)


def _ours(split: bool, is_shuffled: bool) -> tuple[Iterable[Any], str]:
    import wds_tfrec as wt

    rows = our_rows(shards("documents"), split)
    rows = rows.shuffle(BUFFER) if is_shuffled else rows
    return wt.Loader(rows.batched(BATCH)), "input_ids/segments"


def _grain(split: bool) -> tuple[Iterable[Any], str]:
    import grain

    stored = documents(np.random.default_rng(0))  # as make_data.py seeds it
    arrays = [{"input_ids": np.array(each["input_ids"], np.int32)} for each in stored]
    no_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # they only slow one core
    source = grain.MapDataset.source(arrays).to_iter_dataset(no_threads)
    lengths = {"input_ids": LENGTH}
    if split:
        rows = grain.experimental.ConcatThenSplitIterDataset(source, length_struct=lengths)
    else:
        rows = grain.experimental.FirstFitPackIterDataset(
            source, length_struct=lengths, num_packing_bins=GRAIN_BINS
        )
    return rows.batch(BATCH), "input_ids_segment_ids"
