/* What schema.c prepares with the GIL, and columns.c fills without it. */
#pragma once

#include "core.h"

/* A column of wds_tfrec.format.columns.Column, which explains the fields. */
typedef struct {
    uint64_t head[2]; /* the first 16 bytes of the name, zero-filled */
    Span name;
    bool is_list;
    Kind kind;         /* NO_KIND where values become Python objects */
    Kind scalar_kind;  /* `kind` for a single number per row, otherwise NO_KIND */
    size_t itemsize, size, unit;
    int64_t low, high;
    bool truncate;
    const char *padding, *fallback;
    int64_t fallback_length;
} Column;

typedef struct {
    PyObject_HEAD
    PyObject *specs; /* owns the names and bytes that the columns point into */
    size_t count;
    Column *columns;
    uint32_t *slots; /* a hash table of 1 + the column's index; 0 is free */
    int slot_bits;
    uint64_t multiplier;
} Schema;

/* Where one column goes during one call. */
typedef struct {
    size_t rows_done;
    uint8_t *data;
    int64_t *lengths;
    Entry *entries;
} Output;

/* Enters the columns in `slots`, which must have room for 1 << slot_bits. */
void build_slots(Schema *schema);
bool fill_columns(const Schema *schema, const Records *records, Output *outputs, Values *scratch);
