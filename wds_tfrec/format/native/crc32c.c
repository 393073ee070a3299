/* CRC-32C, with the processor's instruction where it has one. */
#include "wire.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE "sse4.2"
#define HARDWARE_TARGET __attribute__((target("sse4.2")))
#define has_hardware() __builtin_cpu_supports("sse4.2")
#define add_word _mm_crc32_u64
#define add_byte _mm_crc32_u8
#elif defined(__aarch64__) && defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define HARDWARE "armv8"
#define HARDWARE_TARGET
#define has_hardware() true
#define add_word __crc32cd
#define add_byte __crc32cb
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE "armv8"
#define HARDWARE_TARGET __attribute__((target("+crc")))
#define has_hardware() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define add_word __crc32cd
#define add_byte __crc32cb
#endif

#define POLYNOMIAL 0x82f63b78u

enum { LANE = 64 };

uint32_t (*extend_crc)(uint32_t crc, const uint8_t *data, size_t size);

/* [n][byte] is the CRC state of `byte` followed by n zero bytes. */
static uint32_t after_zeros[3 * LANE][256];

static void build_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++) state = state >> 1 ^ (state & 1 ? POLYNOMIAL : 0);
        after_zeros[0][byte] = state;
    }
    for (int n = 1; n < 3 * LANE; n++)
        for (int byte = 0; byte < 256; byte++) {
            uint32_t state = after_zeros[n - 1][byte];
            after_zeros[n][byte] = state >> 8 ^ after_zeros[0][state & 0xff];
        }
}

/* The state after `size` bytes, of which `word` is the first four and the rest are zero. */
static inline uint32_t advance(uint32_t word, int size) {
    return after_zeros[size - 1][word & 0xff] ^ after_zeros[size - 2][word >> 8 & 0xff] ^
           after_zeros[size - 3][word >> 16 & 0xff] ^ after_zeros[size - 4][word >> 24];
}

static uint32_t extend_portable(uint32_t crc, const uint8_t *data, size_t size) {
    uint32_t state = ~crc;
    for (; size >= 8; data += 8, size -= 8)
        state = advance(state ^ load32(data), 8) ^ advance(load32(data + 4), 4);
    while (size--) state = state >> 8 ^ after_zeros[0][(state ^ *data++) & 0xff];
    return ~state;
}

#ifdef HARDWARE
/* The instruction takes three cycles but can start in each, so three lanes run side by side. */
HARDWARE_TARGET static inline uint32_t add_lanes(uint32_t state, const uint8_t *data) {
    uint64_t first = 0, second = 0, third = 0;
    for (int i = 0; i < LANE; i += 8) {
        first = add_word(first, load64(data + i));
        second = add_word(second, load64(data + LANE + i));
        third = add_word(third, load64(data + 2 * LANE + i));
    }
    return advance(state, 3 * LANE) ^ advance(first, 2 * LANE) ^ advance(second, LANE) ^ third;
}

HARDWARE_TARGET static uint32_t extend_hardware(uint32_t crc, const uint8_t *data, size_t size) {
    uint64_t state = ~crc;
    for (; size >= 3 * LANE; data += 3 * LANE, size -= 3 * LANE) state = add_lanes(state, data);
    for (; size >= 8; data += 8, size -= 8) state = add_word(state, load64(data));
    while (size--) state = add_byte(state, *data++);
    return ~state;
}
#endif

const char *choose_crc(bool portable) {
    build_table();
#ifdef HARDWARE
    if (!portable && has_hardware()) {
        extend_crc = extend_hardware;
        return HARDWARE;
    }
#endif
    extend_crc = extend_portable;
    return "portable";
}
