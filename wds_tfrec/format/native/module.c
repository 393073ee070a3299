#include "core.h"

PyObject *int64_dtype, *float32_dtype;
static PyObject *numpy_empty;

/* NumPy is called as Python would call it, so that building needs none of its headers. */
PyObject *new_array(Py_ssize_t length, PyObject *dtype, void **data) {
    PyObject *args[] = {PyLong_FromSsize_t(length), dtype};
    PyObject *array = args[0] ? PyObject_Vectorcall(numpy_empty, args, 2, NULL) : NULL;
    Py_XDECREF(args[0]);
    Py_buffer buffer;
    if (!array || PyObject_GetBuffer(array, &buffer, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(array);
        return NULL;
    }
    *data = buffer.buf;
    PyBuffer_Release(&buffer);
    return array;
}

static PyObject *crc32c(PyObject *module, PyObject *args) {
    Py_buffer buffer;
    unsigned int crc = 0;
    if (!PyArg_ParseTuple(args, "y*|I", &buffer, &crc)) return NULL;
    PyThreadState *thread = buffer.len > 1 << 16 ? PyEval_SaveThread() : NULL;
    crc = extend_crc(crc, buffer.buf, buffer.len);
    if (thread) PyEval_RestoreThread(thread);
    PyBuffer_Release(&buffer);
    return PyLong_FromUnsignedLong(crc);
}

static int choose_code(PyObject *module, bool portable) {
    choose_column_code(portable);
    if (PyModule_AddStringConstant(module, "CRC_CODE", choose_crc(portable)) < 0) return -1;
    return PyModule_AddStringConstant(module, "VARINT_CODE", choose_varints(portable));
}

static PyObject *use_portable_code(PyObject *module, PyObject *portable) {
    return choose_code(module, portable == Py_True) < 0 ? NULL : Py_NewRef(Py_None);
}

static bool import_numpy(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    bool found = numpy && (numpy_empty = PyObject_GetAttrString(numpy, "empty")) &&
                 (int64_dtype = PyObject_CallMethod(numpy, "dtype", "s", "int64")) &&
                 (float32_dtype = PyObject_CallMethod(numpy, "dtype", "s", "float32"));
    Py_XDECREF(numpy);
    return found;
}

static PyMethodDef methods[] = {
    {"crc32c", crc32c, METH_VARARGS},
    {"payloads", copy_payloads, METH_O},
    {"join", join_pieces, METH_VARARGS},
    {"copy_table", copy_table, METH_VARARGS},
    {"payload_bytes", payload_bytes, METH_O},
    {"origins", origins, METH_VARARGS},
    {"permutation", permutation, METH_VARARGS},
    {"frame_extents", frame_extents, METH_VARARGS},
    {"announce_extents", announce_extents, METH_VARARGS},
    {"walk_frames", walk_frames, METH_VARARGS},
    {"find_frame", find_frame, METH_VARARGS},
    {"decode_example", decode_example, METH_VARARGS},
    {"word_ids", word_ids, METH_VARARGS},
    {"use_portable_code", use_portable_code, METH_O},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_core", NULL, -1, methods};

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = import_numpy() ? PyModule_Create(&definition) : NULL;
    if (module && (choose_code(module, false) < 0 || PyModule_AddType(module, &SchemaType) < 0 ||
                   PyModule_AddType(module, &WordTableType) < 0))
        Py_CLEAR(module);
    return module;
}
