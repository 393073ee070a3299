"""Words to ids: by their place in a vocabulary, by their hash, or by both."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Iterable, Mapping
from itertools import islice, pairwise
from typing import Any

import numpy as np

from ..errors import ParseError
from ..forking import cached_property
from ..format import NATIVE
from ..format.core import loops
from .farmhash import fingerprint

_MOST_WORDS, _MOST_BYTES = 1 << 30, (1 << 32) - 1  # places and borders take 32 bits
_WORDS_AT_ONCE = 1 << 16
_UNKNOWN = -1
_BYTES_SHOWN = 100


class Vocabulary:
    """Words end to end, with no object for each. A process holds equal ones once."""

    def __init__(self, text: bytes, borders: bytes) -> None:
        """`borders` holds n + 1 places in the text, as uint32."""
        self._text, self._borders = text, borders

    def __len__(self) -> int:
        return len(self._borders) // 4 - 1

    def __repr__(self) -> str:
        return f"<{len(self):,} words>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self._text, self._borders)

    @cached_property
    def table(self) -> loops.WordTable:
        return loops.WordTable(self._text, self._borders)

    @cached_property
    def places(self) -> dict[bytes, int]:
        """The twin of `table`, where nothing was compiled."""
        places: dict[bytes, int] = {}
        for place, (start, stop) in enumerate(pairwise(memoryview(self._borders).cast("I"))):
            if places.setdefault(self._text[start:stop], place) != place:
                break
        return places

    def refuse_repeats(self) -> None:
        place = self.table.repeated if NATIVE else len(self.places)
        if 0 <= place < len(self):
            start, stop = memoryview(self._borders).cast("I")[place : place + 2]
            word = self._text[start:stop]
            raise ValueError(
                f"The vocabulary has {word[:_BYTES_SHOWN]!r} twice, at the places "
                f"{word_ids((word,), self, None)[0]} and {place}, so it would have two ids."
            )


_in_use = weakref.WeakValueDictionary[tuple[bytes, bytes], Vocabulary]()


def _shared(text: bytes, borders: bytes) -> Vocabulary:
    digests = hashlib.sha256(text).digest(), hashlib.sha256(borders).digest()
    return _in_use.setdefault(digests, Vocabulary(text, borders))


def vocabulary_of(words: Iterable[str | bytes] | Vocabulary) -> Vocabulary:
    if isinstance(words, Vocabulary):
        return words
    # A set has another order in each process, and a dict's own ids would be ignored.
    if isinstance(words, (str, bytes, set, frozenset, Mapping)) or not isinstance(words, Iterable):
        raise TypeError(
            "vocabulary takes the words themselves in the order of their ids, as in a list; "
            f"got a {type(words).__name__}"
        )
    texts, sizes, rest = list[bytes](), [np.zeros(1, np.uint32)], iter(words)
    count = nbytes = 0
    while some := [_encoded(word) for word in islice(rest, _WORDS_AT_ONCE)]:
        texts.append(b"".join(some))
        count, nbytes = count + len(some), nbytes + len(texts[-1])
        if count > _MOST_WORDS or nbytes > _MOST_BYTES:
            raise ValueError("A vocabulary holds up to 2**30 words and 4 GiB. Use hash_buckets.")
        sizes.append(np.fromiter(map(len, some), np.uint32, len(some)))
    if not count:
        raise ValueError("The vocabulary is empty. To hash all words, leave it out.")
    borders = np.cumsum(np.concatenate(sizes), dtype=np.uint32)
    vocabulary = _shared(b"".join(texts), borders.tobytes())
    vocabulary.refuse_repeats()
    return vocabulary


def _encoded(word: Any) -> bytes:
    if isinstance(word, str):
        return word.encode()
    if not isinstance(word, bytes):
        raise TypeError(f"a vocabulary's words are str or bytes; got {word!r}")
    return word


def word_ids(
    words: tuple[bytes, ...], vocabulary: Vocabulary | None, buckets: int | None
) -> np.ndarray:
    """A ParseError completes a sentence about the feature."""
    if NATIVE:
        ids = loops.word_ids(words, vocabulary.table if vocabulary else None, buckets or 0)
    else:
        ids = np.array([_id_of(word, vocabulary, buckets) for word in words], np.int64)
    if not buckets and _UNKNOWN in ids:
        raise ParseError(
            f"holds {words[ids.argmin()][:_BYTES_SHOWN]!r}, which is not in its vocabulary; add "
            "it, or pass hash_buckets=1 to give all unknown words one id"
        )
    return ids


def _id_of(word: bytes, vocabulary: Vocabulary | None, buckets: int | None) -> int:
    if vocabulary and word in vocabulary.places:
        return vocabulary.places[word]
    return len(vocabulary or ()) + fingerprint(word) % buckets if buckets else _UNKNOWN
