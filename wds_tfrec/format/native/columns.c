/* Records to columns. Any fault, and the rare repeated key, only makes this return false:
   Python then takes the records one by one, and is the one place that words errors. */
#include "columns.h"

enum { HEAD = 16, CHUNK = 1024, CACHE_LINE = 64 };

static inline uint64_t low_bytes(size_t count) {
    static const uint64_t masks[] = {0,          0xff,         0xffff,           0xffffff, 0xffffffff,
                                     0xffffffffff, 0xffffffffffff, 0xffffffffffffff, UINT64_MAX};
    return masks[count < 8 ? count : 8];
}

/* `readable` is where the memory around the name ends. */
static inline void load_head(Span name, const uint8_t *readable, uint64_t head[2]) {
    size_t size = span_size(name);
    uint8_t copy[HEAD];
    if (readable - name.at < HEAD) name.at = memcpy(memset(copy, 0, HEAD), name.at, size);
    head[0] = load64(name.at) & low_bytes(size);
    head[1] = load64(name.at + 8) & low_bytes(size < 8 ? 0 : size - 8);
}

static inline size_t first_slot(const Schema *schema, Span name, const uint64_t head[2]) {
    uint64_t hash = head[0] + (head[1] << 29 | head[1] >> 35);
    for (size_t left = span_size(name); left > HEAD; left -= 8)
        hash = (hash ^ hash >> 32) * schema->multiplier + load64(name.at + left - 8);
    return (hash ^ hash >> 32) * schema->multiplier >> (64 - schema->slot_bits);
}

static inline size_t next_slot(const Schema *schema, size_t slot) {
    return (slot + 1) & (((size_t)1 << schema->slot_bits) - 1);
}

/* Keys may come in any order, so a collision is a mispredicted branch: look for a hash with none. */
void build_slots(Schema *schema) {
    schema->multiplier = 1;
    for (int attempt = 0, collisions = 1; collisions && attempt < 32; attempt++) {
        schema->multiplier *= 0x9e3779b97f4a7c15u;
        memset(schema->slots, 0, sizeof *schema->slots << schema->slot_bits);
        collisions = 0;
        for (size_t i = 0; i < schema->count; i++) {
            Column *column = &schema->columns[i];
            load_head(column->name, column->name.end, column->head);
            size_t slot = first_slot(schema, column->name, column->head);
            for (; schema->slots[slot]; collisions++) slot = next_slot(schema, slot);
            schema->slots[slot] = i + 1;
        }
    }
}

