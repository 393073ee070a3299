/* The protobuf wire format of Example and SequenceExample. Nothing here needs the GIL. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the compiled core needs a little-endian machine"
#endif

typedef struct {
    const uint8_t *at, *end;
} Span;

/* The field numbers of Feature's lists. */
typedef enum { NO_KIND, BYTES, FLOATS, INTS } Kind;

/* One named feature, or feature list. */
typedef struct {
    bool is_list;
    Span name;
    Span message; /* the whole map entry, since its value may come in several parts */
} Entry;

/* Walks the entries of a record. Start it as {.rest = payload}. */
typedef struct {
    Span rest, map;
    bool is_list;
} Entries;

/* The values of a Feature: a run is one bytes value, or any number of packed numbers. */
typedef struct {
    Kind kind;
    Span *runs;
    size_t count, capacity;
} Values;

enum { MALFORMED = -1, DONE, FOUND };

#define LENGTH_TAG(field) ((field) << 3 | 2)
#define HIGH_BITS 0x8080808080808080u

static inline size_t span_size(Span span) { return span.end - span.at; }

static inline uint64_t load64(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

static inline uint32_t load32(const uint8_t *at) {
    uint32_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

/* The value of a varint of up to 8 bytes, given with nothing after it. */
static inline uint64_t join_septets(uint64_t word) {
    word = (word & 0x007f007f007f007f) | (word & 0x7f007f007f007f00) >> 1;
    word = (word & 0x00003fff00003fff) | (word & 0x3fff00003fff0000) >> 2;
    return (word & 0x000000000fffffff) | (word & 0x0fffffff00000000) >> 4;
}

static inline bool read_varint(Span *from, int max_bytes, uint64_t *value) {
    *value = 0;
    for (int i = 0; i < max_bytes && from->at < from->end; i++) {
        uint8_t byte = *from->at++;
        *value |= (uint64_t)(byte & 0x7f) << 7 * i;
        if (byte < 0x80) return true;
    }
    return false;
}

/* wire.c */
int next_part(Span *message, uint32_t number, Span *part);
int next_map(Entries *entries);
int next_entry(Entries *entries, Entry *entry);
bool add_feature(Span feature, Values *values);
bool read_feature(const Entry *entry, Values *values);
bool may_be_empty_example(Span payload);
bool grow_values(Values *values);

static inline bool add_run(Values *values, Span run) {
    if (values->count == values->capacity && !grow_values(values)) return false;
    values->runs[values->count++] = run;
    return true;
}

/* varint.c and crc32c.c. Each `choose` picks the code that runs, and returns its name. */
const char *choose_varints(bool portable);
size_t count_varints(Span run);
/* Consumes `run` until it ends or `room` is used up, and may scribble on all of that room.
   Returns the number of values, or MALFORMED. */
extern ptrdiff_t (*decode_varints)(Span *run, int64_t *out, size_t room);

const char *choose_crc(bool portable);
extern uint32_t (*extend_crc)(uint32_t crc, const uint8_t *data, size_t size);
