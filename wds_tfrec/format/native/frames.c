/* Runs of whole, sound frames. Whatever else comes next is left to the reader in Python. */
#include "core.h"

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

static Span buffer_span(const Py_buffer *buffer) {
    return (Span){buffer->buf, (const uint8_t *)buffer->buf + buffer->len};
}

static Py_ssize_t count_frames(Span data, Py_ssize_t limit, Py_ssize_t max_size) {
    Py_ssize_t count = 0, size;
    for (; count < limit && (size = whole_frame(data, max_size)) >= 0; count++)
        data.at += size + OVERHEAD;
    return count;
}

/* Fills `records`, whose items hold memory from the pool or NULL, up to the first bad payload. */
static void copy_frames(const uint8_t *at, Py_ssize_t count, bool verify, Record *place,
                        Records *records) {
    for (Py_ssize_t i = 0; i < count; i++) {
        place->size = load64(at);
        if (!records->items[i]) records->items[i] = allocate_record(place->size);
        Record *record = records->items[i];
        if (!record) return;
        prefetch((Span){(uint8_t *)record, record->payload + place->size});
        if (verify && !checksum_follows(at + HEADER, place->size)) return;
        *record = *place;
        memcpy(record->payload, at + HEADER, place->size);
        append_record(records, record);
        at += place->size + OVERHEAD;
        place->offset += place->size + OVERHEAD;
        place->number++;
    }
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
        const uint8_t *at = buffer.buf;
        for (Py_ssize_t i = 0; i < count; i++, at += load64(at) + OVERHEAD)
            records->items[i] = reuse_record(load64(at));
        Py_BEGIN_ALLOW_THREADS
        copy_frames(buffer.buf, count, verify, &(Record){0, shard, number, offset}, records);
        Py_END_ALLOW_THREADS
        for (Py_ssize_t i = Py_SIZE(records); i < count; i++) free(records->items[i]);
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
