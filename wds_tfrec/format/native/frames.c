/* Runs of whole, sound frames. Whatever else comes next is left to the reader in Python. */
#include "core.h"

/* The payload size of the frame that `data` starts with, or -1 if it is partial or unsound. */
static inline Py_ssize_t whole_frame(Span data, Py_ssize_t max_size) {
    if (span_size(data) < OVERHEAD) return -1;
    uint64_t size = load64(data.at);
    bool fits = size <= span_size(data) - OVERHEAD && size <= (uint64_t)max_size;
    return fits && checksum_follows(data.at, 8) ? (Py_ssize_t)size : -1;
}

static Span buffer_span(const Py_buffer *buffer) {
    return (Span){buffer->buf, (const uint8_t *)buffer->buf + buffer->len};
}

Py_ssize_t count_frames(Span data, Py_ssize_t limit, Py_ssize_t max_size) {
    Py_ssize_t count = 0, size;
    for (; count < limit && (size = whole_frame(data, max_size)) >= 0; count++)
        data.at += size + OVERHEAD;
    return count;
}

static inline void prefetch_record(const Record *record, size_t size) {
    prefetch((Span){(const uint8_t *)record, record->payload + size});
}

/* Appends `count` whole frames to `records`, up to the first bad payload. Needs no GIL. */
bool copy_frames(const uint8_t *at, Py_ssize_t count, bool verify, Record *place,
                 Records *records) {
    Record **reused = records->items + Py_SIZE(records);
    const uint8_t *frame = at;
    lock_pool();
    for (Py_ssize_t i = 0; i < count; i++, frame += load64(frame) + OVERHEAD)
        reused[i] = reuse_record(load64(frame));
    unlock_pool();
    if (count && reused[0]) prefetch_record(reused[0], load64(at));
    Py_ssize_t done = 0;
    for (; done < count; done++) {
        place->size = load64(at);
        if (!reused[done]) reused[done] = allocate_record(place->size);
        Record *record = reused[done];
        if (!record) break;
        if (done + 1 < count && reused[done + 1])
            prefetch_record(reused[done + 1], load64(at + place->size + OVERHEAD));
        if (verify && !checksum_follows(at + HEADER, place->size)) break;
        *record = *place;
        memcpy(record->payload, at + HEADER, place->size);
        append_record(records, record);
        at += place->size + OVERHEAD;
        place->offset += place->size + OVERHEAD;
        place->number++;
    }
    for (Py_ssize_t i = done; i < count; i++) free(reused[i]);
    return done == count;
}

PyObject *split_frames(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    Py_ssize_t limit, max_size;
    int verify;
    long long shard, number, offset;
    if (!PyArg_ParseTuple(args, "y*nnpLLL", &buffer, &limit, &max_size, &verify, &shard, &number,
                          &offset))
        return NULL;
    Py_ssize_t count = count_frames(buffer_span(&buffer), limit, max_size);
    Records *records = new_records(count);
    if (records && count) {
        Py_BEGIN_ALLOW_THREADS
        copy_frames(buffer.buf, count, verify, &(Record){0, shard, number, offset}, records);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&buffer);
    return (PyObject *)records;
}

PyObject *walk_frames(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    Py_ssize_t limit, max_size;
    if (!PyArg_ParseTuple(args, "y*nn", &buffer, &limit, &max_size)) return NULL;
    Py_ssize_t count = count_frames(buffer_span(&buffer), limit, max_size);
    void *data;
    PyObject *array = new_array(count + 1, int64_dtype, &data);
    if (array) {
        int64_t *bounds = data;
        bounds[0] = 0;
        for (Py_ssize_t i = 0; i < count; i++)
            bounds[i + 1] = bounds[i] + load64((const uint8_t *)buffer.buf + bounds[i]) + OVERHEAD;
    }
    PyBuffer_Release(&buffer);
    return array;
}

PyObject *find_frame(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer)) return NULL;
    const uint8_t *data = buffer.buf;
    Py_ssize_t found = -1;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; found < 0 && i + HEADER <= buffer.len; i++)
        if (load64(data + i) >> 40 == 0 && checksum_follows(data + i, 8)) found = i;
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer);
    return PyLong_FromSsize_t(found);
}
