"""A record's sample, with its names, or an error that says where the record is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..errors import DataError, ParseError
from ..features import Parser


def key_of(shard: int | str, number: int, item: int = -1) -> str:
    return f"{shard}:{number}" if item < 0 else f"{shard}:{number}:{item}"


def names_of(place: Sequence[int], urls: Sequence[str], item: int = -1) -> dict[str, str]:
    """`place` starts with the shard, the record's number and its offset."""
    return {"__url__": urls[place[0]], "__key__": key_of(place[0], place[1], item)}


def parse_failure(cause: Exception, place: Sequence[int], urls: Sequence[str]) -> DataError:
    reason = str(cause) if isinstance(cause, ParseError) else f"parsing raised {cause!r}"
    error = DataError(reason, urls[place[0]], place[1], place[2])
    error.__cause__ = cause.__cause__ if isinstance(cause, ParseError) else cause
    return error


def sample_of(
    parser: Parser, payload: bytes, seed: int, place: Sequence[int], urls: Sequence[str]
) -> dict[str, Any] | DataError:
    """The error is returned, since this may run on a thread."""
    try:
        sample = parser.sample(payload, seed)
    except Exception as error:
        return parse_failure(error, place, urls)
    sample.update(names_of(place, urls))
    return sample
