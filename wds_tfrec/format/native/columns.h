/* What schema.c prepares with the GIL, and columns.c fills without it. */
#pragma once

#include "core.h"

/* How a single number of some size must look. The masks apply to the last 8 bytes of its entry. */
typedef struct {
    uint64_t nesting;           /* the 6 bytes before it; all bits set where it may not occur */
    uint64_t checked, expected; /* continuation bits, and those that the dtype has no room for */
    uint64_t value_bits;
} Scalar;

/* A column of wds_tfrec.format.columns.Column, which explains the fields. */
typedef struct {
    /* Derived by prepare_schema. */
    uint64_t tail[2]; /* the name's last 16 bytes, zero-filled */
    size_t name_size, index;
    Scalar scalars[8]; /* for sizes of 1 to 8 bytes */

    Span name;
    bool is_list;
    Kind kind; /* NO_KIND where values become Python objects */
    size_t itemsize, size, unit;
    int64_t low, high;
    bool truncate, is_ragged;
    const char *padding, *fallback;
    int64_t fallback_length;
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

/* Such a column's size is unknown until all records are walked, so the walk only finds them. */
static inline bool keeps_entries(const Column *column) {
    return !column->kind || column->is_ragged;
}

/* Where one column goes during one call. */
typedef struct {
    size_t rows_done;
    uint8_t *data;
    int64_t *lengths;
    Entry *entries;
} Output;

/* Completes the columns and enters them in `slots`. */
void prepare_schema(Schema *schema);
bool fill_columns(const Schema *schema, const Payloads *records, Output *outputs, Values *scratch);
/* From the entries that fill_columns found: their lengths, and then their values end to end. */
bool measure_ragged(const Column *column, Output *output, size_t rows, Values *scratch);
bool fill_ragged(const Column *column, Output *output, size_t rows, Values *scratch);
