"""The errors that bad data raises."""

from __future__ import annotations


class DataError(ValueError):
    """A shard or record that can't be used. `offset` counts bytes of the inflated stream."""

    def __init__(
        self,
        reason: str,
        url: str | None = None,
        record: int | None = None,
        offset: int | None = None,
    ) -> None:
        # All four go to `args`, so that the error survives pickling on its way out of a worker.
        super().__init__(reason, url, record, offset)
        self.reason, self.url, self.record, self.offset = reason, url, record, offset

    def __str__(self) -> str:
        place = describe_place(self.url, self.record, self.offset)
        return f"{place}: {self.reason}" if place else self.reason


class StaleError(DataError):
    """Stored counts or offsets that no longer fit. Going on would repeat or lose data."""


class CountError(DataError):
    """A shard has another number of records than its count says."""

    @classmethod
    def of(cls, found: int, count: int, url: str, *place: int) -> CountError:
        reason = (
            f"the shard has {found} records, but its count is {count}. If it has changed, the "
            "count or manifest is stale: count it again."
        )
        return cls(reason, url, *place)


class ParseError(ValueError):
    """A payload that can't be parsed or decoded; the caller knows where it came from.

    `row` is its place among the records that were parsed together.
    """

    def __init__(self, reason: str, row: int = 0) -> None:
        super().__init__(reason)
        self.row = row


class InflateError(Exception):
    """A shard's compressed data is damaged or cut short; the reader knows at which record."""


def name_file(error: OSError, name: str) -> None:
    """Makes both `str` and `repr` show the file. Handlers print `repr`, which omits `filename`."""
    if error.errno is not None and error.strerror is not None:
        if error.filename is None:
            error.filename = name
        error.args = (error.errno, error.strerror, name)
    elif printable(name) not in str(error):
        error.args = (f"{printable(name)}: {error}",)


def describe_place(url: str | None, record: int | None, offset: int | None) -> str:
    parts = [] if url is None else [printable(url)]
    if record is not None:
        parts.append(f"record {record}")
    if offset is not None:
        parts.append(f"byte offset {offset}")
    return ", ".join(parts)


def printable(text: str) -> str:
    """Escapes what a terminal would act on, since names and values come from files."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
