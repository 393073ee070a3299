/* Packed varints to int64. */
#include "wire.h"

ptrdiff_t (*decode_varints)(Span *run, int64_t *out, size_t room);

size_t count_varints(Span run) {
    size_t count = 0;
    for (; span_size(run) >= 128; run.at += 128) {
        uint8_t ends = 0; /* a sum of one byte, so that compilers add many at a time */
        for (int i = 0; i < 128; i++) ends += run.at[i] < 0x80;
        count += ends;
    }
    for (; span_size(run) >= 8; run.at += 8)
        count += ((~load64(run.at) & HIGH_BITS) >> 7) * 0x0101010101010101u >> 56;
    for (; run.at < run.end; run.at++) count += *run.at < 0x80;
    return count;
}

/* Takes a word at a time, since branching on each byte mispredicts on mixed lengths. */
static ptrdiff_t decode_portable(Span *run, int64_t *out, size_t room) {
    Span rest = *run;
    size_t count = 0;
    for (; count < room && rest.at < rest.end; count++) {
        uint64_t word = span_size(rest) >= 8 ? load64(rest.at) : HIGH_BITS;
        uint64_t ends = ~word & HIGH_BITS, value;
        if (ends) {
            value = join_septets(word & (ends ^ (ends - 1)));
            rest.at += __builtin_ctzll(ends) / 8 + 1;
        } else if (!read_varint(&rest, 10, &value)) {
            return MALFORMED;
        }
        out[count] = value;
    }
    *run = rest;
    return count;
}

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,popcnt")))

/* A block yields the varints that start in its 32 bytes; loads reach 8 bytes further. */
enum { BLOCK = 32, REACH = BLOCK + 8 };
/* A batch outgrows the cache, and stores would wait for its lines. This many values ahead. */
enum { AHEAD = 512 };

/* For each set of starts among 8 bytes, a shuffle that gives each start a lane of 4 bytes. */
static _Alignas(32) uint32_t lanes_of_starts[256][8];

AVX2 static inline int64_t *decode_eight_bytes(const uint8_t *at, uint8_t starts, int64_t *out) {
    __m256i bytes = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)at));
    __m256i lanes = _mm256_shuffle_epi8(bytes, *(const __m256i *)lanes_of_starts[starts]);
    /* Subtracting 1 from a lane's end marks sets the bits below the first of them. */
    __m256i ends = _mm256_andnot_si256(lanes, _mm256_set1_epi8(-128));
    __m256i own = _mm256_sub_epi32(ends, _mm256_set1_epi32(1));
    __m256i septets = _mm256_and_si256(_mm256_and_si256(lanes, _mm256_set1_epi8(127)), own);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi16((short)(128 << 8 | 1)), septets);
    __m256i values = _mm256_madd_epi16(pairs, _mm256_set1_epi32(16384 << 16 | 1));
    _mm256_storeu_si256((__m256i *)out, _mm256_unpacklo_epi32(values, _mm256_setzero_si256()));
    _mm256_storeu_si256((__m256i *)out + 1, _mm256_unpackhi_epi32(values, _mm256_setzero_si256()));
    return out + __builtin_popcount(starts);
}

AVX2 static inline uint32_t continuations(const uint8_t *at) {
    return _mm256_movemask_epi8(_mm256_loadu_si256((const __m256i *)at));
}

/* Blocks follow at a fixed stride, so that none waits for the result of the one before. */
AVX2 static ptrdiff_t decode_avx2(Span *run, int64_t *out, size_t room) {
    if (span_size(*run) < 8 || run->end[-1] >= 0x80) return decode_portable(run, out, room);
    int64_t *next = out, *full = out + room;
    const uint8_t *at = run->at, *end = run->end;
    uint32_t straddles = 0; /* whether the block begins inside a varint that is already decoded */
    while (at < end && full - next >= BLOCK) {
        const uint8_t *block = at;
        uint8_t tail[REACH];
        size_t size = end - at;
        if (size < REACH) block = memcpy(memset(tail, 0, REACH), at, size);
        uint64_t more = continuations(block) | (uint64_t)continuations(block + 8) << 8;
        if (more & more >> 1 & more >> 2 & more >> 3) break; /* a varint too long for a lane */
        for (int line = 0; line < 3; line++) __builtin_prefetch(next + AHEAD + 8 * line, 1, 2);
        uint32_t starts = ~(more << 1 | straddles);
        if (size < BLOCK) starts &= (1u << size) - 1;
        for (int i = 0; i < BLOCK; i += 8) next = decode_eight_bytes(block + i, starts >> i, next);
        straddles = more >> (BLOCK - 1) & 1;
        at += size < BLOCK ? size : BLOCK;
    }
    while (straddles) straddles = *at++ >> 7;
    run->at = at;
    ptrdiff_t rest = decode_portable(run, next, full - next);
    return rest == MALFORMED ? MALFORMED : next - out + rest;
}

static void build_lanes(void) {
    /* Unpacking to 64 bits works within each half of a register, and restores this order. */
    static const int order[] = {0, 1, 4, 5, 2, 3, 6, 7};
    for (int starts = 0; starts < 256; starts++)
        for (int byte = 0, found = 0; byte < 8; byte++)
            if (starts >> byte & 1)
                lanes_of_starts[starts][order[found++]] = 0x03020100 + 0x01010101 * byte;
}
#endif

const char *choose_varints(bool portable) {
#ifdef __x86_64__
    if (!portable && __builtin_cpu_supports("avx2")) {
        build_lanes();
        decode_varints = decode_avx2;
        return "avx2";
    }
#endif
    decode_varints = decode_portable;
    return "portable";
}
