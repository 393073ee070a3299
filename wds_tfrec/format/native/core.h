/* What the files of wds_tfrec.format._core share. _core.pyi describes the module itself. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "wire.h"

/* A row of the table of a Records, and the bytes that precede each payload: see records.py. */
typedef struct {
    int64_t shard, number, offset, size, chunk, start;
} Row;
enum { LEAD = 16 };

/* Where the payloads of a Records are, for code without the GIL. */
typedef struct {
    size_t count, nbytes;
    Span *spans;
    Py_buffer table;
    PyObject *chunks;
} Payloads;

static inline Span buffer_span(const Py_buffer *buffer) {
    return (Span){buffer->buf, (const uint8_t *)buffer->buf + buffer->len};
}

enum { CACHE_LINE = 64 };

/* The processor follows a longer span by itself once it is being read. */
static inline void prefetch(Span span) {
    size_t size = span_size(span) < 2048 ? span_size(span) : 2048;
    for (size_t i = 0; i < size; i += CACHE_LINE) __builtin_prefetch(span.at + i, 0, 2);
}

/* A frame is an 8-byte length and its checksum, then the payload and its checksum. */
enum { HEADER = 12, OVERHEAD = 16 };

static inline bool checksum_follows(const uint8_t *data, size_t size) {
    uint32_t crc = extend_crc(0, data, size);
    return (crc >> 15 | crc << 17) + 0xa282ead8u == load32(data + size);
}

/* The payload size of the frame that `data` starts with, or -1 if it is partial or unsound. */
static inline Py_ssize_t whole_frame(Span data, Py_ssize_t max_size) {
    if (span_size(data) < OVERHEAD) return -1;
    uint64_t size = load64(data.at);
    bool fits = size <= span_size(data) - OVERHEAD && size <= (uint64_t)max_size;
    return fits && checksum_follows(data.at, 8) ? (Py_ssize_t)size : -1;
}

/* records.c */
bool open_payloads(PyObject *records, Payloads *payloads);
void close_payloads(Payloads *payloads);
PyObject *copy_payloads(PyObject *module, PyObject *records);
PyObject *join_pieces(PyObject *module, PyObject *args);

/* tables.c */
PyObject *copy_table(PyObject *module, PyObject *args);
PyObject *payload_bytes(PyObject *module, PyObject *table);
PyObject *origins(PyObject *module, PyObject *args);
PyObject *permutation(PyObject *module, PyObject *args);

/* extents.c */
PyObject *frame_extents(PyObject *module, PyObject *args);
PyObject *announce_extents(PyObject *module, PyObject *args);

/* frames.c */
PyObject *walk_frames(PyObject *module, PyObject *args);
PyObject *find_frame(PyObject *module, PyObject *args);

/* example.c */
PyObject *decode_example(PyObject *module, PyObject *args);
PyObject *entry_value(const Entry *entry, Values *scratch);

/* columns.c */
void choose_column_code(bool portable);

/* words.c */
extern PyTypeObject WordTableType;
PyObject *word_ids(PyObject *module, PyObject *args);

/* schema.c */
extern PyTypeObject SchemaType;

/* module.c */
extern PyObject *int64_dtype, *float32_dtype;
PyObject *new_array(Py_ssize_t length, PyObject *dtype, void **data);
