#include "words.h"

#include <structmember.h>

enum { MOST_WORDS = 1 << 30, AHEAD = 16 };

static inline Span word_at(const WordTable *table, size_t place) {
    return (Span){table->text + table->borders[place], table->text + table->borders[place + 1]};
}

static inline uint32_t mark_of(const WordTable *table, uint64_t hash) {
    return hash >> 32 & ~table->mask;
}

uint32_t *slot_of(const WordTable *table, Span word, uint64_t hash) {
    for (size_t i = hash;; i++) {
        uint32_t *slot = &table->slots[i & table->mask];
        if (!*slot) return slot;
        if ((*slot & ~table->mask) != mark_of(table, hash)) continue;
        Span held = word_at(table, (*slot & table->mask) - 1);
        if (span_size(held) == span_size(word) && !memcmp(held.at, word.at, span_size(word)))
            return slot;
    }
}

/* Returns the place of the first word that came before, or -1. */
static Py_ssize_t enter_words(WordTable *table) {
    for (size_t place = 0; place < table->count; place++) {
        /* A large table outgrows the cache, and hashing twice costs less than waiting for it. */
        size_t soon = place + AHEAD < table->count ? place + AHEAD : place;
        __builtin_prefetch(&table->slots[fingerprint(word_at(table, soon)) & table->mask]);
        uint64_t hash = fingerprint(word_at(table, place));
        uint32_t *slot = slot_of(table, word_at(table, place), hash);
        if (*slot) return place;
        *slot = mark_of(table, hash) | (place + 1);
    }
    return -1;
}

static void table_dealloc(WordTable *self) {
    Py_XDECREF(self->owners);
    free(self->slots);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *text, *border_bytes;
    if (!PyArg_ParseTuple(args, "SS", &text, &border_bytes)) return NULL;
    const uint32_t *borders = (const uint32_t *)PyBytes_AS_STRING(border_bytes);
    size_t count = Py_SIZE(border_bytes) / sizeof *borders - 1;
    bool fits = count <= MOST_WORDS && borders[count] == Py_SIZE(text);
    for (size_t i = 0; fits && i < count; i++) fits = borders[i] <= borders[i + 1];
    if (!fits) return PyErr_Format(PyExc_ValueError, "the borders do not divide up the text");
    WordTable *self = (WordTable *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->owners = Py_NewRef(args);
    self->text = (const uint8_t *)PyBytes_AS_STRING(text);
    self->borders = borders;
    self->count = count;
    while (self->mask < count + count / 2) self->mask = 2 * self->mask + 1;
    if (!(self->slots = calloc((size_t)self->mask + 1, sizeof *self->slots))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    Py_BEGIN_ALLOW_THREADS
    self->repeated = enter_words(self);
    Py_END_ALLOW_THREADS
    return (PyObject *)self;
}

PyTypeObject WordTableType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "wds_tfrec.format._core.WordTable",
    .tp_basicsize = sizeof(WordTable),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = table_new,
    .tp_dealloc = (destructor)table_dealloc,
    .tp_members =
        (PyMemberDef[]){{"repeated", T_PYSSIZET, offsetof(WordTable, repeated), READONLY}, {NULL}},
};

bool read_numbering(PyObject *table, long long buckets, Numbering *numbering) {
    if (buckets < 0 || !(table == Py_None || Py_IS_TYPE(table, &WordTableType))) {
        PyErr_SetString(PyExc_ValueError, "words are numbered by a WordTable and buckets");
        return false;
    }
    WordTable *words = table == Py_None ? NULL : (WordTable *)table;
    *numbering = (Numbering){words, buckets, buckets ? UINT64_MAX / buckets : 0};
    return true;
}

PyObject *word_ids(PyObject *module, PyObject *args) {
    PyObject *words, *table;
    long long buckets;
    Numbering numbering;
    if (!PyArg_ParseTuple(args, "O!OL", &PyTuple_Type, &words, &table, &buckets) ||
        !read_numbering(table, buckets, &numbering))
        return NULL;
    if (!numbering.table && !buckets) return PyErr_Format(PyExc_ValueError, "nothing numbers them");
    void *data = NULL;
    PyObject *array = new_array(PyTuple_GET_SIZE(words), int64_dtype, &data);
    int64_t *ids = data;
    for (Py_ssize_t i = 0; array && i < PyTuple_GET_SIZE(words); i++) {
        char *word;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GET_ITEM(words, i), &word, &size) < 0) Py_CLEAR(array);
        else ids[i] = id_of(numbering, (Span){(uint8_t *)word, (uint8_t *)word + size});
    }
    return array;
}
