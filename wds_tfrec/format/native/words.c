#include "words.h"

#include <structmember.h>

enum { MOST_WORDS = 1 << 30, AHEAD = 16, GROUP = 32, UNKNOWN_WORD = -1 };

static inline Span word_at(const WordTable *table, size_t place) {
    return (Span){table->text + table->borders[place], table->text + table->borders[place + 1]};
}

static inline uint32_t mark_of(const WordTable *table, uint64_t hash) {
    return hash >> 32 & ~table->mask;
}

/* The slot that holds the word, or the empty one that would. */
static uint32_t *slot_of(const WordTable *table, Span word, uint64_t hash) {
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

static inline int64_t id_of(Numbering numbering, Span word, uint64_t hash) {
    const WordTable *table = numbering.table;
    uint32_t place = table ? *slot_of(table, word, hash) & table->mask : 0;
    if (place) return place - 1;
    if (!numbering.buckets) return UNKNOWN_WORD;
    return (table ? table->count : 0) + bucket_of(numbering, hash);
}

/* A look-up in a large table waits for memory three times: for the slot, the borders and the text.
   So a group of words takes each of these steps together. */
static void fetch_group(const WordTable *table, const uint64_t *hashes, size_t count) {
    uint32_t places[GROUP];
    for (size_t i = 0; i < count; i++) __builtin_prefetch(&table->slots[hashes[i] & table->mask]);
    for (size_t i = 0; i < count; i++) {
        uint32_t slot = table->slots[hashes[i] & table->mask];
        if ((slot & ~table->mask) != mark_of(table, hashes[i]))
            slot = table->slots[(hashes[i] + 1) & table->mask];
        places[i] = slot ? (slot & table->mask) - 1 : 0;
        __builtin_prefetch(&table->borders[places[i]]);
    }
    for (size_t i = 0; i < count; i++) __builtin_prefetch(table->text + table->borders[places[i]]);
}

bool find_ids(Numbering numbering, const Span *words, size_t count, int64_t *ids, size_t room) {
    uint64_t hashes[GROUP];
    for (size_t first = 0; first < count; first += GROUP) {
        size_t size = count - first < GROUP ? count - first : GROUP;
        for (size_t i = first; i < first + size; i++) {
            if (i + GROUP < count) __builtin_prefetch(words[i + GROUP].at);
            hashes[i - first] = fingerprint(words[i]);
        }
        if (numbering.table) fetch_group(numbering.table, hashes, size);
        for (size_t i = first; i < first + size; i++) {
            int64_t id = id_of(numbering, words[i], hashes[i - first]);
            if (id == UNKNOWN_WORD) return false;
            if (i < room) ids[i] = id;
        }
    }
    return true;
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
        char *text;
        Py_ssize_t size;
        if (PyBytes_AsStringAndSize(PyTuple_GET_ITEM(words, i), &text, &size) < 0) {
            Py_CLEAR(array);
            break;
        }
        Span word = {(uint8_t *)text, (uint8_t *)text + size};
        ids[i] = id_of(numbering, word, fingerprint(word));
    }
    return array;
}
