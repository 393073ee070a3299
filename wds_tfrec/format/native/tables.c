/* Work on tables of rows, in one call each. NumPy would need many, and gives up the GIL in each. */
#include "core.h"

/* Copies rows, and adds the chunks that they lie in to `kept`. */
static bool copy_rows(const Py_buffer *table, PyObject *chunks, const int64_t *places, size_t count,
                      Row *out, PyObject *kept) {
    const Row *rows = table->buf;
    size_t row_count = table->len / sizeof(Row), chunk_count = PyList_GET_SIZE(chunks);
    int64_t *numbers = calloc(chunk_count + 1, sizeof *numbers); /* in `kept`, from 1 */
    bool done = numbers || PyErr_NoMemory();
    for (size_t i = 0; done && i < count; i++) {
        size_t place = places ? (size_t)places[i] : i;
        size_t chunk = place < row_count ? (size_t)rows[place].chunk : chunk_count;
        if (chunk >= chunk_count) {
            done = PyErr_Format(PyExc_IndexError, "record index out of range");
            break;
        }
        if (!numbers[chunk]) {
            done = PyList_Append(kept, PyList_GET_ITEM(chunks, chunk)) == 0;
            numbers[chunk] = PyList_GET_SIZE(kept);
        }
        out[i] = rows[place];
        out[i].chunk = numbers[chunk] - 1;
    }
    free(numbers);
    return done;
}

PyObject *copy_table(PyObject *module, PyObject *args) {
    Py_buffer table, out, places = {0};
    PyObject *chunks, *kept;
    if (!PyArg_ParseTuple(args, "y*O!w*O!|y*", &table, &PyList_Type, &chunks, &out, &PyList_Type,
                          &kept, &places))
        return NULL;
    size_t count = places.obj ? places.len / sizeof(int64_t) : table.len / sizeof(Row);
    if (count * sizeof(Row) != (size_t)out.len) PyErr_SetString(PyExc_ValueError, "the rows don't fit");
    else copy_rows(&table, chunks, places.buf, count, out.buf, kept);
    PyBuffer_Release(&table);
    PyBuffer_Release(&out);
    if (places.obj) PyBuffer_Release(&places);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *payload_bytes(PyObject *module, PyObject *array) {
    Py_buffer table;
    if (PyObject_GetBuffer(array, &table, PyBUF_SIMPLE) < 0) return NULL;
    uint64_t total = 0;
    for (size_t i = 0; i < table.len / sizeof(Row); i++) total += ((const Row *)table.buf)[i].size;
    PyBuffer_Release(&table);
    return PyLong_FromUnsignedLongLong(total);
}

PyObject *origins(PyObject *module, PyObject *args) {
    enum { WIDTH = 9, PASS_SHIFT = 24 }; /* as in stages/origins.py and engine/shards.py */
    Py_buffer table;
    long long first_repeat, own_pass;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "y*LLK", &table, &first_repeat, &own_pass, &seed)) return NULL;
    size_t count = table.len / sizeof(Row);
    int64_t *out;
    PyObject *result = new_array(count * WIDTH, int64_dtype, (void **)&out);
    for (const Row *row = table.buf; result && count--; row++, out += WIDTH) {
        int64_t shard = row->shard & ((1 << PASS_SHIFT) - 1), pass = row->shard >> PASS_SHIFT;
        int64_t draw = (uint64_t)(pass - own_pass) << 32 ^ seed;
        int64_t origin[WIDTH] = {shard, row->number, row->offset, row->size, -1, pass, pass >= first_repeat, draw};
        memcpy(out, origin, sizeof origin);
    }
    PyBuffer_Release(&table);
    return result;
}

/* NumPy's bitgen_t, which its documentation fixes. */
typedef struct {
    void *state;
    uint64_t (*next_uint64)(void *state);
    uint32_t (*next_uint32)(void *state);
} BitGenerator;

PyObject *permutation(PyObject *module, PyObject *args) {
    PyObject *capsule;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "On", &capsule, &size)) return NULL;
    if ((size_t)size >> 32) return PyErr_Format(PyExc_ValueError, "can't permute %zd items", size);
    BitGenerator *bits = PyCapsule_GetPointer(capsule, "BitGenerator");
    int64_t *places;
    PyObject *array = bits ? new_array(size, int64_dtype, (void **)&places) : NULL;
    if (!array) return NULL;
    PyThreadState *thread = size > 1 << 15 ? PyEval_SaveThread() : NULL;
    for (Py_ssize_t i = 0; i < size; i++) places[i] = i;
    /* A draw that is too large swaps nothing, which costs less than a branch that is hard to foresee. */
    for (uint32_t last = size ? size - 1 : 0; last;) {
        uint32_t draw = bits->next_uint32(bits->state) & UINT32_MAX >> __builtin_clz(last);
        uint32_t is_kept = draw <= last, other = last ^ ((last ^ draw) & -is_kept);
        int64_t moved = places[other];
        places[other] = places[last];
        places[last] = moved;
        last -= is_kept;
    }
    if (thread) PyEval_RestoreThread(thread);
    return array;
}
