/* wds_tfrec.images._jpeg */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "picture.h"

#define MAX_SIDE 16384

static bool own_scan;

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    int version = LIBJPEG_TURBO_VERSION_NUMBER;
    return PyUnicode_FromFormat("libjpeg-turbo %d.%d.%d, %s code%s", version / 1000000,
                                version / 1000 % 1000, version % 1000,
                                HAS_VECTOR() ? "AVX2" : "portable",
                                own_scan ? "" : ", public calls only");
}

typedef struct {
    Job job;
    Py_buffer view;
    Outcome outcome;
} HeldJob;

static bool hold_source(PyObject *source, HeldJob *held) {
    Job *job = &held->job;
    Py_buffer *view = &held->view;
    if (PyObject_GetBuffer(source, view, PyBUF_STRIDES) < 0) return false;
    job->data = view->buf;
    job->size = view->len;
    if (view->ndim == 1 && PyBuffer_IsContiguous(view, 'C')) return true;
    if (view->ndim != 3 || view->itemsize != 1 || view->len == 0 || view->shape[0] > INT_MAX ||
        view->shape[1] > INT_MAX || view->shape[2] != job->options->channels) {
        PyErr_SetString(PyExc_ValueError, "pixels must be uint8, height x width x channels");
        return false;
    }
    job->height = view->shape[0];
    job->width = view->shape[1];
    for (int axis = 0; axis < 3; axis++) job->strides[axis] = view->strides[axis];
    return true;
}

/* (row, reason) for the jobs that were run and are not done. */
static PyObject *list_undone(const HeldJob *held, Py_ssize_t count, const char *reason) {
    PyObject *list = PyList_New(0);
    for (Py_ssize_t row = 0; list && row < count; row++) {
        if (held[row].outcome == DONE) continue;
        PyObject *item = Py_BuildValue("nz", row, held[row].outcome == FAILED ? reason : NULL);
        if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *run_batch(PyObject *sources, const Options *options, const Py_buffer *seeds,
                           const Py_buffer *out, const Py_buffer *cuts) {
    Py_ssize_t count = PyList_GET_SIZE(sources), ran = 0;
    const Framing *framing = &options->framing;
    Py_ssize_t picture_size = (Py_ssize_t)options->channels * framing->height * framing->width;
    if (framing->height < 1 || framing->height > MAX_SIDE || framing->width < 1 ||
        framing->width > MAX_SIDE || (options->channels != 1 && options->channels != 3) ||
        out->len != count * picture_size || cuts->len != count * (Py_ssize_t)sizeof(Cut) ||
        seeds->len != count * (Py_ssize_t)sizeof(uint64_t))
        return PyErr_Format(PyExc_ValueError, "the arrays don't fit %zd pictures", count);
    HeldJob *held = PyMem_Calloc(count, sizeof(HeldJob));
    if (!held) return PyErr_NoMemory();
    PyObject *result = NULL;
    for (Py_ssize_t row = 0; row < count; row++) {
        Job *job = &held[row].job;
        job->options = options;
        job->out = (uint8_t *)out->buf + row * picture_size;
        job->cut = (Cut *)cuts->buf + row;
        memcpy(&job->seed, (char *)seeds->buf + row * sizeof(uint64_t), sizeof(uint64_t));
        PyObject *source = PyList_GetItem(sources, row);
        if (!source || !hold_source(source, &held[row])) goto release;
    }

    char reason[JMSG_LENGTH_MAX];
    Py_BEGIN_ALLOW_THREADS
    for (Outcome last = DONE; ran < count && last != FAILED; ran++)
        last = held[ran].outcome = run_job(&held[ran].job, reason);
    Py_END_ALLOW_THREADS
    result = list_undone(held, ran, reason);

release:
    for (Py_ssize_t row = 0; row < count; row++) PyBuffer_Release(&held[row].view);
    PyMem_Free(held);
    return result;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"", "", "", "", "", "", "", "", "portable", "public", NULL};
    PyObject *sources;
    Py_buffer seeds, out, cuts;
    Options options;
    Framing *f = &options.framing;
    int lanczos, portable = false, public = false;
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "O!y*w*w*(ipiiddddd)ipd|$pp", names, &PyList_Type, &sources,
            &seeds, &out, &cuts, &f->crop, &f->flip, &f->height, &f->width, &f->least_scale,
            &f->most_scale, &f->least_ratio, &f->most_ratio, &f->fraction, &options.channels,
            &lanczos, &options.max_pixels, &portable, &public))
        return NULL;
    options.lanczos = lanczos;
    options.vector = !portable && HAS_VECTOR();
    options.own_scan = !public && own_scan;
    PyObject *result = run_batch(sources, &options, &seeds, &out, &cuts);
    PyBuffer_Release(&seeds);
    PyBuffer_Release(&out);
    PyBuffer_Release(&cuts);
    return result;
}

static PyMethodDef methods[] = {
    {"describe", describe, METH_NOARGS, "The library and the code paths in use."},
    {"decode", (PyCFunction)(void (*)(void))decode, METH_VARARGS | METH_KEYWORDS,
     "Cuts and resizes JPEGs or pixels; see _jpeg.pyi."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_jpeg", .m_methods = methods};

PyMODINIT_FUNC PyInit__jpeg(void) {
    own_scan = own_scan_works();
    return PyModuleDef_Init(&definition);
}
