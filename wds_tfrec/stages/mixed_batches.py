"""Keeps a batch's keys and dtypes from depending on which sources of a mix it happens to hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .forms import Form, differences, form_of, in_order_of
from .origins import SHARD


@dataclass(frozen=True)
class Sources:
    """Those of a mix."""

    names: Sequence[str | int]
    of_shards: Callable[[np.ndarray], np.ndarray]
    lead: int  # the one with the largest share, whose form all batches take

    def of(self, origins: np.ndarray) -> np.ndarray:
        """For each row. It is `len(names)` where a stage has hidden it."""
        return self.of_shards(origins[:, SHARD])

    def names_in(self, origins: np.ndarray) -> list[str | int]:
        return [self.names[n] for n in np.unique(self.of(origins)).tolist() if n < len(self.names)]


class MixedBatches:
    """Holds what one `batched` makes to the form of the lead source, alike in every consumer."""

    def __init__(self, sources: Sources, is_strict: bool) -> None:
        """If not `is_strict`, it only orders keys, since the user's collator may join anything."""
        self._sources, self._is_strict = sources, is_strict
        self._form: Form = None
        self._form_is_of: int | None = None
        self._unseen = set(range(len(sources.names)))

    @property
    def has_unseen_sources(self) -> bool:
        return bool(self._unseen)

    def learn(
        self,
        origins: np.ndarray,
        batch_at: Callable[[np.ndarray], Any],
        batch_of_source: Callable[[int], Any | None],
    ) -> None:
        """Looks at each new source apart, since joining rows would hide a dtype by widening it.

        The functions make a batch of some of these rows, and one of a row from elsewhere.
        """
        of_rows, lead = self._sources.of(origins), self._sources.lead
        new = sorted(self._unseen.intersection(of_rows.tolist()), key=lambda n: n != lead)
        if self._form_is_of is None and new and lead not in new:
            self._compare(lead, batch_of_source(lead))
        for source in new:
            self._compare(source, batch_at(np.flatnonzero(of_rows == source)))
        self._unseen.difference_update(new)

    def conformed(self, batch: Any) -> Any:
        if self._is_strict or self._form is None:
            form = form_of(batch)
            self._form = form if self._form is None else self._form
            self._refuse(form, "Two batches of this mix differ")
        return in_order_of(self._form, batch)

    def _compare(self, source: int, batch: Any | None) -> None:
        if batch is None:  # a filter has left nothing of it
            return
        if self._form_is_of is None:
            self._form, self._form_is_of = form_of(batch), source
        first, other = (self._sources.names[n] for n in (self._form_is_of, source))
        self._refuse(
            form_of(batch), f"The sources {first!r} and {other!r} can't be batched together"
        )

    def _refuse(self, form: Form, problem: str) -> None:
        if self._is_strict and (difference := next(differences(self._form, form), "")):
            raise ValueError(
                f"{problem}: {difference}. Give all items the same keys and dtypes, with "
                "features=, rename or map."
            )
