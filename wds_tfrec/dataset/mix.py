"""`mix`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..backends.agreement import Agreement
from ..compile.compiler import compile_recipe
from ..compile.recipe import Recipe
from ..index import Catalog
from ..index.catalog import CURES
from ..plan.seeds import derive
from .chain import TFRecordDataset
from .common_facts import kind_of
from .places import Places

Name = str | int


def mix(
    datasets: Mapping[str, TFRecordDataset] | Sequence[TFRecordDataset],
    weights: Mapping[str, float] | Sequence[float] | None = None,
) -> TFRecordDataset:
    """One dataset of several, in which each has its weight's share of the items.

    Without weights, an epoch is each item of each source once. Each item gets a `__source__`.
    """
    sources = _named(datasets)
    first = next(iter(sources.values()))
    for name, source in sources.items():
        _check(name, source, first)
    recipes = [source._recipe for source in sources.values()]
    urls = [url for recipe in recipes for url in recipe.catalog.urls]
    recipe = replace(
        first._recipe,
        catalog=Catalog(first._recipe.catalog.storage, urls, scan=True),
        parser_is_user_code=False,
        shardshuffle=None,
        seed=derive(sorted({recipe.seed for recipe in recipes})),
        equal_steps=all(recipe.equal_steps for recipe in recipes),
        interleave=None,
        max_skips=max(recipe.max_skips for recipe in recipes),
        length=None,
        verbs=(),
        members=tuple(zip(sources, recipes, strict=True)),
        weights=None if weights is None else _in_order(weights, list(sources)),
    )
    compile_recipe(recipe)  # a source that can't be mixed fails here
    mixed = object.__new__(TFRecordDataset)
    mixed._recipe, mixed._ranks, mixed._places = recipe, first._ranks, Places()
    mixed._selection, mixed._agreement = None, Agreement(kind_of(recipe.catalog))
    return mixed


def _named(datasets: Any) -> dict[Name, TFRecordDataset]:
    if isinstance(datasets, Mapping):
        if wrong := [name for name in datasets if not isinstance(name, str) or name[:1] in "#"]:
            raise TypeError(f"A source's name must be text with no # in front, not {wrong[0]!r}.")
    elif not isinstance(datasets, (list, tuple)):
        raise TypeError(f"mix takes a list or a dict of datasets, not {type(datasets).__name__}.")
    if not datasets:
        raise ValueError("mix needs at least one dataset.")
    return dict(datasets if isinstance(datasets, Mapping) else enumerate(datasets))


def _check(name: Name, source: Any, first: TFRecordDataset) -> None:
    if not isinstance(source, TFRecordDataset):
        raise TypeError(f"The source {name!r} is a {type(source).__name__}, not a TFRecordDataset.")
    recipe: Recipe = source._recipe
    if recipe.members:
        raise ValueError(f"The source {name!r} is a mix. Mix all sources at once.")
    if recipe.has_hook or recipe.split_by == "shards":
        raise ValueError(f"The source {name!r} is split by shards, and a mix is split by items.")
    if not recipe.can_count:
        raise ValueError(f"The source {name!r} has no counts. {CURES}, or use .counted(path).")
    if source._ranks.given not in (None, first._ranks.given):
        raise ValueError(f"The source {name!r} has another rank= or world_size= than the first.")


def _in_order(weights: Any, names: list[Name]) -> tuple[float, ...]:
    if isinstance(weights, Mapping):
        if strangers := [name for name in weights if name not in names]:
            raise ValueError(f"There is a weight for {strangers[0]!r}, and no such source.")
        if lacking := [name for name in names if name not in weights]:
            raise ValueError(f"The source {lacking[0]!r} has no weight. 0 pauses it.")
        weights = [weights[name] for name in names]
    weights = weights.tolist() if hasattr(weights, "tolist") else list(weights)
    if len(weights) != len(names):
        raise ValueError(f"There are {len(weights)} weights for the {len(names)} sources {names}.")
    for name, weight in zip(names, weights, strict=True):
        if not (isinstance(weight, numbers.Real) and math.isfinite(weight) and float(weight) >= 0):
            raise ValueError(f"The source {name!r} needs a weight of 0 or more, not {weight!r}.")
    if not any(weights):
        raise ValueError(f"The sources {names} all have the weight 0.")
    return tuple(map(float, weights))
