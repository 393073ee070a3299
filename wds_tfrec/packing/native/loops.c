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
    Py_buffer values, starts, lengths, bounds, padding;
} Chunk;

typedef struct {
    Py_buffer owners, numbers, rows, segments, positions;
} Filling;

/* Checks each piece as it goes, so that no argument can lead it outside an array. */
static bool lay_out_row(const Chunk *chunk, size_t number, size_t width, size_t step, char *out,
                        int32_t *restrict segments, int64_t *restrict positions) {
    const int64_t *starts = chunk->starts.buf, *lengths = chunk->lengths.buf;
    const int64_t *bounds = chunk->bounds.buf;
    size_t pieces = COUNT(chunk->starts, int64_t), edges = COUNT(chunk->bounds, int64_t);
    if (!edges || number >= edges - 1 || (size_t)bounds[number + 1] > pieces ||
        COUNT(chunk->lengths, int64_t) != pieces || (size_t)chunk->padding.len != width * step)
        return false;
    size_t available = chunk->values.len / step, used = 0;
    int32_t segment = 1;
    for (size_t piece = bounds[number]; piece < (size_t)bounds[number + 1]; piece++, segment++) {
        size_t start = starts[piece], length = lengths[piece];
        if (length > width - used || start > available || length > available - start) return false;
        memcpy(out + used * step, (const char *)chunk->values.buf + start * step, length * step);
        for (size_t i = 0; i < length; i++) segments[used + i] = segment;
        for (size_t i = 0; i < length; i++) positions[used + i] = i;
        used += length;
    }
    memcpy(out + used * step, chunk->padding.buf, (width - used) * step);
    memset(segments + used, 0, (width - used) * sizeof *segments);
    memset(positions + used, 0, (width - used) * sizeof *positions);
    return true;
}

static bool lay_out(const Chunk *chunks, size_t chunk_count, const Filling *job) {
    const int64_t *owners = job->owners.buf, *numbers = job->numbers.buf;
    size_t count = COUNT(job->owners, int64_t), slots = COUNT(job->segments, int32_t);
    if (!count || slots < count || COUNT(job->numbers, int64_t) != count ||
        COUNT(job->positions, int64_t) != slots || (size_t)job->rows.len < slots)
        return false;
    size_t width = slots / count, step = job->rows.len / slots;
    for (size_t row = 0, slot = 0; row < count; row++, slot += width) {
        if ((size_t)owners[row] >= chunk_count ||
            !lay_out_row(chunks + owners[row], numbers[row], width, step,
                         (char *)job->rows.buf + slot * step, (int32_t *)job->segments.buf + slot,
                         (int64_t *)job->positions.buf + slot))
            return false;
    }
    return true;
}

static bool open_chunk(PyObject *arrays, Chunk *chunk) {
    return PyArg_Parse(arrays, "(y*y*y*y*y*)", &chunk->values, &chunk->starts, &chunk->lengths,
                       &chunk->bounds, &chunk->padding);
}

static void close_chunk(Chunk *chunk) {
    Py_buffer *buffers[] = {&chunk->values, &chunk->starts, &chunk->lengths, &chunk->bounds,
                            &chunk->padding};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(buffers); i++) PyBuffer_Release(buffers[i]);
}

static PyObject *fill_rows(PyObject *module, PyObject *args) {
    Filling job;
    PyObject *tuples;
    if (!PyArg_ParseTuple(args, "O!y*y*w*w*w*", &PyTuple_Type, &tuples, &job.owners, &job.numbers,
                          &job.rows, &job.segments, &job.positions))
        return NULL;
    size_t count = PyTuple_GET_SIZE(tuples), opened = 0;
    Chunk *chunks = malloc((count + 1) * sizeof *chunks);
    if (!chunks) PyErr_NoMemory();
    while (chunks && opened < count && open_chunk(PyTuple_GET_ITEM(tuples, opened), chunks + opened))
        opened++;
    if (!PyErr_Occurred()) {
        PyThreadState *thread = PyEval_SaveThread();
        bool done = lay_out(chunks, count, &job);
        PyEval_RestoreThread(thread);
        if (!done) PyErr_SetString(PyExc_ValueError, "the pieces fit no rows");
    }
    while (opened) close_chunk(chunks + --opened);
    free(chunks);
    Py_buffer *buffers[] = {&job.owners, &job.numbers, &job.rows, &job.segments, &job.positions};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(buffers); i++) PyBuffer_Release(buffers[i]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"best_fit", best_fit, METH_VARARGS},
    {"fill_rows", fill_rows, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_loops", NULL, -1, methods};

PyMODINIT_FUNC PyInit__loops(void) { return PyModule_Create(&definition); }