/* The index of the column with this name, or -1. */
static inline ptrdiff_t find_column(const Schema *schema, Span name, bool is_list,
                                    const uint8_t *readable) {
    uint64_t head[2];
    load_head(name, readable, head);
    size_t size = span_size(name), slot = first_slot(schema, name, head);
    for (; schema->slots[slot]; slot = next_slot(schema, slot)) {
        const Column *column = &schema->columns[schema->slots[slot] - 1];
        if (column->head[0] == head[0] && column->head[1] == head[1] &&
            span_size(column->name) == size && column->is_list == is_list &&
            (size <= HEAD || !memcmp(column->name.at, name.at, size)))
            return schema->slots[slot] - 1;
    }
    return -1;
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static bool in_range(const Column *column, const int64_t *values, size_t count) {
    /* Each range spans a power of two, so the bits that lie outside it can be gathered. */
    uint64_t bits = 0, low = column->low, width = column->high - low;
    if (width == UINT64_MAX) return true;
    for (size_t i = 0; i < count; i++) bits |= values[i] - low;
    return bits <= width;
}

#define NARROW(type) \
    for (size_t i = 0; i < count; i++) ((type *)out)[i] = values[i]

static void narrow(uint8_t *restrict out, size_t itemsize, const int64_t *values, size_t count) {
    switch (itemsize) {
    case 1: NARROW(uint8_t); break;
    case 2: NARROW(uint16_t); break;
    case 4: NARROW(uint32_t); break;
    default: memcpy(out, values, 8 * count);
    }
}

/* This and copy_bytes store the values that fit in the row, and count them all. */
static ptrdiff_t copy_ints(const Column *column, const Values *values, uint8_t *row) {
    int64_t chunk[CHUNK];
    size_t total = 0;
    for (size_t i = 0; i < values->count; i++)
        for (Span run = values->runs[i]; span_size(run);) {
            ptrdiff_t count = decode_varints(&run, chunk, CHUNK);
            if (count == MALFORMED || !in_range(column, chunk, count)) return MALFORMED;
            if (total < column->size)
                narrow(row + total * column->itemsize, column->itemsize, chunk,
                       smaller(count, column->size - total));
            total += count;
        }
    return total;
}

static ptrdiff_t copy_bytes(const Column *column, const Values *values, uint8_t *row) {
    size_t total = 0, room = column->size * column->itemsize;
    for (size_t i = 0; i < values->count; i++) {
        size_t size = span_size(values->runs[i]);
        if (total < room) memcpy(row + total, values->runs[i].at, smaller(size, room - total));
        total += size;
    }
    return total % column->itemsize ? MALFORMED : (ptrdiff_t)(total / column->itemsize);
}

static uint8_t *row_data(const Column *column, const Output *output, size_t row) {
    return output->data + row * column->size * column->itemsize;
}

static bool fill_absent(const Column *column, Output *output, size_t row) {
    if (!column->kind) return true; /* its entry stays zeroed */
    if (!column->fallback) return false;
    memcpy(row_data(column, output, row), column->fallback, column->size * column->itemsize);
    if (column->unit) output->lengths[row] = column->fallback_length;
    return true;
}

static bool fill_entry(const Column *column, Output *output, size_t row, const Entry *entry,
                       Values *values) {
    if (!column->kind) {
        output->entries[row] = *entry;
        return true;
    }
    if (!read_feature(entry, values)) return false;
    bool untyped = values->kind <= BYTES && !values->count; /* in Python, [] */
    if (untyped && column->fallback) return fill_absent(column, output, row);
    if (!untyped && values->kind != column->kind) return false;
    uint8_t *data = row_data(column, output, row);
    ptrdiff_t copied = (column->kind == INTS ? copy_ints : copy_bytes)(column, values, data);
    if (copied == MALFORMED) return false;
    size_t count = copied;
    if (!column->unit) return count == column->size;
    if (count % column->unit || (count > column->size && !column->truncate)) return false;
    count = smaller(count, column->size);
    output->lengths[row] = count / column->unit;
    memcpy(data + count * column->itemsize, column->padding,
           (column->size - count) * column->itemsize);
    return true;
}

/* Fills from the front of `map` while entries are single numbers in the form that writers use:
       0a size  0a name_size name  12 n+4  kind n+2  0a n  number
   It does not branch on kind or length, and always stores 8 bytes, which may spill into rows
   that are still to come. Returns how many columns it filled. */
static size_t fill_scalars(const Schema *schema, Span *map, Output *outputs, size_t row) {
    const uint8_t *at = map->at, *end = map->end;
    size_t filled = 0;
    while (end - at >= 4 + HEAD) {
        size_t size = at[1], name_size = at[3], n = size - name_size - 8;
        if ((load32(at) & 0x80ff80ff) != 0x000a000a || n - 1 >= 8 || size + 2 > (size_t)(end - at))
            break;
        Span name = {at + 4, at + 4 + name_size};
        const uint8_t *next = at + 2 + size;
        uint64_t nesting = load64(name.end - 2) >> 16, word = load64(next - 8) >> (64 - 8 * n);
        if ((nesting & 0xffffff00ffff) != 0x000a02000412 + n * 0x010001000100) break;
        ptrdiff_t index = find_column(schema, name, false, end);
        if (index >= 0) {
            const Column *column = &schema->columns[index];
            Output *output = &outputs[index];
            uint64_t is_int = -(uint64_t)(column->kind == INTS);
            uint64_t value = (join_septets(word) & is_int) | (word & ~is_int);
            uint64_t bad_int = (~word & HIGH_BITS & low_bytes(n)) ^ (uint64_t)0x80 << 8 * (n - 1);
            uint64_t bad = (bad_int & is_int) | ((n ^ 4) & ~is_int) | (value & ~column->high) |
                           ((nesting >> 16 & 0xff) ^ LENGTH_TAG(column->scalar_kind));
            if (bad || !column->scalar_kind || output->rows_done > row) break;
            memcpy(output->data + row * column->itemsize, &value, 8);
            output->rows_done = row + 1;
            filled++;
        }
        at = next;
    }
    map->at = at;
    return filled;
}

static bool fill_row(const Schema *schema, Span payload, Output *outputs, size_t row,
                     bool may_spill, Values *scratch) {
    Entries entries = {.rest = payload};
    Entry entry;
    size_t filled = 0;
    int found;
    bool any = false;
    while ((found = next_entry(&entries, &entry)) == FOUND) {
        any = true;
        ptrdiff_t index = find_column(schema, entry.name, entry.is_list, payload.end);
        if (index >= 0) {
            if (outputs[index].rows_done > row) return false;
            if (!fill_entry(&schema->columns[index], &outputs[index], row, &entry, scratch))
                return false;
            outputs[index].rows_done = row + 1;
            filled++;
        }
        if (may_spill && !entries.is_list) filled += fill_scalars(schema, &entries.map, outputs, row);
    }
    if (found == MALFORMED || !(any || may_be_empty_example(payload))) return false;
    for (size_t i = 0; filled < schema->count && i < schema->count; i++)
        if (outputs[i].rows_done <= row && !fill_absent(&schema->columns[i], &outputs[i], row))
            return false;
    return true;
}

static inline void prefetch_payload(const Record *record) {
    Span payload = record_payload(record);
    for (size_t i = 0; i < smaller(span_size(payload), 2048); i += CACHE_LINE)
        __builtin_prefetch(payload.at + i);
}

bool fill_columns(const Schema *schema, const Records *records, Output *outputs, Values *scratch) {
    size_t rows = Py_SIZE(records);
    for (size_t row = 0; row < rows; row++) {
        /* Shuffled records lie far apart, where the processor can't foresee them. */
        if (row + 4 < rows) __builtin_prefetch(records->items[row + 4]);
        if (row + 2 < rows) prefetch_payload(records->items[row + 2]);
        Span payload = record_payload(records->items[row]);
        if (!fill_row(schema, payload, outputs, row, row + 8 <= rows, scratch)) return false;
    }
    return true;
}
