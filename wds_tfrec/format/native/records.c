/* The payloads of a Records (records.py), with each row held against the bounds of its chunk. */
#include "core.h"

static bool is_table(const Py_buffer *table) {
    return table->ndim == 2 && table->itemsize == 8 && table->shape[1] * 8 == sizeof(Row);
}

/* A bytes object has a header, so there too loads may start before a payload. */
static bool find_span(PyObject *chunk, const Row *row, Span *whole, Span *payload) {
    bool is_bytes = PyBytes_Check(chunk);
    if (!whole->at) {
        Py_buffer buffer;
        if (PyObject_GetBuffer(chunk, &buffer, PyBUF_SIMPLE) < 0) return false;
        *whole = buffer_span(&buffer);
        PyBuffer_Release(&buffer); /* neither bytes nor an array that is held can move */
    }
    size_t room = span_size(*whole), start = row->start, size = row->size;
    if (start > room || size > room - start || (start < LEAD && !is_bytes)) return false;
    *payload = (Span){whole->at + start, whole->at + start + size};
    return true;
}

static bool find_spans(Payloads *payloads) {
    size_t chunks = PyTuple_GET_SIZE(payloads->chunks);
    const Row *rows = payloads->table.buf;
    payloads->count = payloads->table.shape[0];
    payloads->spans = malloc((payloads->count + 1) * sizeof(Span));
    Span *wholes = calloc(chunks + 1, sizeof(Span));
    bool found = (payloads->spans && wholes) || PyErr_NoMemory();
    for (size_t i = 0; found && i < payloads->count; i++) {
        size_t chunk = rows[i].chunk;
        found = chunk < chunks && find_span(PyTuple_GET_ITEM(payloads->chunks, chunk), &rows[i],
                                            &wholes[chunk], &payloads->spans[i]);
        payloads->nbytes += rows[i].size;
    }
    free(wholes);
    return found;
}

bool open_payloads(PyObject *records, Payloads *payloads) {
    *payloads = (Payloads){0};
    PyObject *table = PyObject_GetAttrString(records, "table");
    PyObject *chunks = table ? PyObject_GetAttrString(records, "chunks") : NULL;
    bool is_open = chunks && (payloads->chunks = PySequence_Tuple(chunks)) &&
                   PyObject_GetBuffer(table, &payloads->table, PyBUF_C_CONTIGUOUS) == 0 &&
                   is_table(&payloads->table) && find_spans(payloads);
    Py_XDECREF(table);
    Py_XDECREF(chunks);
    if (is_open) return true;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a record lies outside its chunk");
    close_payloads(payloads);
    return false;
}

void close_payloads(Payloads *payloads) {
    free(payloads->spans);
    Py_XDECREF(payloads->chunks);
    if (payloads->table.obj) PyBuffer_Release(&payloads->table);
}

PyObject *copy_payloads(PyObject *module, PyObject *records) {
    Payloads payloads;
    if (!open_payloads(records, &payloads)) return NULL;
    const Row *rows = payloads.table.buf;
    PyObject *list = PyList_New(payloads.count);
    size_t copied = 0;
    for (size_t i = 0; list && i < payloads.count; i++) {
        PyObject *chunk = PyTuple_GET_ITEM(payloads.chunks, rows[i].chunk);
        bool is_whole = PyBytes_CheckExact(chunk) && Py_SIZE(chunk) == rows[i].size;
        PyObject *item = is_whole ? Py_NewRef(chunk) : PyBytes_FromStringAndSize(NULL, rows[i].size);
        if (is_whole) payloads.spans[i].end = payloads.spans[i].at;
        copied += span_size(payloads.spans[i]);
        if (item) PyList_SET_ITEM(list, i, item);
        else Py_CLEAR(list);
    }
    /* Getting the GIL back from a busy thread outlasts a small copy. */
    PyThreadState *thread = copied > 512 << 10 ? PyEval_SaveThread() : NULL;
    for (size_t i = 0; list && i < payloads.count; i++)
        memcpy(PyBytes_AS_STRING(PyList_GET_ITEM(list, i)), payloads.spans[i].at,
               span_size(payloads.spans[i]));
    if (thread) PyEval_RestoreThread(thread);
    close_payloads(&payloads);
    return list;
}

PyObject *join_pieces(PyObject *module, PyObject *args) {
    PyObject *list;
    Py_buffer target;
    if (!PyArg_ParseTuple(args, "Ow*", &list, &target)) return NULL;
    PyObject *pieces = PySequence_Tuple(list);
    Py_ssize_t count = pieces ? PyTuple_GET_SIZE(pieces) : 0, opened = 0, size = 0;
    Py_buffer *views = calloc(count + 1, sizeof *views);
    if (!views) PyErr_NoMemory();
    while (views && opened < count &&
           PyObject_GetBuffer(PyTuple_GET_ITEM(pieces, opened), &views[opened], PyBUF_SIMPLE) == 0)
        size += views[opened++].len;
    if (!PyErr_Occurred() && size != target.len)
        PyErr_SetString(PyExc_ValueError, "the pieces do not fill the target");
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        uint8_t *at = target.buf;
        for (Py_ssize_t i = 0; i < count; at += views[i++].len) memcpy(at, views[i].buf, views[i].len);
        Py_END_ALLOW_THREADS
    }
    while (opened) PyBuffer_Release(&views[--opened]);
    free(views);
    Py_XDECREF(pieces);
    PyBuffer_Release(&target);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
