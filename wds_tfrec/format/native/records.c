/* Records: an immutable sequence of encoded records, with no Python object for each. */
#include "core.h"

#include <pthread.h>

/* Shuffled records are out of cache, so loops fetch this many items ahead. */
enum { AHEAD = 16 };

/* A shuffle frees records in random order, where malloc spends longer on merging and splitting
   than parsing takes. So up to POOL_BYTES of small ones are kept by size, under a lock. */
enum { GRAIN = 64, SIZE_CLASSES = 128 };
#ifdef __SANITIZE_ADDRESS__
enum { MAX_POOLED = 0, POOL_BYTES = 0 };
#else
enum { MAX_POOLED = GRAIN * SIZE_CLASSES, POOL_BYTES = 16 << 20 };
#endif

/* Arrays, since following a list through freed records would miss the cache at every step. */
static struct Stack {
    Record **items;
    size_t count, capacity;
} pool[SIZE_CLASSES];
static size_t pooled_bytes;
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;

/* Whoever holds this lock never waits for the GIL. */
void lock_pool(void) { pthread_mutex_lock(&pool_lock); }
void unlock_pool(void) { pthread_mutex_unlock(&pool_lock); }

static inline size_t block_size(size_t size) {
    return sizeof(Record) + (size < MAX_POOLED ? size / GRAIN * GRAIN + GRAIN : size);
}

Record *allocate_record(size_t size) { return malloc(block_size(size)); }

/* Like allocate_record, but needs the lock, and gives NULL where the pool has none. */
Record *reuse_record(size_t size) {
    if (size >= MAX_POOLED || !pool[size / GRAIN].count) return NULL;
    struct Stack *stack = &pool[size / GRAIN];
    pooled_bytes -= block_size(size);
    return stack->items[--stack->count];
}

static bool make_room(struct Stack *stack) {
    if (stack->count < stack->capacity) return true;
    size_t capacity = 2 * stack->capacity + 64;
    Record **items = realloc(stack->items, capacity * sizeof *items);
    if (items) *stack = (struct Stack){items, stack->count, capacity};
    return items;
}

static void free_record(Record *record, size_t size) {
    if (size >= MAX_POOLED || pooled_bytes >= POOL_BYTES || !make_room(&pool[size / GRAIN])) {
        free(record);
        return;
    }
    struct Stack *stack = &pool[size / GRAIN];
    stack->items[stack->count++] = record;
    pooled_bytes += block_size(size);
}

Records *new_records(Py_ssize_t capacity) {
    Records *records = PyObject_NewVar(Records, &RecordsType, capacity);
    if (!records) return NULL;
    Py_SET_SIZE(records, 0);
    records->nbytes = 0;
    records->base = NULL;
    records->items = records->own_items;
    return records;
}

void append_record(Records *records, Record *record) {
    record->holders++;
    records->nbytes += record->size;
    records->items[Py_SIZE(records)] = record;
    Py_SET_SIZE(records, Py_SIZE(records) + 1);
}

/* For records that no one else has seen yet. Needs no GIL. */
void take_back_records(Records *records, Py_ssize_t kept) {
    for (Py_ssize_t i = kept; i < Py_SIZE(records); i++) {
        records->nbytes -= records->items[i]->size;
        free(records->items[i]);
    }
    Py_SET_SIZE(records, kept);
}

static inline Record *walk_to(const Records *records, Py_ssize_t i) {
    if (i + AHEAD < Py_SIZE(records)) __builtin_prefetch(records->items[i + AHEAD]);
    return records->items[i];
}

static void records_dealloc(Records *self) {
    bool is_locked = false;
    for (Py_ssize_t i = 0; !self->base && i < Py_SIZE(self); i++) {
        Record *record = walk_to(self, i);
        if (--record->holders) continue;
        PyObject *owner = record->owner;
        if (!is_locked) lock_pool();
        free_record(record, owner ? 0 : record->size);
        if (!(is_locked = !owner)) unlock_pool(); /* freeing the owner may run any code */
        Py_XDECREF(owner);
    }
    if (is_locked) unlock_pool();
    Py_XDECREF(self->base);
    PyObject_Free(self);
}

static PyObject *records_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"payloads", "shard", "number", "offset", NULL};
    PyObject *payloads;
    long long shard = 0, number = 0, offset = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!|LLL", names, &PyList_Type, &payloads,
                                     &shard, &number, &offset))
        return NULL;
    Records *self = new_records(PyList_GET_SIZE(payloads));
    for (Py_ssize_t i = 0; self && i < PyList_GET_SIZE(payloads); i++) {
        PyObject *payload = PyList_GET_ITEM(payloads, i);
        Py_ssize_t size = PyBytes_Size(payload);
        lock_pool();
        Record *record = size < 0 ? NULL : reuse_record(0);
        unlock_pool();
        if (size >= 0 && !record) record = allocate_record(0);
        if (!record) {
            Py_DECREF(self);
            return size < 0 ? NULL : PyErr_NoMemory();
        }
        *record = (Record){0, shard, number + i, offset, size, Py_NewRef(payload)};
        append_record(self, record);
        offset += size + 16;
    }
    return (PyObject *)self;
}

static Py_ssize_t records_length(Records *self) { return Py_SIZE(self); }

