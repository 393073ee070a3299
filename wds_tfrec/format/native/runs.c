/* Many short runs of records from local files, in one call and without the GIL.
   It stops at the first run that is not as expected, and leaves that to the reader in Python. */
#include "core.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

/* The buffer stays in the processor's cache. A large record is read straight to its place. */
enum { BUFFER = 128 << 10, LARGE = 16 << 10, PAGE = 4 << 10 };
enum { AT_END_OF_FILE = -2 };

/* A row of the table that _core.pyi describes. */
typedef struct {
    int64_t path, shard, number, offset, skip, count, guess, end;
} Request;

typedef struct {
    PyObject *paths;
    Py_ssize_t max_size;
    bool verify;
    uint8_t *buffer;
    int descriptor;
    int64_t path;  /* of the open file */
    Span unread;   /* in the buffer */
    Record place;  /* of the first unread byte */
    int64_t until; /* the offset up to which reading ahead should pay */
} Reader;

static bool open_path(Reader *reader, int64_t path) {
    if (path == reader->path) return reader->descriptor >= 0;
    if (reader->descriptor >= 0) close(reader->descriptor);
    reader->path = path;
    const char *name = PyBytes_AS_STRING(PyTuple_GET_ITEM(reader->paths, path));
    return (reader->descriptor = open(name, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) >= 0;
}

/* Reads from `least` to `most` bytes. Returns how many, or -1. */
static ssize_t read_at(Reader *reader, uint8_t *target, size_t least, size_t most, int64_t offset) {
    size_t done = 0;
    while (done < least) {
        ssize_t count = pread(reader->descriptor, target + done, most - done, offset + done);
        if (count <= 0) return -1;
        done += count;
    }
    return done;
}

static bool gather(Reader *reader, size_t needed) {
    size_t held = span_size(reader->unread);
    if (held >= needed) return true;
    memmove(reader->buffer, reader->unread.at, held);
    int64_t wanted = reader->until - reader->place.offset;
    if (wanted < (int64_t)needed) wanted = needed + PAGE;
    if (wanted > BUFFER) wanted = BUFFER;
    ssize_t count = read_at(reader, reader->buffer + held, needed - held, wanted - held,
                            reader->place.offset + held);
    reader->unread = (Span){reader->buffer, reader->buffer + held + (count < 0 ? 0 : count)};
    return count >= 0;
}

static void pass_over(Reader *reader, size_t count) {
    size_t held = span_size(reader->unread);
    reader->unread.at += count < held ? count : held;
    reader->place.offset += count;
}

/* The payload size of the next frame, or -1. */
static Py_ssize_t next_size(Reader *reader) {
    if (!gather(reader, HEADER) || !checksum_follows(reader->unread.at, 8)) return -1;
    uint64_t size = load64(reader->unread.at);
    return size <= (uint64_t)reader->max_size ? (Py_ssize_t)size : -1;
}

static bool read_large(Reader *reader, Py_ssize_t size, Records *records) {
    /* A length alone must not take much memory, so the frame's last byte is looked for first. */
    uint8_t last;
    if (size > BUFFER * 64 && read_at(reader, &last, 1, 1, reader->place.offset + size + 15) < 0)
        return false;
    Record *record = allocate_record(size + OVERHEAD);
    if (!record) return false;
    *record = reader->place;
    record->size = size;
    size_t held = span_size(reader->unread) - HEADER, lacking = size + OVERHEAD - HEADER - held;
    memcpy(record->payload, reader->unread.at + HEADER, held);
    /* With the payload come its checksum and the next header, if there is one. */
    ssize_t count = read_at(reader, record->payload + held, lacking, lacking + HEADER,
                            reader->place.offset + HEADER + held);
    if (count < 0 || (reader->verify && !checksum_follows(record->payload, size))) {
        free(record);
        return false;
    }
    memcpy(reader->buffer, record->payload + held + lacking, count - lacking);
    reader->unread = (Span){reader->buffer, reader->buffer + count - lacking};
    reader->place.offset += size + OVERHEAD;
    reader->place.number++;
    append_record(records, record);
    return true;
}

static bool read_run(Reader *reader, const Request *request, Records *records) {
    if (!open_path(reader, request->path)) return false;
    reader->unread = (Span){reader->buffer, reader->buffer};
    reader->place = (Record){0, request->shard, request->number, request->offset};
    reader->until = request->offset + request->guess;
    int64_t first = request->number + request->skip, stop = first + request->count;
    while (reader->place.number < stop) {
        Py_ssize_t size = next_size(reader);
        if (size < 0) return false;
        bool is_whole = (size_t)size + OVERHEAD <= span_size(reader->unread);
        if (reader->place.number < first) {
            pass_over(reader, size + OVERHEAD);
            reader->place.number++;
        } else if (size >= LARGE && !is_whole) {
            if (!read_large(reader, size, records)) return false;
        } else {
            if (!gather(reader, size + OVERHEAD)) return false;
            int64_t offset = reader->place.offset;
            Py_ssize_t count =
                count_frames(reader->unread, stop - reader->place.number, reader->max_size);
            if (!copy_frames(reader->unread.at, count, reader->verify, &reader->place, records))
                return false;
            reader->unread.at += reader->place.offset - offset;
        }
    }
    if (request->end == AT_END_OF_FILE)
        return lseek(reader->descriptor, 0, SEEK_END) == reader->place.offset;
    return request->end < 0 || request->end == reader->place.offset;
}

/* If the runs are not in the page cache, the disk should work on all of them at once. */
static void announce(Reader *reader, const Request *requests, Py_ssize_t count) {
#if defined(RWF_NOWAIT) && defined(POSIX_FADV_WILLNEED)
    if (count < 2 || !open_path(reader, requests->path)) return;
    struct iovec byte = {reader->buffer, 1};
    if (preadv2(reader->descriptor, &byte, 1, requests->offset, RWF_NOWAIT) == 1) return;
    for (const Request *each = requests; each < requests + count; each++)
        if (open_path(reader, each->path))
            posix_fadvise(reader->descriptor, each->offset, each->guess, POSIX_FADV_WILLNEED);
#endif
}

static Py_ssize_t read_all(Reader *reader, const Request *requests, Py_ssize_t count,
                           Records *records, int64_t *ends) {
    Py_ssize_t done = 0;
    announce(reader, requests, count);
    for (; done < count; done++) {
        Py_ssize_t before = Py_SIZE(records);
        if (!read_run(reader, requests + done, records)) {
            take_back_records(records, before);
            break;
        }
        ends[done] = reader->place.offset;
    }
    if (reader->descriptor >= 0) close(reader->descriptor);
    return done;
}

/* How many records the requests ask for, or -1 if one is malformed. */
static Py_ssize_t records_asked(const Request *requests, Py_ssize_t count, PyObject *paths) {
    Py_ssize_t total = 0;
    for (const Request *each = requests; each < requests + count; each++) {
        bool is_sound = each->path >= 0 && each->path < PyTuple_GET_SIZE(paths) &&
                        PyBytes_Check(PyTuple_GET_ITEM(paths, each->path)) &&
                        (uint64_t)(each->number | each->offset | each->skip | each->guess) >> 60 == 0 &&
                        (uint64_t)each->count >> 32 == 0;
        if (!is_sound) return -1;
        total += each->count;
    }
    return total;
}

PyObject *read_runs(PyObject *module, PyObject *args) {
    Reader reader = {.descriptor = -1, .path = -1};
    Py_buffer table;
    int verify;
    if (!PyArg_ParseTuple(args, "O!y*np", &PyTuple_Type, &reader.paths, &table, &reader.max_size,
                          &verify))
        return NULL;
    reader.verify = verify;
    Py_ssize_t count = table.len / sizeof(Request), done = 0;
    Py_ssize_t total = records_asked(table.buf, count, reader.paths);
    if (total < 0) PyErr_SetString(PyExc_ValueError, "a request is out of range");
    void *ends;
    Records *records = total < 0 ? NULL : new_records(total);
    PyObject *array = records ? new_array(count, int64_dtype, &ends) : NULL, *result = NULL;
    if (array) {
        Py_BEGIN_ALLOW_THREADS
        if ((reader.buffer = malloc(BUFFER))) done = read_all(&reader, table.buf, count, records, ends);
        free(reader.buffer);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("ON", records, PySequence_GetSlice(array, 0, done));
    }
    Py_XDECREF(array);
    Py_XDECREF(records);
    PyBuffer_Release(&table);
    return result;
}
