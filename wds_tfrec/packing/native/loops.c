/* The inner loops of packing. _loops.pyi describes them, and fallback.py is their twin. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define COUNT(buffer, type) ((size_t)(buffer).len / sizeof(type))

typedef struct {
    int64_t room, row; /* the room is that of all keys together */
} Opening;

/* The first place in a sorted list at which `wanted` could stand. */
static size_t place_of(const Opening *openings, size_t count, Opening wanted) {
    size_t low = 0;
    while (low < count) {
        size_t middle = (low + count) / 2;
        Opening other = openings[middle];
        if (other.room < wanted.room || (other.room == wanted.room && other.row < wanted.row))
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

static bool fits(const int64_t *lengths, const int64_t *room, size_t keys) {
    for (size_t key = 0; key < keys; key++)
        if (lengths[key] < 0 || lengths[key] > room[key]) return false;
    return true;
}

static int64_t sum(const int64_t *values, size_t count) {
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) total += values[i];
    return total;
}

/* `openings` and `rooms` have space for a row for each document. */
static bool assign_rows(const int64_t *lengths, size_t documents, const int64_t *capacities,
                        size_t keys, Opening *openings, int64_t *rooms, int64_t *rows) {
    size_t row_count = 0;
    for (size_t document = 0; document < documents; document++, lengths += keys) {
        if (!fits(lengths, capacities, keys)) return false;
        int64_t size = sum(lengths, keys);
        size_t at = place_of(openings, row_count, (Opening){size, 0});
        while (at < row_count && !fits(lengths, rooms + openings[at].row * keys, keys)) at++;
        if (at == row_count) {
            memcpy(rooms + row_count * keys, capacities, keys * sizeof *rooms);
            openings[at] = (Opening){sum(capacities, keys), row_count++};
        }
        Opening chosen = {openings[at].room - size, openings[at].row};
        for (size_t key = 0; key < keys; key++) rooms[chosen.row * keys + key] -= lengths[key];
        size_t to = place_of(openings, at, chosen);
        memmove(openings + to + 1, openings + to, (at - to) * sizeof *openings);
        openings[to] = chosen;
        rows[document] = chosen.row;
    }
    return true;
}

static PyObject *best_fit(PyObject *module, PyObject *args) {
    Py_buffer lengths, capacities, rows;
    if (!PyArg_ParseTuple(args, "y*y*w*", &lengths, &capacities, &rows)) return NULL;
    size_t keys = COUNT(capacities, int64_t), documents = COUNT(rows, int64_t);
    Opening *openings = malloc((documents + 1) * sizeof *openings);
    int64_t *rooms = malloc(lengths.len + 1);
    bool has_memory = openings && rooms, done = false;
    if (has_memory && COUNT(lengths, int64_t) == documents * keys) {
        PyThreadState *thread = PyEval_SaveThread();
        done = assign_rows(lengths.buf, documents, capacities.buf, keys, openings, rooms, rows.buf);
        PyEval_RestoreThread(thread);
    }
    free(openings);
    free(rooms);
    PyBuffer_Release(&lengths);
    PyBuffer_Release(&capacities);
    PyBuffer_Release(&rows);
    if (!has_memory) return PyErr_NoMemory();
    return done ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "a document fits no row");
}

typedef struct {
    Py_buffer values, starts, lengths, bounds, padding, rows, segments, positions;
} Filling;

/* Checks each piece as it goes, so that no argument can lead it outside an array. */
static bool lay_out(const Filling *job) {
    const int64_t *starts = job->starts.buf, *lengths = job->lengths.buf, *bounds = job->bounds.buf;
    size_t pieces = COUNT(job->starts, int64_t), slots = COUNT(job->segments, int32_t);
    if (COUNT(job->bounds, int64_t) < 2) return false;
    size_t row_count = COUNT(job->bounds, int64_t) - 1, width = slots / row_count;
    size_t row_bytes = job->padding.len, step = width ? row_bytes / width : 0;
    if (!step || (size_t)job->rows.len != row_count * row_bytes ||
        COUNT(job->positions, int64_t) != slots || COUNT(job->lengths, int64_t) != pieces)
        return false;
    size_t available = job->values.len / step;
    for (size_t row = 0; row < row_count; row++) {
        char *out = (char *)job->rows.buf + row * row_bytes;
        int32_t *restrict segments = (int32_t *)job->segments.buf + row * width, segment = 1;
        int64_t *restrict positions = (int64_t *)job->positions.buf + row * width;
        size_t used = 0, end = bounds[row + 1];
        if (end > pieces) return false;
        for (size_t piece = bounds[row]; piece < end; piece++, segment++) {
            size_t start = starts[piece], length = lengths[piece];
            if (length > width - used || start > available || length > available - start)
                return false;
            memcpy(out + used * step, (const char *)job->values.buf + start * step, length * step);
            for (size_t i = 0; i < length; i++) segments[used + i] = segment;
            for (size_t i = 0; i < length; i++) positions[used + i] = i;
            used += length;
        }
        memcpy(out + used * step, job->padding.buf, (width - used) * step);
        memset(segments + used, 0, (width - used) * sizeof *segments);
        memset(positions + used, 0, (width - used) * sizeof *positions);
    }
    return true;
}

static PyObject *fill_rows(PyObject *module, PyObject *args) {
    Filling job;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*w*w*", &job.values, &job.starts, &job.lengths,
                          &job.bounds, &job.padding, &job.rows, &job.segments, &job.positions))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool done = lay_out(&job);
    PyEval_RestoreThread(thread);
    Py_buffer *buffers[] = {&job.values,  &job.starts, &job.lengths,  &job.bounds,
                            &job.padding, &job.rows,   &job.segments, &job.positions};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(buffers); i++) PyBuffer_Release(buffers[i]);
    return done ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the pieces fit no rows");
}

static PyMethodDef methods[] = {
    {"best_fit", best_fit, METH_VARARGS},
    {"fill_rows", fill_rows, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_loops", NULL, -1, methods};

PyMODINIT_FUNC PyInit__loops(void) { return PyModule_Create(&definition); }
