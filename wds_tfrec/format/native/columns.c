/* Records to columns. Any fault, and the rare repeated key, only makes this return false:
   Python then takes the records one by one, and is the one place that words errors. */
#include "columns.h"

enum { TAIL = 16, CHUNK = 1024 };

/* Such a function is compiled once more for each processor that a caller is built for. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* Names lie in records or bytes objects, both of which can be read from before their start. */
static inline void load_tail(Span name, uint64_t tail[2]) {
    static const uint64_t zeros_then_ones[] = {0, 0, UINT64_MAX, UINT64_MAX};
    const uint8_t *mask = (const uint8_t *)zeros_then_ones + smaller(span_size(name), TAIL);
    tail[0] = load64(name.end - 16) & load64(mask);
    tail[1] = load64(name.end - 8) & load64(mask + 8);
}

static inline size_t first_slot(const Schema *schema, Span name, const uint64_t tail[2]) {
    uint64_t hash = tail[0] + (tail[1] << 32 | tail[1] >> 32);
    for (; __builtin_expect(span_size(name) > TAIL, 0); name.at += 8)
        hash = (hash ^ hash >> 32) * schema->multiplier + load64(name.at);
    return hash * schema->multiplier >> schema->slot_shift;
}

static Scalar describe_scalar(const Column *column, int n) {
    bool is_int = column->kind == INTS;
    if (column->size != 1 || column->unit || !(is_int || (column->kind == FLOATS && n == 4)))
        return (Scalar){.nesting = UINT64_MAX};
    uint8_t nesting[8] = {LENGTH_TAG(2), n + 4, LENGTH_TAG(column->kind), n + 2, LENGTH_TAG(1), n};
    Scalar scalar = {.nesting = load64(nesting)};
    for (int i = 0, shift = 64 - 8 * n; i < n; i++, shift += 8) {
        uint64_t bits = is_int ? column->high >> 7 * i & 0x7f : 0xff;
        scalar.value_bits |= bits << shift;
        scalar.checked |= (bits ^ 0xff) << shift;
        if (is_int && i < n - 1) scalar.expected |= (uint64_t)0x80 << shift;
    }
    return scalar;
}

static void prepare_column(Column *column, size_t index) {
    load_tail(column->name, column->tail);
    column->name_size = span_size(column->name);
    column->index = index;
    for (int n = 1; n <= 8; n++) column->scalars[n - 1] = describe_scalar(column, n);
}

/* Keys may come in any order, so a collision is a mispredicted branch: look for a hash with none.
 */
void prepare_schema(Schema *schema) {
    for (size_t i = 0; i < schema->count; i++) prepare_column(&schema->columns[i], i);
    schema->multiplier = 1;
    for (size_t attempt = 0, collisions = 1; collisions && attempt < 32; attempt++) {
        schema->multiplier *= 0x9e3779b97f4a7c15u;
        memset(schema->slots, 0, schema->slot_count * sizeof *schema->slots);
        collisions = 0;
        for (size_t i = 0; i < schema->count; i++) {
            size_t slot = first_slot(schema, schema->columns[i].name, schema->columns[i].tail);
            for (; schema->slots[slot]; slot++) collisions++;
            schema->slots[slot] = &schema->columns[i];
        }
    }
}

static inline const Column *find_column(const Schema *schema, Span name, bool is_list) {
    uint64_t tail[2];
    load_tail(name, tail);
    size_t size = span_size(name);
    Column **slot = schema->slots + first_slot(schema, name, tail), *column;
    while ((column = *slot++)) {
        uint64_t differs = (column->tail[0] ^ tail[0]) | (column->tail[1] ^ tail[1]) |
                           (column->name_size ^ size) | (column->is_list ^ is_list);
        for (size_t i = 0; __builtin_expect(i + TAIL < size, 0) && !differs; i += 8)
            differs = load64(column->name.at + i) ^ load64(name.at + i);
        if (__builtin_expect(!differs, 1)) break;
    }
    return column;
}

ALWAYS_INLINE bool in_range(const Column *column, const int64_t *values, size_t count) {
    /* Each range spans a power of two, so the bits that lie outside it can be gathered. */
    uint64_t bits = 0, low = column->low, width = column->high - low;
    if (width == UINT64_MAX) return true;
    for (size_t i = 0; i < count; i++) bits |= values[i] - low;
    return bits <= width;
}

#define NARROW(type)                                                                               \
    for (size_t i = 0; i < count; i++) ((type *)out)[i] = values[i]

ALWAYS_INLINE void narrow(uint8_t *restrict out, size_t itemsize, const int64_t *values, size_t count) {
    switch (itemsize) {
    case 1: NARROW(uint8_t); break;
    case 2: NARROW(uint16_t); break;
    case 4: NARROW(uint32_t); break;
    default: memcpy(out, values, 8 * count);
    }
}

