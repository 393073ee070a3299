"""What names such as "train-00003-of-00008" tell of the shards that should be there."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import printable
from .globs import Match, Tree, fits
from .urls import shown

_NAME = re.compile(r"(.*?)(?<!\d)(\d{1,9})([-_]of[-_]0*([1-9]\d{0,6})(?!\d))(.*)", re.ASCII)
# What may differ among the shards of one set: a hash of the content, and compression.
_VARYING = re.compile(r"^-[0-9a-f]{8,}|\.(gz|gzip|zlib|zz)$")
_NAMES_SHOWN = 5


class _Member(NamedTuple):
    match: Match
    digits: str
    start: str  # of its name, before the digits
    end: str


class NumberedSet(NamedTuple):
    size: int
    members: list[_Member]

    def absent(self, tree: Tree) -> list[str]:
        """The names that are not among the members. Numbers start at 0 or at 1."""
        found = {int(member.digits) for member in self.members}
        if max(found) > self.size:  # so the names mean something else
            return []
        model = min(self.members, key=lambda member: len(member.digits))

        def name(number: int) -> str:
            return f"{model.start}{number:0{len(model.digits)}}{model.end}"

        def exists(number: int) -> bool:
            children = tree.children(model.match.folder, [name(number)])
            return any(child.name == name(number) for child in children)

        ends = found & {0, self.size} or {self.size if exists(self.size) else 0}
        return [name(number) for number in sorted({*range(1, self.size), *ends} - found)]

    def describe_gap(self, missing: list[str]) -> str:
        return (
            f"has {len(self.members):,} of the {self.size:,} shards that are named like "
            f"{shown(self.members[0].match.url)}, and lacks {listed(missing)}."
        )


def numbered_sets(matches: Iterable[Match]) -> Iterator[tuple[tuple[str, str], NumberedSet]]:
    """Each set, after what its names have besides their numbers."""
    groups: dict[tuple[str, str, int], list[_Member]] = defaultdict(list)
    for match in matches:
        if "of" in match.name and (parts := _NAME.fullmatch(match.name)):
            member = _Member(match, parts[2], parts[1], parts[3] + parts[5])
            groups[parts[1], _VARYING.sub("", parts[5]), int(parts[4])].append(member)
    for (start, end, size), members in groups.items():
        # One set may be spread over folders. If numbers repeat, each folder has its own.
        is_spread = len({int(member.digits) for member in members}) == len(members)
        by_folder = defaultdict(list)
        for member in members:
            by_folder["" if is_spread else member.match.folder].append(member)
        for some in by_folder.values():
            yield (start, end), NumberedSet(size, some)


def check_sets(tree: Tree, matches: Sequence[Match], glob: str, last_part: str) -> None:
    """Refuses what a broken download or a second run has left, and tells of a part of a set."""
    firsts: dict[object, tuple[int, Match]] = {}
    notices = []
    for stem, found in numbered_sets(matches):
        numbers: dict[int, Match] = {}
        for match, digits, _, _ in found.members:
            size, other = firsts.setdefault((stem, match.folder), (found.size, match))
            if size == found.size:
                other = numbers.setdefault(int(digits), match)
            if other is not match:
                raise ValueError(
                    f"'{shown(glob)}' matches both {shown(other.url)} and {shown(match.url)}, "
                    "which look like two copies of the same data. Delete one set, or narrow the "
                    "pattern; to read both, pass a pattern for each."
                )
        first = found.members[0]
        if last_part.startswith(f"{first.start}{first.digits}{first.end[0]}"):
            continue  # it spells out one number, as each of the many globs from braces may
        if missing := [name for name in found.absent(tree) if fits(name, last_part)]:
            gap = f"'{shown(glob)}' {found.describe_gap(missing)}"
            if 2 * len(found.members) > found.size:
                raise FileNotFoundError(
                    f"{gap} Finish the download or, to read only a part, name its shards with "
                    "braces or in a list."
                )
            notices.append(f"{gap} That is taken as a part that you chose.")
    if notices:
        warnings.warn(notices[0], stacklevel=1)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(printable, names[:_NAMES_SHOWN])) + more
