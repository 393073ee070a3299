/* What schema.c prepares with the GIL, and columns.c fills without it. */
#pragma once

#include "varint_buffer.h"
#include "words.h"

/* How a single number of some size must look. The masks apply to the last 8 bytes of its entry. */
typedef struct {
    uint64_t checked, expected; /* continuation bits, and those that the dtype has no room for */
    uint64_t value_bits;
} Scalar;

/* A column of wds_tfrec.format.columns.Column, which explains the fields. */
typedef struct {
    /* Derived by prepare_schema. */
    uint64_t tail[2]; /* the name's last 16 bytes, zero-filled */
    size_t name_size, index;
    bool gives_ids, is_one_number, is_one_hash, is_int_list;
    uint64_t empty_nesting; /* the 6 bytes between its name and a run of no bytes */
    Scalar scalars[8]; /* for sizes of 1 to 8 bytes */

    Span name;
    bool is_list;
    Kind kind; /* NO_KIND where values become Python objects */
    size_t itemsize, size, unit;
    int64_t low, high;
    bool truncate, is_ragged;
    const char *padding, *fallback;
    size_t fallback_size;
    int64_t fallback_length;
    Numbering numbering;
    PyTypeObject *text;
} Column;

typedef struct {
    PyObject_HEAD
    PyObject *specs; /* owns the names and bytes that the columns point into */
    bool is_complete;
    size_t count;
    Column *columns;
    Column **slots; /* a hash table, with spare slots at its end in place of wrapping around */
    size_t slot_count, slot_shift;
    uint64_t multiplier;
} Schema;

/* Where one column goes during one call. */
typedef struct {
    size_t rows_done;
    uint8_t *data;
    int64_t *lengths;
    Entry *entries; /* of a column with no kind */
    /* A ragged column's size is unknown until all records are walked. So the walk only notes its
       runs, or copies them if they are varints. */
    Values runs;
    VarintBuffer varints;
    size_t size;
} Output;

/* The runs of a ragged column lie in many records, which may have left the cache. */
static inline Span run_at(const Values *values, size_t i) {
    if (i + 8 < values->count) __builtin_prefetch(values->runs[i + 8].at);
    return values->runs[i];
}

/* Completes the columns and enters them in `slots`. */
void prepare_schema(Schema *schema);
bool fill_columns(const Schema *schema, const Payloads *records, Output *outputs, Values *scratch);
/* From the runs that fill_columns found, to the values end to end. */
bool fill_ragged(const Column *column, Output *output);
