/* The varints of many lists, end to end. Decoding them as one run is much quicker than going back
   to many short ones, which have left the cache by then. */
#pragma once

#include <stdlib.h>

#include "wire.h"

enum { SHORT_RUN = 48 };

typedef struct {
    uint8_t *bytes;
    size_t size, capacity;
} VarintBuffer;

static inline bool make_room(VarintBuffer *buffer, size_t size) {
    if (buffer->capacity - buffer->size >= size) return true;
    size_t capacity = 2 * (buffer->size + size);
    uint8_t *bytes = realloc(buffer->bytes, capacity);
    if (bytes) *buffer = (VarintBuffer){bytes, buffer->size, capacity};
    return bytes;
}

/* Returns how many varints the run holds, or MALFORMED if its last one would join the next run. */
static inline ptrdiff_t append_varints(VarintBuffer *buffer, Span run) {
    size_t size = span_size(run);
    if (!size) return 0;
    if (run.end[-1] >= 0x80 || !make_room(buffer, size)) return MALFORMED;
    memcpy(buffer->bytes + buffer->size, run.at, size);
    buffer->size += size;
    return count_varints(run);
}

/* The same for a run of 1 to SHORT_RUN bytes, where that many can be read. No branch waits for its
   size, which would be mispredicted. */
static inline ptrdiff_t append_few_varints(VarintBuffer *buffer, const uint8_t *run, uint8_t size) {
    if (run[size - 1] >= 0x80 || !make_room(buffer, SHORT_RUN)) return MALFORMED;
    memcpy(buffer->bytes + buffer->size, run, SHORT_RUN);
    buffer->size += size;
    uint8_t count = 0;
    for (uint8_t i = 0; i < SHORT_RUN; i++) count += (run[i] < 0x80) & (i < size);
    return count;
}
