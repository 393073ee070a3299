/* One record to Python values. NULL with no exception set means that it is malformed. */
#include "core.h"

static PyObject *bytes_of(Span span) {
    return PyBytes_FromStringAndSize((const char *)span.at, span_size(span));
}

static PyObject *bytes_list(const Values *values) {
    PyObject *list = PyList_New(values->count);
    for (size_t i = 0; list && i < values->count; i++) {
        PyObject *item = bytes_of(values->runs[i]);
        if (item) PyList_SET_ITEM(list, i, item);
        else Py_CLEAR(list);
    }
    return list;
}

static PyObject *float_array(const Values *values) {
    size_t size = 0;
    for (size_t i = 0; i < values->count; i++) size += span_size(values->runs[i]);
    void *data;
    PyObject *array = new_array(size / 4, float32_dtype, &data);
    for (size_t i = 0, done = 0; array && i < values->count; i++) {
        memcpy((char *)data + done, values->runs[i].at, span_size(values->runs[i]));
        done += span_size(values->runs[i]);
    }
    return array;
}

static PyObject *int_array(const Values *values) {
    size_t count = 0;
    for (size_t i = 0; i < values->count; i++) count += count_varints(values->runs[i]);
    void *data;
    PyObject *array = new_array(count, int64_dtype, &data);
    for (size_t i = 0, done = 0; array && i < values->count; i++) {
        Span run = values->runs[i];
        ptrdiff_t decoded = decode_varints(&run, (int64_t *)data + done, count - done);
        if (decoded == MALFORMED || span_size(run)) Py_CLEAR(array);
        done += decoded;
    }
    return array;
}

static PyObject *feature_value(const Values *values) {
    if (values->kind == INTS) return int_array(values);
    if (values->kind == FLOATS) return float_array(values);
    return values->count == 1 ? bytes_of(values->runs[0]) : bytes_list(values);
}

static bool append_steps(Span feature_list, PyObject *steps, Values *scratch) {
    Span feature;
    int found;
    while ((found = next_part(&feature_list, 1, &feature)) == FOUND) {
        scratch->kind = NO_KIND;
        scratch->count = 0;
        PyObject *step = add_feature(feature, scratch) ? feature_value(scratch) : NULL;
        bool appended = step && PyList_Append(steps, step) == 0;
        Py_XDECREF(step);
        if (!appended) return false;
    }
    return found == DONE;
}

PyObject *entry_value(const Entry *entry, Values *scratch) {
    if (!entry->is_list) return read_feature(entry, scratch) ? feature_value(scratch) : NULL;
    PyObject *steps = PyList_New(0);
    Span rest = entry->message, part;
    while (steps && next_part(&rest, 2, &part) == FOUND)
        if (!append_steps(part, steps, scratch)) Py_CLEAR(steps);
    return steps;
}

static int is_wanted(const Entry *entry, PyObject *wanted) {
    if (wanted == Py_None) return true;
    PyObject *key =
        Py_BuildValue("(y#i)", entry->name.at, (Py_ssize_t)span_size(entry->name), entry->is_list);
    int found = key ? PySequence_Contains(wanted, key) : -1;
    Py_XDECREF(key);
    return found;
}

static bool store_entry(const Entry *entry, PyObject *dict, Values *scratch) {
    PyObject *name = PyUnicode_DecodeUTF8((const char *)entry->name.at, span_size(entry->name), 0);
    if (!name && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) PyErr_Clear();
    PyObject *value = name ? entry_value(entry, scratch) : NULL;
    bool stored = value && PyDict_SetItem(dict, name, value) == 0;
    Py_XDECREF(name);
    Py_XDECREF(value);
    return stored;
}

static bool store_entries(Span payload, PyObject *wanted, PyObject *dicts, Values *scratch) {
    Entries entries = {.rest = payload};
    Entry entry;
    int found;
    bool any = false;
    while ((found = next_entry(&entries, &entry)) == FOUND) {
        any = true;
        int keep = is_wanted(&entry, wanted);
        PyObject *dict = PyTuple_GET_ITEM(dicts, entry.is_list);
        if (keep < 0 || (keep && !store_entry(&entry, dict, scratch))) return false;
    }
    return found == DONE && (any || may_be_empty_example(payload));
}

PyObject *decode_example(PyObject *module, PyObject *args) {
    PyObject *payload, *wanted;
    if (!PyArg_ParseTuple(args, "SO", &payload, &wanted)) return NULL;
    const uint8_t *start = (const uint8_t *)PyBytes_AS_STRING(payload);
    PyObject *dicts = Py_BuildValue("({}{})");
    Values scratch = {0};
    if (dicts && !store_entries((Span){start, start + Py_SIZE(payload)}, wanted, dicts, &scratch))
        Py_CLEAR(dicts);
    free(scratch.runs);
    return dicts || PyErr_Occurred() ? dicts : Py_NewRef(Py_None);
}
