/* Schema: declared columns, compiled once and then shared by threads. */
#include "columns.h"

static bool read_column(PyObject *spec, Column *column) {
    PyObject *name, *padding, *fallback, *table, *text_type;
    int is_list, kind, truncate, is_ragged;
    Py_ssize_t itemsize, size, unit;
    long long low, high, fallback_length, buckets;
    Numbering numbering;
    if (!PyArg_ParseTuple(spec, "SpinnLLnpSOLpLOO", &name, &is_list, &kind, &itemsize, &size, &low,
                          &high, &unit, &truncate, &padding, &fallback, &fallback_length,
                          &is_ragged, &buckets, &table, &text_type) ||
        !read_numbering(table, buckets, &numbering))
        return false;
    bool has_fallback = fallback != Py_None, is_text = text_type != Py_None;
    Py_ssize_t least_unit = numbering.table ? 0 : 1;
    const char *fault = NULL;
    if (has_fallback && !PyBytes_Check(fallback))
        fault = "a fallback is bytes";
    else if (is_text ? !is_ragged || kind != BYTES || unit > 1
                     : is_ragged && (!kind || unit < least_unit || itemsize < 1))
        fault = "a ragged column needs a kind and a unit, and text needs a ragged column of bytes";
    else if ((numbering.table || buckets) && (kind != BYTES || itemsize != sizeof(int64_t)))
        fault = "ids are int64, and are made of bytes";
    else if (!is_ragged && ((unit && Py_SIZE(padding) != size * itemsize) ||
                            (has_fallback && Py_SIZE(fallback) != size * itemsize)))
        fault = "padding and fallback must be the bytes of one row";
    if (fault) return PyErr_Format(PyExc_ValueError, "%s", fault);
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
        .fallback_size = has_fallback ? Py_SIZE(fallback) : 0,
        .fallback_length = fallback_length,
        .numbering = numbering,
        .text = is_text ? (PyTypeObject *)text_type : NULL,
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
    if (!column->kind) {
        output->entries = calloc(rows + 1, sizeof(Entry));
        return output->entries ? PyList_New(0) : PyErr_NoMemory();
    }
    if (!column->is_ragged && !point_at(array, rows * column->size * column->itemsize, output))
        return NULL;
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

/* NULL with no exception set means that it is not UTF-8. */
static PyObject *text_of(const Column *column, Span run) {
    const char *start = (const char *)run.at;
    if (column->text != &PyUnicode_Type) return PyBytes_FromStringAndSize(start, span_size(run));
    PyObject *text = PyUnicode_DecodeUTF8(start, span_size(run), NULL);
    if (!text && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) PyErr_Clear();
    return text;
}

static PyObject *texts_of(const Column *column, const Values *runs, size_t first, size_t count) {
    PyObject *list = PyList_New(count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *text = text_of(column, run_at(runs, first + i));
        if (text) PyList_SET_ITEM(list, i, text);
        else Py_CLEAR(list);
    }
    return list;
}

static PyObject *text_column(const Column *column, const Output *output, size_t rows) {
    if (!column->unit) return texts_of(column, &output->runs, 0, rows);
    PyObject *list = PyList_New(rows);
    for (size_t row = 0, first = 0; list && row < rows; first += output->lengths[row++]) {
        PyObject *texts = texts_of(column, &output->runs, first, output->lengths[row]);
        if (texts) PyList_SET_ITEM(list, row, texts);
        else Py_CLEAR(list);
    }
    return list;
}

static bool is_ragged_array(const Column *column) { return column->is_ragged && !column->text; }

/* Gives a ragged column its memory, and returns that with the lengths. */
static PyObject *open_ragged(const Column *column, PyObject *make_array, PyObject *lengths,
                             size_t rows, Output *output) {
    size_t total = 0;
    for (size_t row = 0; row < rows; row++) total += column->unit ? output->lengths[row] : 1;
    output->size = column->unit ? total * column->unit : total;
    PyObject *array = PyObject_CallFunction(make_array, "n", (Py_ssize_t)total);
    bool is_open = array && point_at(array, output->size * column->itemsize, output);
    PyObject *pair = is_open ? PyTuple_Pack(2, array, lengths) : NULL;
    Py_XDECREF(array);
    return pair;
}

/* What is left to do once the records have been walked, and all sizes are known. */
static bool finish_results(Schema *self, PyObject *arrays, size_t rows, bool is_long,
                           Output *outputs, PyObject *results, Values *scratch) {
    bool has_ragged = false, filled = true;
    for (size_t i = 0; filled && i < self->count; i++) {
        const Column *column = &self->columns[i];
        PyObject *result = PyList_GET_ITEM(results, i);
        if (!column->kind) filled = append_values(outputs[i].entries, rows, result, scratch);
        if (!column->is_ragged) continue;
        has_ragged |= is_ragged_array(column);
        result = column->text
                     ? text_column(column, &outputs[i], rows)
                     : open_ragged(column, PyTuple_GET_ITEM(arrays, i), result, rows, &outputs[i]);
        filled = result && PyList_SetItem(results, i, result) == 0;
    }
    if (!filled || !has_ragged) return filled;
    PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
    for (size_t i = 0; filled && i < self->count; i++)
        if (is_ragged_array(&self->columns[i]))
            filled = fill_ragged(&self->columns[i], &outputs[i]);
    if (thread) PyEval_RestoreThread(thread);
    return filled;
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
    if (thread) PyEval_RestoreThread(thread);
    return filled && finish_results(self, arrays, rows, is_long, outputs, results, scratch);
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
    for (size_t i = 0; i < self->count; i++) {
        free(outputs[i].entries);
        free(outputs[i].runs.runs);
        free(outputs[i].varints.bytes);
    }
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
