/* Schema: declared columns, compiled once and then shared by threads. */
#include "columns.h"

static bool read_column(PyObject *spec, Column *column) {
    PyObject *name, *padding, *fallback;
    int is_list, kind, truncate, is_ragged;
    Py_ssize_t itemsize, size, unit;
    long long low, high, fallback_length;
    if (!PyArg_ParseTuple(spec, "SpinnLLnpSOLp", &name, &is_list, &kind, &itemsize, &size, &low,
                          &high, &unit, &truncate, &padding, &fallback, &fallback_length,
                          &is_ragged))
        return false;
    bool has_fallback = fallback != Py_None;
    if (is_ragged && (!kind || unit < 1 || itemsize < 1 || size != fallback_length * unit)) {
        PyErr_SetString(PyExc_ValueError, "a ragged column needs a kind, a unit and its size");
        return false;
    }
    if ((unit && !is_ragged && Py_SIZE(padding) != size * itemsize) ||
        (has_fallback && PyBytes_Size(fallback) != size * itemsize)) {
        PyErr_SetString(PyExc_ValueError, "padding and fallback must be the bytes of one row");
        return false;
    }
    const uint8_t *text = (const uint8_t *)PyBytes_AS_STRING(name);
    *column = (Column){
        .name = {text, text + Py_SIZE(name)},
        .is_list = is_list,
        .kind = kind,
        .itemsize = itemsize,
        .size = size,
        .unit = unit,
        .low = low,
        .high = high,
        .truncate = truncate,
        .is_ragged = is_ragged,
        .padding = PyBytes_AS_STRING(padding),
        .fallback = has_fallback ? PyBytes_AS_STRING(fallback) : NULL,
        .fallback_length = fallback_length,
    };
    return true;
}

static void schema_dealloc(Schema *self) {
    Py_XDECREF(self->specs);
    free(self->columns);
    free(self->slots);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *schema_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *specs;
    int is_complete = false;
    if (!PyArg_ParseTuple(args, "O!|p", &PyTuple_Type, &specs, &is_complete)) return NULL;
    Schema *self = (Schema *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->specs = Py_NewRef(specs);
    self->is_complete = is_complete;
    self->count = PyTuple_GET_SIZE(specs);
    size_t slot_bits = 4;
    while (((size_t)1 << slot_bits) < 8 * self->count) slot_bits++;
    self->slot_shift = 64 - slot_bits;
    self->slot_count = ((size_t)1 << slot_bits) + self->count;
    self->columns = calloc(self->count + 1, sizeof(Column));
    self->slots = calloc(self->slot_count, sizeof *self->slots);
    bool ready = (self->columns && self->slots) || PyErr_NoMemory();
    for (size_t i = 0; ready && i < self->count; i++)
        ready = read_column(PyTuple_GET_ITEM(specs, i), &self->columns[i]);
    if (ready) prepare_schema(self);
    else Py_CLEAR(self);
    return (PyObject *)self;
}

static bool point_at(PyObject *array, size_t nbytes, Output *output) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_WRITABLE) < 0) return false;
    output->data = buffer.buf;
    bool fits = (size_t)buffer.len == nbytes;
    PyBuffer_Release(&buffer);
    return fits || PyErr_Format(PyExc_ValueError, "an array does not match its column");
}

/* Gives a column its memory, and returns its item of the result. */
static PyObject *open_output(const Column *column, PyObject *array, size_t rows, Output *output) {
    if (keeps_entries(column)) {
        if (!(output->entries = calloc(rows + 1, sizeof(Entry)))) return PyErr_NoMemory();
        if (!column->kind) return PyList_New(0);
    } else if (!point_at(array, rows * column->size * column->itemsize, output)) {
        return NULL;
    }
    if (!column->unit) return Py_NewRef(Py_None);
    void *lengths = NULL;
    PyObject *result = new_array(rows, int64_dtype, &lengths);
    output->lengths = lengths;
    return result;
}

