/* Extents to a table of records, in one call and without the GIL: local ones are read first.
   An extent only yields its whole, sound frames. Python decides what to do about the rest. */
#include "core.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* A row of the table that extents.py describes. */
typedef struct {
    int64_t file, shard, number, offset, skip, count, length, start, got, found, end;
} Extent;

typedef struct {
    PyObject *files; /* a tuple of what local_file in extents.py makes */
    int64_t number;  /* of the open one */
    int descriptor;
} Files;

static bool is_same_version(int descriptor, PyObject *file) {
    struct stat found;
    const int64_t *version = (const int64_t *)PyBytes_AS_STRING(PyTuple_GET_ITEM(file, 1));
    return fstat(descriptor, &found) == 0 && found.st_size == version[0] &&
           found.st_mtim.tv_sec * 1000000000ll + found.st_mtim.tv_nsec == version[1];
}

static void close_file(Files *files) {
    if (files->descriptor >= 0) close(files->descriptor);
    files->descriptor = files->number = -1;
}

static bool open_file(Files *files, int64_t number) {
    if (number != files->number) {
        close_file(files);
        PyObject *path = PyTuple_GET_ITEM(PyTuple_GET_ITEM(files->files, number), 0);
        files->descriptor = open(PyBytes_AS_STRING(path), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        files->number = number;
    }
    return files->descriptor >= 0;
}

/* Gets nothing if the file can't be read. */
static void read_extent(Files *files, Extent *extent, uint8_t *chunk) {
    ssize_t count = open_file(files, extent->file);
    for (extent->got = 0; count > 0 && extent->got < extent->length; extent->got += count)
        count = pread(files->descriptor, chunk + extent->start + extent->got,
                      extent->length - extent->got, extent->offset + extent->got);
    if (count < 0) extent->got = 0;
}

static Row *frame_extent(Extent *extent, const uint8_t *chunk, Row *row, const Row *last,
                         Py_ssize_t max_size, bool verify) {
    const uint8_t *first = chunk + extent->start;
    Span rest = {first, first + extent->got};
    Py_ssize_t size;
    int64_t passed = 0;
    for (; passed < extent->skip + extent->count && (size = whole_frame(rest, max_size)) >= 0;
         passed++, rest.at += size + OVERHEAD) {
        if (passed < extent->skip) continue;
        if (row == last || (verify && !checksum_follows(rest.at + HEADER, size))) break;
        *row++ = (Row){extent->shard, extent->number + passed, extent->offset + (rest.at - first),
                       size, 0, rest.at + HEADER - chunk};
    }
    extent->found = passed > extent->skip ? passed - extent->skip : 0;
    extent->end = extent->offset + (rest.at - first);
    return row;
}

static Row *frame_all(Files *files, Extent *extents, size_t count, uint8_t *chunk, Row *row,
                      const Row *last, Py_ssize_t max_size, bool verify) {
    Extent *unchecked = extents;
    Row *checked = row;
    for (Extent *extent = extents; extent < extents + count; extent++) {
        if (files->files) read_extent(files, extent, chunk);
        row = frame_extent(extent, chunk, row, last, max_size, verify);
        if (!files->files || (extent + 1 < extents + count && extent[1].file == extent->file)) continue;
        /* After the reads, so that a file that is rewritten under them shows too. */
        if (!is_same_version(files->descriptor, PyTuple_GET_ITEM(files->files, extent->file)))
            for (row = checked; unchecked <= extent; unchecked++) unchecked->got = unchecked->found = 0;
        unchecked = extent + 1;
        checked = row;
    }
    close_file(files);
    return row;
}

static bool is_file(PyObject *files, int64_t number) {
    if (!PyTuple_Check(files) || (uint64_t)number >= (uint64_t)PyTuple_GET_SIZE(files)) return false;
    PyObject *file = PyTuple_GET_ITEM(files, number);
    return PyTuple_Check(file) && Py_SIZE(file) == 2 && PyBytes_Check(PyTuple_GET_ITEM(file, 0)) &&
           PyBytes_Check(PyTuple_GET_ITEM(file, 1)) && Py_SIZE(PyTuple_GET_ITEM(file, 1)) == 16;
}

static bool are_sound(const Extent *extents, size_t count, PyObject *files, int64_t room) {
    for (const Extent *each = extents; each < extents + count; each++) {
        int64_t length = files ? each->length : each->got;
        uint64_t bits = each->number | each->offset | each->skip | each->count | each->start | length;
        if (bits >> 61 || each->start + length > room || (files && !is_file(files, each->file))) {
            PyErr_SetString(PyExc_ValueError, "an extent is out of range");
            return false;
        }
    }
    return true;
}

PyObject *frame_extents(PyObject *module, PyObject *args) {
    Files files = {.number = -1, .descriptor = -1};
    Py_buffer table, chunk, rows;
    Py_ssize_t max_size;
    int verify;
    if (!PyArg_ParseTuple(args, "w*y*w*np|O", &table, &chunk, &rows, &max_size, &verify, &files.files))
        return NULL;
    size_t count = table.len / sizeof(Extent);
    Row *first = rows.buf, *end = NULL;
    if (files.files && chunk.readonly) {
        PyErr_SetString(PyExc_ValueError, "files can't be read into this chunk");
    } else if (are_sound(table.buf, count, files.files, chunk.len)) {
        Py_BEGIN_ALLOW_THREADS
        end = frame_all(&files, table.buf, count, chunk.buf, first, first + rows.len / sizeof(Row),
                        max_size, verify);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&table);
    PyBuffer_Release(&chunk);
    PyBuffer_Release(&rows);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(end - first);
}

/* Some extents tell for all. Returns whether the disk was asked for anything. */
static bool announce_all(Files *files, const Extent *extents, size_t count) {
    bool is_cold = false;
#if defined(RWF_NOWAIT) && defined(POSIX_FADV_WILLNEED)
    uint8_t byte;
    for (size_t i = 0; i < count && !is_cold; i += count / 4 + 1)
        is_cold = open_file(files, extents[i].file) &&
                  preadv2(files->descriptor, &(struct iovec){&byte, 1}, 1,
                          extents[i].offset + extents[i].length / 2, RWF_NOWAIT) < 0;
    for (const Extent *each = extents; is_cold && each < extents + count; each++)
        if (each->length && open_file(files, each->file))
            posix_fadvise(files->descriptor, each->offset, each->length, POSIX_FADV_WILLNEED);
    close_file(files);
#endif
    return is_cold;
}

PyObject *announce_extents(PyObject *module, PyObject *args) {
    Files files = {.number = -1, .descriptor = -1};
    Py_buffer table;
    if (!PyArg_ParseTuple(args, "y*O", &table, &files.files)) return NULL;
    size_t count = table.len / sizeof(Extent);
    bool is_cold = false;
    if (are_sound(table.buf, count, files.files, INT64_MAX)) {
        Py_BEGIN_ALLOW_THREADS
        is_cold = announce_all(&files, table.buf, count);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&table);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_cold);
}
