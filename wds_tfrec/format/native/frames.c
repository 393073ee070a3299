/* Frames that are passed over, or looked for after damage. */
#include "core.h"

static Py_ssize_t count_frames(Span data, Py_ssize_t limit, Py_ssize_t max_size) {
    Py_ssize_t count = 0, size;
    for (; count < limit && (size = whole_frame(data, max_size)) >= 0; count++)
        data.at += size + OVERHEAD;
    return count;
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