static bool append_values(const Entry *entries, size_t rows, PyObject *list, Values *scratch) {
    for (const Entry *entry = entries; entry < entries + rows; entry++) {
        PyObject *value = entry->message.at ? entry_value(entry, scratch) : Py_NewRef(Py_None);
        bool appended = value && PyList_Append(list, value) == 0;
        Py_XDECREF(value);
        if (!appended) return false;
    }
    return true;
}

/* Turns `result` from the lengths into the values and the lengths. */
static bool finish_ragged(const Column *column, PyObject *make_array, size_t rows, Output *output,
                          PyObject **result, Values *scratch) {
    size_t total = 0;
    for (size_t row = 0; row < rows; row++) total += output->lengths[row];
    PyObject *array = PyObject_CallFunction(make_array, "n", (Py_ssize_t)total);
    bool filled = array && point_at(array, total * column->unit * column->itemsize, output);
    if (filled) {
        PyThreadState *thread = PyEval_SaveThread();
        filled = fill_ragged(column, output, rows, scratch);
        PyEval_RestoreThread(thread);
    }
    if (filled) Py_SETREF(*result, PyTuple_Pack(2, array, *result));
    Py_XDECREF(array);
    return filled && *result;
}

static bool fill_results(Schema *self, Payloads *records, PyObject *arrays, Output *outputs,
                         PyObject *results, Values *scratch) {
    size_t rows = records->count;
    for (size_t i = 0; i < self->count; i++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, i);
        PyObject *result = open_output(&self->columns[i], array, rows, &outputs[i]);
        if (!result) return false;
        PyList_SET_ITEM(results, i, result);
    }
    /* For one small record, getting the GIL back from a busy thread outlasts the work. */
    bool is_long = rows > 1 || records->nbytes > 1 << 16;
    PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
    bool filled = fill_columns(self, records, outputs, scratch);
    for (size_t i = 0; filled && i < self->count; i++)
        if (self->columns[i].is_ragged)
            filled = measure_ragged(&self->columns[i], &outputs[i], rows, scratch);
    if (thread) PyEval_RestoreThread(thread);
    for (size_t i = 0; filled && i < self->count; i++)
        if (self->columns[i].is_ragged)
            filled = finish_ragged(&self->columns[i], PyTuple_GET_ITEM(arrays, i), rows,
                                   &outputs[i], &PyList_GET_ITEM(results, i), scratch);
        else if (outputs[i].entries)
            filled = append_values(outputs[i].entries, rows, PyList_GET_ITEM(results, i), scratch);
    return filled;
}

static PyObject *schema_fill(Schema *self, PyObject *args) {
    PyObject *records, *arrays;
    if (!PyArg_ParseTuple(args, "OO!", &records, &PyTuple_Type, &arrays)) return NULL;
    if ((size_t)PyTuple_GET_SIZE(arrays) != self->count)
        return PyErr_Format(PyExc_ValueError, "each column needs an array, or None");
    Output *outputs = calloc(self->count + 1, sizeof(Output));
    if (!outputs) return PyErr_NoMemory();
    PyObject *results = NULL;
    Values scratch = {0};
    Payloads payloads;
    if (open_payloads(records, &payloads)) {
        results = PyList_New(self->count);
        if (results && !fill_results(self, &payloads, arrays, outputs, results, &scratch))
            Py_CLEAR(results);
        close_payloads(&payloads);
    }
    for (size_t i = 0; i < self->count; i++) free(outputs[i].entries);
    free(outputs);
    free(scratch.runs);
    return results || PyErr_Occurred() ? results : Py_NewRef(Py_None);
}

PyTypeObject SchemaType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "wds_tfrec.format._core.Schema",
    .tp_basicsize = sizeof(Schema),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = schema_new,
    .tp_dealloc = (destructor)schema_dealloc,
    .tp_methods = (PyMethodDef[]){{"fill", (PyCFunction)schema_fill, METH_VARARGS}, {NULL}},
};
