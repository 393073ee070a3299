"""What a uniqueness check found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from ..errors import printable


@dataclass(frozen=True, kw_only=True)
class Report:
    delivered: int  # real samples, over all ranks
    unique: int
    duplicates: int  # deliveries of a sample beyond its first
    missing: int | None  # None where it is not known what a whole epoch holds
    steps_per_rank: list[int]
    dropped: int  # by plan: partial=False or with_epoch
    filtered: int
    padded: int
    repeats: int  # of the duplicates, those that filled an epoch up
    duplicate_examples: list[dict[str, Any]]  # the first few: an "id", and where it was "seen"
    missing_examples: list[str]
    later_passes: int = 0  # of the unique samples, those that `repeat` or a mix gave once more
    stopped_early: bool = False  # a loader gave the same samples over and over, and might not end

    @property
    def ok(self) -> bool:
        return not self.duplicates and not self.missing

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        lines = [
            f"Delivered {self.delivered} samples, {self.unique} of them unique.",
            f"Steps per rank: {self.steps_per_rank}"
            + (
                " (unequal: a collective in each step would hang)"
                * (len(set(self.steps_per_rank)) > 1)
            ),
        ]
        planned = {"dropped": self.dropped, "filtered out": self.filtered, "padding": self.padded}
        planned["in a later pass"] = self.later_passes
        if any(planned.values()):
            lines.append(
                "By plan: " + ", ".join(f"{n} {what}" for what, n in planned.items() if n) + "."
            )
        if self.duplicates:
            cause = f", {self.repeats} of them repeats that fill the epoch" if self.repeats else ""
            lines.append(f"Found {self.duplicates} duplicates{cause}. The first are:")
            for example in self.duplicate_examples:
                places = [_describe(seen, example["id"]) for seen in example["seen"]]
                lines.append(f"  {example['id']}: {'; '.join(places)}")
        if self.stopped_early:
            lines.append("Stopped early, since the same samples came over and over.")
        if self.missing:
            heading = " No one received, among others:" if self.missing_examples else ""
            lines.append(f"Found {self.missing} missing records.{heading}")
            lines += [f"  {name}" for name in self.missing_examples]
        elif self.missing is None:
            lines.append("Missing records: not known, short of a whole epoch of a TFRecordDataset.")
        if not self.delivered:
            lines.append("No sample arrived, so there was nothing to compare.")
        elif self.ok:
            lines.append("All examples unique.")
        return "\n".join(map(printable, lines))


def _describe(seen: dict[str, Any], name: str) -> str:
    text = f"rank {seen['rank']}"
    if seen["worker"] is not None:
        text += f" worker {seen['worker']}"
    return text if seen["record"] in (None, name) else f"{text} ({seen['record']})"
