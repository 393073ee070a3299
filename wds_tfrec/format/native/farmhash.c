#include "farmhash.h"

typedef struct {
    uint64_t low, high;
} Pair;

static uint64_t fingerprint_up_to_64(Span text) {
    uint64_t size = span_size(text), factor = K2 + 2 * size;
    uint64_t first = load64(text.at) * (size <= 32 ? K1 : K2), second = load64(text.at + 8);
    uint64_t last = load64(text.end - 8) * factor;
    uint64_t sum = rotated(first + second, 43) + rotated(last, 30) + load64(text.end - 16) * K2;
    uint64_t outer = merged(sum, first + rotated(second + K2, 18) + last, factor);
    if (size <= 32) return outer;
    uint64_t third = load64(text.at + 16) * factor, fourth = load64(text.at + 24);
    uint64_t inner = (sum + load64(text.end - 32)) * factor;
    sum = rotated(third + fourth, 43) + rotated(inner, 30);
    sum += (outer + load64(text.end - 24)) * factor;
    return merged(sum, third + rotated(fourth + first, 18) + inner, factor);
}

/* Takes in 32 bytes. */
static inline Pair absorbed(const uint8_t *at, uint64_t low, uint64_t high) {
    uint64_t start = low + load64(at), last = load64(at + 24);
    uint64_t sum = start + load64(at + 8) + load64(at + 16);
    return (Pair){sum + last, rotated(high + start + last, 21) + rotated(sum, 44) + start};
}

typedef struct {
    uint64_t x, y, z;
    Pair front, back; /* of the two halves of the block before */
} State;

/* Takes in 64 bytes. */
static inline State after_block(State s, const uint8_t *at, uint64_t factor, uint64_t weight) {
    uint64_t x = rotated(s.x + s.y + s.front.low + load64(at + 8), 37) * factor;
    uint64_t y = rotated(s.y + s.front.high + load64(at + 48), 42) * factor;
    uint64_t z = rotated(s.z + s.back.low, 33) * factor;
    x ^= s.back.high * weight;
    y += s.front.low * weight + load64(at + 40);
    Pair front = absorbed(at, s.front.high * factor, x + s.back.low);
    return (State){z, y, x, front, absorbed(at + 32, z + s.back.high, y + load64(at + 16))};
}

uint64_t fingerprint_over_16(Span text) {
    if (span_size(text) <= 64) return fingerprint_up_to_64(text);
    State s = {.x = 81 * K2 + load64(text.at), .y = 81 * K1 + 113};
    s.z = folded(s.y * K2 + 113) * K2;
    for (; span_size(text) > 64; text.at += 64) s = after_block(s, text.at, K1, 1);
    /* The last block ends with the text, so it may overlap the one before. */
    uint64_t factor = K1 + 2 * (s.z & 0xff);
    s.back.low += span_size(text) - 1;
    s.front.low += s.back.low;
    s.back.low += s.front.low;
    s = after_block(s, text.end - 64, factor, 9);
    return merged(merged(s.front.low, s.back.low, factor) + folded(s.y) * K0 + s.z,
                  merged(s.front.high, s.back.high, factor) + s.x, factor);
}
