/* Words to ids, by a vocabulary, a hash or both. Looking one up needs no GIL. */
#pragma once

#include "core.h"
#include "farmhash.h"

/* A hash table over words that lie end to end. It never changes once it is built. */
typedef struct {
    PyObject_HEAD
    PyObject *owners; /* of `text` and `borders` */
    const uint8_t *text;
    const uint32_t *borders;
    size_t count;
    /* A slot is 0, or a word's place plus 1 in the bits of `mask`. Its other bits are those of the
       word's hash, so that most other words are passed over without a look at them. */
    uint32_t *slots, mask;
    Py_ssize_t repeated;
} WordTable;

/* With neither, words stay text. */
typedef struct {
    const WordTable *table;
    uint64_t buckets;
    uint64_t inverse; /* 2**64 / buckets, since dividing would take longer than hashing */
} Numbering;

bool read_numbering(PyObject *table, long long buckets, Numbering *numbering);
/* Stores the ids of the first `room` words. False if any word at all has none. */
bool find_ids(Numbering numbering, const Span *words, size_t count, int64_t *ids, size_t room);

static inline uint64_t bucket_of(Numbering numbering, uint64_t hash) {
    uint64_t quotient = (unsigned __int128)hash * numbering.inverse >> 64; /* or 1 too few */
    uint64_t rest = hash - quotient * numbering.buckets;
    return rest < numbering.buckets ? rest : rest - numbering.buckets;
}
