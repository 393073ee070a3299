"""Show what shards hold, with a `features=` declaration to paste."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ..errors import DataError, printable
from ..storage import Storage, parent, redact
from .common import add_data_arguments, counted, print_json

if TYPE_CHECKING:
    from .sampling import Sample
    from .survey import Profile, Survey

_WIDEST_COLUMN = 40
_MISSING_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--all", action="store_true", help="read every record, not a sample")


def run(arguments: argparse.Namespace) -> int:
    from .declaring import declare
    from .sampling import Sample
    from .shards import locate
    from .survey import Survey

    catalog, missing, _ = locate(Storage(storage_options=arguments.storage_options), arguments.urls)
    survey = Survey()
    sample = Sample(catalog, survey.add, everything=arguments.all)
    total, accuracy = sample.total()
    others = sample.records - survey.examples
    # Some records of another message can pass for Examples.
    profiles, shapes = (
        survey.in_order() if survey.examples >= others else [],
        survey.stated_shapes(),
    )
    record_type = "SequenceExample" if any(p.is_list for p in profiles) else "Example"
    if others > survey.examples or not sample.records:
        record_type = "other" if others else "none"
    report = {
        "shards": len(catalog.urls),
        "compression": sorted(sample.compressions),
        "records": total,
        "records_accuracy": accuracy,
        "sampled": not sample.is_complete,
        "shards_read": sample.shards,
        "records_read": sample.records,
        "record_type": record_type,
        "features": [_describe(profile, shapes) for profile in profiles],
        "declaration": declare(survey, sample.is_complete) if profiles else None,
        "damage": [vars(error) for error in [*missing, *sample.damage]],
        "notes": _gap_notes(missing) + _notes(sample, survey),
    }
    if arguments.json:
        print_json(report)
    else:
        print("\n\n".join(filter(None, _sections(report))))
    return 1 if missing or sample.damage else 0


def _describe(profile: Profile, stated_shapes: list[list[int]]) -> dict[str, Any]:
    from .survey import raw_array

    content = [str(profile.numbers)] if profile.numbers.ends else []
    if "bytes" in profile.kinds:
        content.append(profile.content.describe())
        if raw := raw_array(profile, stated_shapes):
            content.append(f"likely a raw array, perhaps {raw.dtype} {list(raw.shape)}")
    return {
        "name": profile.name,
        "kinds": sorted(profile.kinds),
        "steps": profile.steps.ends if profile.is_list else None,
        "lengths": profile.lengths.ends or [0, 0],
        "present": profile.present,
        "content": "; ".join(content),
    }


def _gap_notes(missing: list[DataError]) -> list[str]:
    notes = [f"Fault: {error}" for error in missing[:_MISSING_SHOWN]]
    if missing:
        notes.append(
            f"The figures above leave out {counted(len(missing), 'missing shard')}. "
            "`wds-tfrec verify` lists all faults."
        )
    return notes


def _notes(sample: Sample, survey: Survey) -> list[str]:
    from .declaring import literal
    from .shards import tfds_splits

    notes = [f"Fault: {error}" for error in sample.damage]
    if notes:
        notes.append("A shard was read only up to its fault. `wds-tfrec verify` lists all faults.")
    elif not sample.is_complete:
        notes.append(
            "This is a sample, and other records may differ from it. --all reads every record."
        )
    if others := sample.records - survey.examples:
        start = (
            "" if survey.others.kind != "binary" else f", starting {survey.others.example[:24]!r}"
        )
        notes.append(
            f"{others:,} of the {sample.records:,} records read are no Example or SequenceExample: "
            f"{survey.others.describe()}{start}"
        )
        notes.append('Pass parse="raw" for their bytes, or a protobuf class or function as parse=.')
    if splits := tfds_splits(sample.catalog):
        folder = literal(redact(parent(sample.catalog.urls[0])))
        split = literal("train" if "train" in splits else splits[0])
        notes.append("These shards are in a TFDS folder, which has their shapes and types. Use:")
        notes.append(f"    wt.from_tfds({folder}, {split})")
    return notes


def _sections(report: dict[str, Any]) -> list[str]:
    accuracy = "" if report["records_accuracy"] == "exact" else f"{report['records_accuracy']} "
    facts = [
        ["shards", f"{report['shards']:,}"],
        ["compression", ", ".join(report["compression"])],
        ["records", f"{accuracy}{report['records']:,}"],
        ["record type", report["record_type"]],
    ]
    if report["sampled"]:
        read = counted(report["records_read"], "record"), counted(report["shards_read"], "shard")
        facts.append(["sample", "{} from the start of {}".format(*read)])
    rows = [
        [
            feature["name"],
            ", ".join(feature["kinds"]) or "none",
            (f"{_span(feature['steps'])} steps of " if feature["steps"] else "")
            + _span(feature["lengths"]),
            f"{feature['present']}/{report['records_read']}",
            feature["content"],
        ]
        for feature in report["features"]
    ]
    return [
        _table(facts),
        _table([["feature", "kind", "length", "present", "content"], *rows]) if rows else "",
        "\n".join(map(printable, report["notes"])),
        report["declaration"],
    ]


def _span(ends: list[int]) -> str:
    return " to ".join(map(str, dict.fromkeys(ends)))


def _table(rows: list[list[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