/* This and copy_bytes store the values that fit in the row, and count them all. */
ALWAYS_INLINE ptrdiff_t copy_ints_inline(const Column *column, const Values *values, uint8_t *row,
                                         bool may_spill) {
    int64_t chunk[CHUNK];
    size_t total = 0;
    for (size_t i = 0; i < values->count; i++)
        for (Span run = values->runs[i]; span_size(run);) {
            /* The decoder wants room to scribble in, and the next row is still to be written. */
            bool in_place = may_spill && column->itemsize == 8 && total < column->size;
            int64_t *out = in_place ? (int64_t *)row + total : chunk;
            ptrdiff_t count = decode_varints(&run, out, in_place ? 2 * column->size - total : CHUNK);
            if (count == MALFORMED || !in_range(column, out, count)) return MALFORMED;
            if (!in_place && total < column->size)
                narrow(row + total * column->itemsize, column->itemsize, chunk,
                       smaller(count, column->size - total));
            total += count;
        }
    return total;
}

static ptrdiff_t copy_ints_portable(const Column *column, const Values *values, uint8_t *row,
                                    bool may_spill) {
    return copy_ints_inline(column, values, row, may_spill);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static ptrdiff_t
copy_ints_avx2(const Column *column, const Values *values, uint8_t *row, bool may_spill) {
    return copy_ints_inline(column, values, row, may_spill);
}
#endif

static ptrdiff_t (*copy_ints)(const Column *column, const Values *values, uint8_t *row,
                              bool may_spill);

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
    if (keeps_entries(column)) return true; /* its entry stays zeroed */
    if (!column->fallback) return false;
    memcpy(row_data(column, output, row), column->fallback, column->size * column->itemsize);
    if (column->unit) output->lengths[row] = column->fallback_length;
    return true;
}

