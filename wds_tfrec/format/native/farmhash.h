/* FarmHash's Fingerprint64, on which TensorFlow's to_hash_bucket_fast is built. Its values are
   fixed for ever. features/farmhash.py has the same steps. */
#pragma once

#include "wire.h"

#define K0 0xc3a5c85c97cb3127u
#define K1 0xb492b66fbe98f273u
#define K2 0x9ae16a3b2f90404fu

static inline uint64_t rotated(uint64_t word, int by) { return word >> by | word << (64 - by); }

static inline uint64_t folded(uint64_t word) { return word ^ word >> 47; }

static inline uint64_t merged(uint64_t one, uint64_t other, uint64_t factor) {
    return folded((folded((one ^ other) * factor) ^ other) * factor) * factor;
}

uint64_t fingerprint_over_16(Span text);

/* Most words of a table are short, so their part is inlined into the parser's loop. */
static inline uint64_t fingerprint(Span text) {
    uint64_t size = span_size(text), factor = K2 + 2 * size;
    if (size > 16) return fingerprint_over_16(text);
    if (size >= 8) {
        uint64_t head = load64(text.at) + K2, tail = load64(text.end - 8);
        uint64_t one = rotated(tail, 37) * factor + head;
        return merged(one, (rotated(head, 25) + tail) * factor, factor);
    }
    if (size >= 4)
        return merged(size + 8 * (uint64_t)load32(text.at), load32(text.end - 4), factor);
    if (!size) return K2;
    uint64_t front = text.at[0] + 256 * text.at[size / 2], back = size + 4 * text.end[-1];
    return folded(front * K2 ^ back * K0) * K2;
}
