"""TensorFlow's snappy framing: raw snappy blocks, each after its length in 4 big-endian bytes.

A raw block starts with its inflated size, as a varint. There is no magic number and no end mark.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..errors import InflateError

_LENGTH_SIZE = 4
_HEAD_SIZE = _LENGTH_SIZE + 5  # with the longest varint
_BEST_RATIO = 22  # 3 stored bytes copy at most 64
_MAX_FIRST_BLOCK = 16 << 20  # it comes from the writer's buffer, which has 256 KiB by default


def starts_like_snappy(head: bytes) -> bool:
    stored, inflated = _sizes(head)
    return 0 < inflated <= _MAX_FIRST_BLOCK and _are_possible(stored, inflated)


def inflate(steps: Iterator[memoryview]) -> Iterator[memoryview]:
    """Block by block. A record larger than the writer's buffer has a block of its own."""
    import cramjam

    pending = bytearray()
    for step in steps:
        pending += step
        while len(pending) >= _LENGTH_SIZE:
            stored, inflated = _sizes(pending[:_HEAD_SIZE])
            end = _LENGTH_SIZE + stored
            # Before the block is waited for, or a damaged length would draw in the whole file.
            if len(pending) >= min(end, _HEAD_SIZE) and not _are_possible(stored, inflated):
                raise _damaged("a block has an impossible length")
            if len(pending) < end:
                break
            try:
                block = cramjam.snappy.decompress_raw(pending[_LENGTH_SIZE:end])
            except cramjam.DecompressionError as error:
                raise _damaged(error) from None
            del pending[:end]
            if inflated:
                yield memoryview(block)
    if pending:
        raise InflateError(
            "the file is cut short inside a block of its snappy data; copy or write it again"
        )


def _sizes(head: bytes | bytearray) -> tuple[int, int]:
    """The stored and the inflated size of the block that `head` starts with."""
    inflated = 0
    for place, byte in enumerate(head[_LENGTH_SIZE:_HEAD_SIZE]):
        inflated |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return int.from_bytes(head[:_LENGTH_SIZE], "big"), inflated


def _are_possible(stored: int, inflated: int) -> bool:
    worst = 32 + inflated + inflated // 6  # snappy's MaxCompressedLength
    return 0 < stored <= worst and inflated <= stored * _BEST_RATIO


def _damaged(cause: object) -> InflateError:
    return InflateError(f"the snappy data is damaged ({cause}), and can't be read from here on")