static bool fill_entry(const Column *column, Output *output, size_t row, const Entry *entry,
                       bool may_spill, Values *values) {
    if (keeps_entries(column)) {
        output->entries[row] = *entry;
        return true;
    }
    if (!read_feature(entry, values)) return false;
    bool untyped = values->kind <= BYTES && !values->count; /* in Python, [] */
    if (untyped && column->fallback) return fill_absent(column, output, row);
    if (!untyped && values->kind != column->kind) return false;
    uint8_t *data = row_data(column, output, row);
    ptrdiff_t copied = column->kind == INTS ? copy_ints(column, values, data, may_spill)
                                            : copy_bytes(column, values, data);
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
ALWAYS_INLINE size_t fill_scalars_with(uint64_t gather(uint64_t word, uint64_t bits, size_t n),
                                       const Schema *shared, Span *map, Output *outputs,
                                       size_t row) {
    const Schema schema = *shared; /* a copy, which stores can't be suspected of changing */
    const uint8_t *at = map->at, *end = map->end;
    size_t filled = 0;
    while (end - at >= 4) {
        size_t size = at[1], name_size = at[3], n = size - name_size - 8;
        if ((load32(at) & 0x80ff80ff) != 0x000a000a || n - 1 >= 8 || size + 2 > (size_t)(end - at))
            break;
        const uint8_t *next = at + 2 + size;
        Span name = {at + 4, at + 4 + name_size};
        uint64_t nesting = load64(name.end - 2) >> 16;
        const Column *column = find_column(&schema, name, false);
        if (__builtin_expect(column != NULL, 1)) {
            Output *output = &outputs[column->index];
            const Scalar *scalar = &column->scalars[n - 1];
            uint64_t word = load64(next - 8), value = gather(word, scalar->value_bits, n);
            if (nesting != scalar->nesting || (word & scalar->checked) != scalar->expected ||
                output->rows_done > row)
                break;
            output->rows_done = row + 1;
            memcpy(output->data + row * column->itemsize, &value, 8);
            filled++;
        } else if (schema.is_complete || (nesting & 0xffff) != (LENGTH_TAG(2) | (n + 4) << 8)) {
            break;
        }
        at = next;
    }
    map->at = at;
    return filled;
}

static inline uint64_t gather_portable(uint64_t word, uint64_t bits, size_t n) {
    uint64_t is_float = -(bits >> 63), bytes = word >> (64 - 8 * n);
    return (bytes & is_float) | (join_septets(bytes) & ~is_float);
}

static size_t fill_scalars_portable(const Schema *schema, Span *map, Output *outputs, size_t row) {
    return fill_scalars_with(gather_portable, schema, map, outputs, row);
}

#ifdef __x86_64__
#define BMI2 __attribute__((target("bmi2")))

BMI2 static inline uint64_t gather_bmi2(uint64_t word, uint64_t bits, size_t n) {
    return __builtin_ia32_pext_di(word, bits);
}

BMI2 static size_t fill_scalars_bmi2(const Schema *schema, Span *map, Output *outputs, size_t row) {
    return fill_scalars_with(gather_bmi2, schema, map, outputs, row);
}
#endif

static size_t (*fill_scalars)(const Schema *schema, Span *map, Output *outputs, size_t row);

void choose_column_code(bool portable) {
    fill_scalars = fill_scalars_portable;
    copy_ints = copy_ints_portable;
#ifdef __x86_64__
    if (!portable && __builtin_cpu_supports("avx2")) copy_ints = copy_ints_avx2;
    /* Before Zen 3, AMD's pext is microcode, and slower than shifting. */
    bool is_slow = __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
    if (!portable && __builtin_cpu_supports("bmi2") && !is_slow) fill_scalars = fill_scalars_bmi2;
#endif
}

static bool fill_row(const Schema *schema, Span payload, Output *outputs, size_t row,
                     bool may_spill, Values *scratch) {
    Entries entries = {.rest = payload};
    Entry entry;
    size_t filled = 0;
    int found = next_map(&entries);
    bool any = false;
    while (found == FOUND) {
        const uint8_t *start = entries.map.at;
        if (may_spill && !entries.is_list)
            filled += fill_scalars(schema, &entries.map, outputs, row);
        any |= entries.map.at != start;
        if ((found = next_entry(&entries, &entry)) != FOUND) break;
        any = true;
        const Column *column = find_column(schema, entry.name, entry.is_list);
        if (!column && schema->is_complete) return false;
        if (!column) continue;
        Output *output = &outputs[column->index];
        if (output->rows_done > row || !fill_entry(column, output, row, &entry, may_spill, scratch))
            return false;
        output->rows_done = row + 1;
        filled++;
    }
    if (found == MALFORMED || !(any || may_be_empty_example(payload))) return false;
    for (size_t i = 0; filled < schema->count && i < schema->count; i++)
        if (outputs[i].rows_done <= row && !fill_absent(&schema->columns[i], &outputs[i], row))
            return false;
    return true;
}

bool fill_columns(const Schema *schema, const Payloads *records, Output *outputs, Values *scratch) {
    size_t rows = records->count;
    for (size_t row = 0; row < rows; row++) {
        /* Shuffled records lie far apart, where the processor can't foresee them. */
        if (row + 2 < rows) prefetch(records->spans[row + 2]);
        Span payload = records->spans[row];
        if (!fill_row(schema, payload, outputs, row, row + 8 <= rows, scratch)) return false;
    }
    return true;
}

typedef enum { UNUSABLE, STORED, DEFAULT } Found;

static Found read_ragged(const Column *column, const Entry *entry, Values *values) {
    if (!entry->message.at) return column->fallback ? DEFAULT : UNUSABLE;
    if (!read_feature(entry, values)) return UNUSABLE;
    if (values->kind <= BYTES && !values->count) return column->fallback ? DEFAULT : STORED;
    return values->kind == column->kind ? STORED : UNUSABLE;
}

bool measure_ragged(const Column *column, Output *output, size_t rows, Values *scratch) {
    bool is_int = column->kind == INTS;
    size_t unit = is_int ? column->unit : column->unit * column->itemsize;
    for (size_t row = 0; row < rows; row++) {
        Found found = read_ragged(column, &output->entries[row], scratch);
        size_t count = 0;
        for (size_t i = 0; found == STORED && i < scratch->count; i++)
            count += is_int ? count_varints(scratch->runs[i]) : span_size(scratch->runs[i]);
        if (found == UNUSABLE || count % unit) return false;
        output->lengths[row] = found == STORED ? (int64_t)(count / unit) : column->fallback_length;
    }
    return true;
}

bool fill_ragged(const Column *column, Output *output, size_t rows, Values *scratch) {
    Column sized = *column;
    uint8_t *data = output->data;
    for (size_t row = 0; row < rows; row++, data += sized.size * sized.itemsize) {
        sized.size = output->lengths[row] * column->unit;
        Found found = read_ragged(column, &output->entries[row], scratch);
        if (found == UNUSABLE) return false;
        if (found == DEFAULT) {
            memcpy(data, column->fallback, sized.size * sized.itemsize);
            continue;
        }
        ptrdiff_t copied = column->kind == INTS ? copy_ints(&sized, scratch, data, false)
                                                : copy_bytes(&sized, scratch, data);
        if (copied != (ptrdiff_t)sized.size) return false;
    }
    return true;
}
