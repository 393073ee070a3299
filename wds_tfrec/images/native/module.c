/* wds_tfrec.images._jpeg */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "picture.h"

#define MAX_SIDE 16384

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    int version = LIBJPEG_TURBO_VERSION_NUMBER;
    return PyUnicode_FromFormat("libjpeg-turbo %d.%d.%d, %s code", version / 1000000,
                                version / 1000 % 1000, version % 1000,
                                HAS_VECTOR() ? "AVX2" : "portable");
}

/* Keeps the GIL: reading a header is quicker than winning it back. */
static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *data) {
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0) return NULL;
    int width, height;
    bool supported = measure_jpeg(view.buf, view.len, &width, &height);
    PyBuffer_Release(&view);
    return supported ? Py_BuildValue("ii", width, height) : Py_NewRef(Py_None);
}

typedef struct {
    Job job;
    Py_buffer data, out;
} HeldJob;

static bool hold_job(PyObject *item, HeldJob *held) {
    Job *job = &held->job;
    Py_buffer data, *out = &held->out;
    PyObject *array;
    if (!PyArg_Parse(item, "(y*O(iiii)p)", &data, &array, &job->left, &job->top, &job->right,
                     &job->bottom, &job->flip))
        return false;
    held->data = data;
    if (PyObject_GetBuffer(array, out, PyBUF_CONTIG) < 0) return false;
    if (out->ndim != 3 || out->itemsize != 1 || out->len == 0 || out->shape[1] > MAX_SIDE ||
        out->shape[2] > MAX_SIDE || (out->shape[0] != 1 && out->shape[0] != 3)) {
        PyErr_SetString(PyExc_ValueError, "the output must be uint8, 1 or 3 x height x width");
        return false;
    }
    job->data = data.buf;
    job->size = data.len;
    job->out = out->buf;
    job->channels = out->shape[0];
    job->height = out->shape[1];
    job->width = out->shape[2];
    return true;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *list, *result = NULL;
    int portable = false;
    if (!PyArg_ParseTuple(arguments, "O!|p", &PyList_Type, &list, &portable)) return NULL;
    Py_ssize_t count = PyList_GET_SIZE(list), done = 0;
    HeldJob *held = PyMem_Calloc(count, sizeof(HeldJob));
    if (!held) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyList_GetItem(list, i);
        if (!item || !hold_job(item, &held[i])) goto release;
        held[i].job.vector = !portable && HAS_VECTOR();
    }

    char reason[JMSG_LENGTH_MAX];
    Py_BEGIN_ALLOW_THREADS
    while (done < count && decode_jpeg(&held[done].job, reason)) done++;
    Py_END_ALLOW_THREADS
    result = done < count ? Py_BuildValue("ns", done, reason) : Py_NewRef(Py_None);

release:
    for (Py_ssize_t i = 0; i < count; i++) {
        PyBuffer_Release(&held[i].data);
        PyBuffer_Release(&held[i].out);
    }
    PyMem_Free(held);
    return result;
}

static PyMethodDef methods[] = {
    {"describe", describe, METH_NOARGS, "The library and the code paths in use."},
    {"measure", measure, METH_O, "(width, height) of a JPEG that `decode` takes, otherwise None."},
    {"decode", decode, METH_VARARGS,
     "Runs (data, out, box, flip) jobs; gives (index, reason) of the first that fails, or None."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg", .m_methods = methods};

PyMODINIT_FUNC PyInit__jpeg(void) { return PyModuleDef_Init(&definition); }