static PyObject *out_of_range(void) {
    PyErr_SetString(PyExc_IndexError, "record index out of range");
    return NULL;
}

static PyObject *records_item(Records *self, Py_ssize_t i) {
    if (i < 0 || i >= Py_SIZE(self)) return out_of_range();
    Record *record = walk_to(self, i);
    if (record->owner) return Py_NewRef(record->owner);
    return PyBytes_FromStringAndSize((const char *)record->payload, record->size);
}

static PyObject *records_subscript(Records *self, PyObject *key) {
    if (!PySlice_Check(key)) {
        Py_ssize_t i = PyNumber_AsSsize_t(key, PyExc_IndexError);
        if (i == -1 && PyErr_Occurred()) return NULL;
        return records_item(self, i < 0 ? i + Py_SIZE(self) : i);
    }
    Py_ssize_t start, stop, step;
    if (PySlice_Unpack(key, &start, &stop, &step) < 0) return NULL;
    Py_ssize_t count = PySlice_AdjustIndices(Py_SIZE(self), &start, &stop, step);
    Records *part = new_records(step == 1 ? 0 : count);
    if (part && step == 1 && count) {
        part->base = Py_NewRef(self->base ? self->base : (PyObject *)self);
        part->items = self->items + start;
        part->nbytes = -1;
        Py_SET_SIZE(part, count);
        return (PyObject *)part;
    }
    for (Py_ssize_t i = 0; part && i < count; i++)
        append_record(part, walk_to(self, start + i * step));
    return (PyObject *)part;
}

static PyObject *take_indices(Records *self, const Py_buffer *indices) {
    if (indices->ndim != 1 || indices->itemsize != 8 || !strchr("lq", indices->format[0]))
        return PyErr_Format(PyExc_TypeError, "indices must be a 1-D int64 array");
    Py_ssize_t count = indices->shape[0];
    Records *taken = new_records(count);
    if (!taken) return NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        uint64_t index = load64((const uint8_t *)indices->buf + i * indices->strides[0]);
        if (index >= (uint64_t)Py_SIZE(self)) {
            Py_DECREF(taken);
            return out_of_range();
        }
        taken->items[i] = self->items[index];
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i + AHEAD < count) __builtin_prefetch(taken->items[i + AHEAD]);
        append_record(taken, taken->items[i]);
    }
    return (PyObject *)taken;
}

static PyObject *records_take(Records *self, PyObject *array) {
    Py_buffer indices;
    if (PyObject_GetBuffer(array, &indices, PyBUF_RECORDS_RO) < 0) return NULL;
    PyObject *taken = take_indices(self, &indices);
    PyBuffer_Release(&indices);
    return taken;
}

static PyObject *records_concat(PyObject *unused, PyObject *args) {
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &parts)) return NULL;
    Py_ssize_t count = 0;
    for (Py_ssize_t p = 0; p < PyList_GET_SIZE(parts); p++) {
        if (!Py_IS_TYPE(PyList_GET_ITEM(parts, p), &RecordsType))
            return PyErr_Format(PyExc_TypeError, "only Records can be joined");
        count += Py_SIZE(PyList_GET_ITEM(parts, p));
    }
    Records *joined = new_records(count);
    for (Py_ssize_t p = 0; joined && p < PyList_GET_SIZE(parts); p++) {
        Records *part = (Records *)PyList_GET_ITEM(parts, p);
        for (Py_ssize_t i = 0; i < Py_SIZE(part); i++) append_record(joined, walk_to(part, i));
    }
    return (PyObject *)joined;
}

static PyObject *records_places(Records *self, PyObject *unused) {
    void *data;
    PyObject *flat = new_array(4 * Py_SIZE(self), int64_dtype, &data);
    if (!flat) return NULL;
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) {
        Record *record = walk_to(self, i);
        int64_t place[] = {record->shard, record->number, record->offset, record->size};
        memcpy((int64_t *)data + 4 * i, place, sizeof place);
    }
    PyObject *places = PyObject_CallMethod(flat, "reshape", "ni", Py_SIZE(self), 4);
    Py_DECREF(flat);
    return places;
}

static PyObject *records_nbytes(Records *self, void *unused) {
    if (self->nbytes < 0) {
        self->nbytes = 0;
        for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) self->nbytes += walk_to(self, i)->size;
    }
    return PyLong_FromSsize_t(self->nbytes);
}

PyTypeObject RecordsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "wds_tfrec.format._core.Records",
    .tp_basicsize = sizeof(Records),
    .tp_itemsize = sizeof(Record *),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = records_new,
    .tp_dealloc = (destructor)records_dealloc,
    .tp_iter = PySeqIter_New,
    .tp_as_sequence = &(PySequenceMethods){.sq_length = (lenfunc)records_length,
                                           .sq_item = (ssizeargfunc)records_item},
    .tp_as_mapping = &(PyMappingMethods){.mp_subscript = (binaryfunc)records_subscript},
    .tp_getset = (PyGetSetDef[]){{"nbytes", (getter)records_nbytes}, {NULL}},
    .tp_methods = (PyMethodDef[]){{"take", (PyCFunction)records_take, METH_O},
                                  {"concat", records_concat, METH_VARARGS | METH_STATIC},
                                  {"places", (PyCFunction)records_places, METH_NOARGS},
                                  {NULL}},
};
