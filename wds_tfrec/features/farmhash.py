"""FarmHash's Fingerprint64, on which TensorFlow's `to_hash_bucket_fast` is built.

This is the twin of format/native/farmhash.c. Sums and products are modulo 2**64, and are only cut
to that where their upper bits would matter.
"""

from __future__ import annotations

from typing import NamedTuple

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_WORD = 2**64 - 1


def fingerprint(text: bytes) -> int:
    if len(text) <= 16:
        return _up_to_16(text) & _WORD
    return (_up_to_64(text) if len(text) <= 64 else _over_64(text)) & _WORD


def _load(text: bytes, at: int, size: int = 8) -> int:
    """A negative place counts from the end."""
    return int.from_bytes(text[at : at + size or None], "little")


def _rotated(word: int, bits: int) -> int:
    word &= _WORD
    return word >> bits | word << 64 - bits


def _folded(word: int) -> int:
    word &= _WORD
    return word ^ word >> 47


def _merged(one: int, other: int, factor: int) -> int:
    return _folded((_folded((one ^ other) * factor) ^ other) * factor) * factor


def _up_to_16(text: bytes) -> int:
    size, factor = len(text), _K2 + 2 * len(text)
    if size >= 8:
        head, tail = _load(text, 0) + _K2, _load(text, -8)
        one, other = _rotated(tail, 37) * factor + head, (_rotated(head, 25) + tail) * factor
        return _merged(one, other, factor)
    if size >= 4:
        return _merged(size + 8 * _load(text, 0, 4), _load(text, -4, 4), factor)
    if not size:
        return _K2
    front, back = text[0] + 256 * text[size // 2], size + 4 * text[-1]
    return _folded(front * _K2 ^ back * _K0) * _K2


def _up_to_64(text: bytes) -> int:
    factor = _K2 + 2 * len(text)
    first, second = _load(text, 0) * (_K1 if len(text) <= 32 else _K2), _load(text, 8)
    last = _load(text, -8) * factor
    total = _rotated(first + second, 43) + _rotated(last, 30) + _load(text, -16) * _K2
    outer = _merged(total, first + _rotated(second + _K2, 18) + last, factor)
    if len(text) <= 32:
        return outer
    third, fourth = _load(text, 16) * factor, _load(text, 24)
    inner = (total + _load(text, -32)) * factor
    total = _rotated(third + fourth, 43) + _rotated(inner, 30) + (outer + _load(text, -24)) * factor
    return _merged(total, third + _rotated(fourth + first, 18) + inner, factor)


class _Pair(NamedTuple):
    low: int = 0
    high: int = 0


def _absorbed(half: bytes, low: int, high: int) -> _Pair:
    start, last = low + _load(half, 0), _load(half, 24)
    total = start + _load(half, 8) + _load(half, 16)
    return _Pair(total + last, _rotated(high + start + last, 21) + _rotated(total, 44) + start)


class _State(NamedTuple):
    x: int
    y: int
    z: int
    front: _Pair = _Pair()  # of the two halves of the block before
    back: _Pair = _Pair()

    def after(self, block: bytes, factor: int, weight: int) -> _State:
        x = _rotated(self.x + self.y + self.front.low + _load(block, 8), 37) * factor
        y = _rotated(self.y + self.front.high + _load(block, 48), 42) * factor
        z = _rotated(self.z + self.back.low, 33) * factor
        x = (x ^ self.back.high * weight) & _WORD
        y = (y + self.front.low * weight + _load(block, 40)) & _WORD
        front = _absorbed(block[:32], self.front.high * factor & _WORD, x + self.back.low)
        back = _absorbed(block[32:], z + self.back.high & _WORD, y + _load(block, 16))
        return _State(z, y, x, front, back)


def _over_64(text: bytes) -> int:
    y = 81 * _K1 + 113
    state = _State(81 * _K2 + _load(text, 0), y, _folded(y * _K2 + 113) * _K2)
    for at in range(0, len(text) - 64, 64):
        state = state.after(text[at : at + 64], _K1, 1)
    # The last block ends with the text, so it may overlap the one before.
    factor, back_low = _K1 + 2 * (state.z & 0xFF), state.back.low + (len(text) - 1) % 64
    front = state.front._replace(low=state.front.low + back_low)
    back = state.back._replace(low=back_low + front.low)
    x, y, z, front, back = state._replace(front=front, back=back).after(text[-64:], factor, 9)
    one = _merged(front.low, back.low, factor) + _folded(y) * _K0 + z
    return _merged(one, _merged(front.high, back.high, factor) + x, factor)
