"""Tells remote shards that were written anew from ones that were only copied.

A fingerprint holds the content of local shards, but only the names and counts of remote ones. So a
state also notes their versions.
"""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..compile.recipe import Recipe
from ..dataset.source import key_of
from ..index import Catalog
from ..index.counts_file import describe_counts
from ..index.files import file_identity
from ..index.versions import some_of, versions_of
from ..plan.seeds import derive
from .refusing import refuse

_DIGITS = 128  # for all sampled versions together
_UNKNOWN = "-"


class _Content(NamedTuple):
    names: str  # a digest of the file names, the counts that were given, and the subset
    listed: str  # a digest of all versions, if the manifest has them
    sampled: str  # a word for the version that each of some shards has now

    def compare(self, other: _Content) -> bool | None:
        """Whether the two are the same, or None if there is no telling."""
        words = [self.listed, *self.sampled.split()], [other.listed, *other.sampled.split()]
        known = [pair for pair in zip(*words, strict=False) if _UNKNOWN not in pair]
        return all(a == b for a, b in known) if known and self.names == other.names else None


_contents = WeakKeyDictionary[Catalog, _Content]()  # since each takes some requests


def describe_content(recipe: Recipe) -> dict[str, list[Any]]:
    """For each remote source, by its name in a state."""
    return {key: [own.seed, *_content_of(own.catalog)] for key, own in _remote(recipe).items()}


def same_content(recipe: Recipe, saved: Any, *, has_position: bool) -> set[str]:
    """The sources that have the saved seed and content, wherever they lie now."""
    same = set()
    for key, own in _remote(recipe).items():
        match saved.get(key) if isinstance(saved, dict) else saved:
            case None:
                continue
            case [int() as seed, str() as names, str() as listed, str() as sampled]:
                is_same = _content_of(own.catalog).compare(_Content(names, listed, sampled))
            case _:
                refuse("its versions of the shards are damaged")
        if is_same is False and has_position:
            refuse(
                f"the shards of {f'the source {key!r}' if key else 'the dataset'} have been "
                "written anew since, so its position means other records. To go on with a new "
                "pass, load no state, and call set_epoch"
            )
        if is_same and seed == own.seed:
            same.add(key)
    return same


def _remote(recipe: Recipe) -> dict[str, Recipe]:
    members = recipe.members or [("", recipe)]
    return {key_of(name): own for name, own in members if not own.catalog.is_local}


def _content_of(catalog: Catalog) -> _Content:
    if catalog not in _contents:
        found = versions_of(catalog.storage, some_of(catalog.urls))
        digits = min(_DIGITS // len(found), 16)
        listed = [shard.version for shard in catalog.indexes or ()] if catalog.is_given else [None]
        _contents[catalog] = _Content(
            _digest([*map(file_identity, catalog.urls), describe_counts(catalog)]),
            _digest(listed) if all(listed) else _UNKNOWN,
            " ".join(_digest(version)[:digits] if version else _UNKNOWN for version in found),
        )
    return _contents[catalog]


def _digest(value: object) -> str:
    return f"{derive(value):016x}"
