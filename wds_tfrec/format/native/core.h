/* What the files of wds_tfrec.format._core share. _core.pyi describes the module itself. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "wire.h"

/* Counted by the Records that hold it, under the GIL. */
typedef struct Record {
    size_t holders;
    int64_t shard, number, offset, size;
    PyObject *owner; /* the bytes object that has the payload, or NULL where it follows here */
    uint8_t payload[];
} Record;

/* A slice shares the items of its base, since counting holders touches every record. */
typedef struct {
    PyObject_VAR_HEAD
    Py_ssize_t nbytes; /* -1 in a slice, until it is asked for */
    PyObject *base;
    Record **items;
    Record *own_items[];
} Records;

/* Either way a header comes first, so loads may start up to 16 bytes before the payload. */
static inline Span record_payload(const Record *record) {
    const uint8_t *start =
        record->owner ? (const uint8_t *)PyBytes_AS_STRING(record->owner) : record->payload;
    return (Span){start, start + record->size};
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

/* records.c */
extern PyTypeObject RecordsType;
void lock_pool(void);
void unlock_pool(void);
Record *reuse_record(size_t size);
Record *allocate_record(size_t size);
Records *new_records(Py_ssize_t capacity);
void append_record(Records *records, Record *record);
void take_back_records(Records *records, Py_ssize_t kept);

/* runs.c */
PyObject *read_runs(PyObject *module, PyObject *args);

/* frames.c */
Py_ssize_t count_frames(Span data, Py_ssize_t limit, Py_ssize_t max_size);
bool copy_frames(const uint8_t *at, Py_ssize_t count, bool verify, Record *place, Records *records);
PyObject *split_frames(PyObject *module, PyObject *args);
PyObject *walk_frames(PyObject *module, PyObject *args);
PyObject *find_frame(PyObject *module, PyObject *args);

/* example.c */
PyObject *decode_example(PyObject *module, PyObject *args);
PyObject *entry_value(const Entry *entry, Values *scratch);

/* columns.c */
void choose_column_code(bool portable);

/* schema.c */
extern PyTypeObject SchemaType;

/* module.c */
extern PyObject *int64_dtype, *float32_dtype;
PyObject *new_array(Py_ssize_t length, PyObject *dtype, void **data);
