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
    if (!is_int && n != 4) return (Scalar){.expected = 1}; /* which nothing matches */
    Scalar scalar = {0};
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
    column->gives_ids = column->numbering.table || column->numbering.buckets;
    bool is_single = column->size == 1 && !column->unit;
    column->is_one_number = is_single && column->kind != BYTES;
    column->is_one_hash = is_single && column->gives_ids && !column->numbering.table;
    column->is_int_list = column->is_ragged && column->kind == INTS && column->unit == 1;
    uint8_t nesting[8] = {LENGTH_TAG(2), 4, LENGTH_TAG(column->kind), 2, LENGTH_TAG(1), 0};
    column->empty_nesting = load64(nesting);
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

/* Each `copy` stores the values that fit in the row, and counts them all. */
ALWAYS_INLINE ptrdiff_t copy_ints_inline(const Column *column, const Values *values, uint8_t *row,
                                         bool may_spill) {
    int64_t chunk[CHUNK];
    size_t total = 0;
    for (size_t i = 0; i < values->count; i++)
        for (Span run = run_at(values, i); span_size(run);) {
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
        size_t size = span_size(run_at(values, i));
        if (total < room) memcpy(row + total, values->runs[i].at, smaller(size, room - total));
        total += size;
    }
    return total % column->itemsize ? MALFORMED : (ptrdiff_t)(total / column->itemsize);
}

static ptrdiff_t copy_ids(const Column *column, const Values *values, uint8_t *row) {
    int64_t *ids = (int64_t *)row;
    bool found = find_ids(column->numbering, values->runs, values->count, ids, column->size);
    return found ? (ptrdiff_t)values->count : MALFORMED;
}

static inline ptrdiff_t copy_values(const Column *column, const Values *values, uint8_t *row,
                                    bool may_spill) {
    if (column->kind == INTS) return copy_ints(column, values, row, may_spill);
    return (column->gives_ids ? copy_ids : copy_bytes)(column, values, row);
}

/* Notes the values of a ragged row, and how many units they make. */
static bool gather_runs(const Column *column, Output *output, size_t row, const Span *runs,
                        size_t count) {
    bool is_int = column->kind == INTS, are_words = column->text || column->gives_ids;
    size_t total = 0, unit = column->unit * (is_int || are_words ? 1 : column->itemsize);
    for (const Span *run = runs; run < runs + count; run++) {
        ptrdiff_t added = are_words ? 1 : span_size(*run);
        if (is_int) added = append_varints(&output->varints, *run);
        if (is_int ? added == MALFORMED : !add_run(&output->runs, *run)) return false;
        total += added;
    }
    if (!unit) return total == 1;
    output->lengths[row] = unit == 1 ? total : total / unit;
    return output->lengths[row] * unit == total;
}

static uint8_t *row_data(const Column *column, const Output *output, size_t row) {
    return output->data + row * column->size * column->itemsize;
}

static bool fill_absent(const Column *column, Output *output, size_t row, Values *values) {
    if (!column->kind) return true; /* its entry stays zeroed */
    if (!column->fallback) return false;
    if (column->is_ragged) {
        const uint8_t *message = (const uint8_t *)column->fallback;
        values->kind = column->kind;
        values->count = 0;
        return add_feature((Span){message, message + column->fallback_size}, values) &&
               values->kind == column->kind &&
               gather_runs(column, output, row, values->runs, values->count);
    }
    uint8_t *data = row_data(column, output, row);
    if (column->fallback_size == 8) memcpy(data, column->fallback, 8); /* which takes no call */
    else memcpy(data, column->fallback, column->fallback_size);
    if (column->unit) output->lengths[row] = column->fallback_length;
    return true;
}

/* Fills the rows before this one that lacked the feature. False also if this one has had it. */
static bool catch_up(const Column *column, Output *output, size_t row, Values *scratch) {
    for (; output->rows_done < row; output->rows_done++)
        if (!fill_absent(column, output, output->rows_done, scratch)) return false;
    return output->rows_done == row;
}

static bool fill_entry(const Column *column, Output *output, size_t row, const Entry *entry,
                       bool may_spill, Values *values) {
    if (!column->kind) {
        output->entries[row] = *entry;
        return true;
    }
    if (!read_feature(entry, values)) return false;
    bool untyped = values->kind <= BYTES && !values->count; /* in Python, [] */
    if (untyped && column->fallback) return fill_absent(column, output, row, values);
    if (!untyped && values->kind != column->kind) return false;
    if (column->is_ragged) return gather_runs(column, output, row, values->runs, values->count);
    uint8_t *data = row_data(column, output, row);
    ptrdiff_t copied = copy_values(column, values, data, may_spill);
    if (copied == MALFORMED) return false;
    size_t count = copied;
    if (!column->unit && !count && column->kind != BYTES)
        return fill_absent(column, output, row, values);
    if (!column->unit) return count == column->size;
    if (count % column->unit || (count > column->size && !column->truncate)) return false;
    count = smaller(count, column->size);
    output->lengths[row] = count / column->unit;
    memcpy(data + count * column->itemsize, column->padding,
           (column->size - count) * column->itemsize);
    return true;
}

/* What the walk through one record needs beside it. */
typedef struct {
    Output *outputs;
    Values *scratch;
    size_t row;
    bool may_spill;  /* whether enough rows follow, in which a store may scribble */
    uintptr_t ahead; /* from this record to one that is due soon */
} Walk;

/* Shuffled records lie far apart, where the processor can't foresee them. Asking for a later one
   bit by bit, as this one is walked, hides the wait best. The place may well be past its end. */
static inline const uint8_t *later(const Walk *walk, const uint8_t *at) {
    return (const uint8_t *)((uintptr_t)at + walk->ahead);
}

/* Fills from the front of `map` while entries are short, and have one run in the form that writers
   use:
       0a size  0a name_size name  12 n+4  kind n+2  0a n  run
   For a single number it does not branch on kind or length, and always stores 8 bytes, which may
   spill into rows that are still to come. */
ALWAYS_INLINE bool fill_usual_with(uint64_t gather(uint64_t word, uint64_t bits, size_t n),
                                   const Schema *shared, Span *map, const Walk *given) {
    /* Copies, which stores can't be suspected of changing. */
    const Schema schema = *shared;
    const Walk walk = *given;
    const uint8_t *at = map->at, *end = map->end;
    for (const uint8_t *next; end - at >= 4; at = next) {
        size_t size = at[1], name_size = at[3], n = size - name_size - 8, row = walk.row;
        if ((load32(at) & 0x80ff80ff) != 0x000a000a || n > 127 || size + 2 > (size_t)(end - at))
            break;
        next = at + 2 + size;
        __builtin_prefetch(later(&walk, at), 0, 2);
        Span name = {at + 4, at + 4 + name_size};
        /* The 6 bytes after the name, less the run's size in each of their three places. */
        uint64_t nesting = (load64(name.end - 2) >> 16) - n * 0x010001000100;
        const Column *column = find_column(&schema, name, false);
        if (__builtin_expect(!column, 0)) {
            if (schema.is_complete || (nesting & 0xffff) != (LENGTH_TAG(2) | 4 << 8)) break;
            continue;
        }
        if (nesting != column->empty_nesting) break;
        Output *output = &walk.outputs[column->index];
        if (__builtin_expect(output->rows_done != row, 0) &&
            !catch_up(column, output, row, walk.scratch))
            return false;
        if (__builtin_expect(column->is_one_number, 1)) {
            if (n - 1 >= 8) break;
            const Scalar *scalar = &column->scalars[n - 1];
            uint64_t word = load64(next - 8), value = gather(word, scalar->value_bits, n);
            if ((word & scalar->checked) != scalar->expected) break;
            memcpy(output->data + row * column->itemsize, &value, 8);
        } else if (column->is_one_hash) {
            uint64_t id = bucket_of(column->numbering, fingerprint((Span){next - n, next}));
            memcpy(output->data + row * sizeof id, &id, sizeof id);
        } else if (column->is_int_list && n - 1 < SHORT_RUN && end - (next - n) >= SHORT_RUN) {
            output->lengths[row] = append_few_varints(&output->varints, next - n, n);
            if (output->lengths[row] == MALFORMED) return false;
        } else if (column->is_ragged) {
            if (!gather_runs(column, output, row, &(Span){next - n, next}, 1)) return false;
        } else {
            break;
        }
        output->rows_done = row + 1;
    }
    map->at = at;
    return true;
}

static inline uint64_t gather_portable(uint64_t word, uint64_t bits, size_t n) {
    uint64_t is_float = -(bits >> 63), bytes = word >> (64 - 8 * n);
    return (bytes & is_float) | (join_septets(bytes) & ~is_float);
}

static bool fill_usual_portable(const Schema *schema, Span *map, const Walk *walk) {
    return fill_usual_with(gather_portable, schema, map, walk);
}

#ifdef __x86_64__
#define BMI2 __attribute__((target("bmi2")))

BMI2 static inline uint64_t gather_bmi2(uint64_t word, uint64_t bits, size_t n) {
    return __builtin_ia32_pext_di(word, bits);
}

BMI2 static bool fill_usual_bmi2(const Schema *schema, Span *map, const Walk *walk) {
    return fill_usual_with(gather_bmi2, schema, map, walk);
}
#endif

static bool (*fill_usual)(const Schema *schema, Span *map, const Walk *walk);

void choose_column_code(bool portable) {
    fill_usual = fill_usual_portable;
    copy_ints = copy_ints_portable;
#ifdef __x86_64__
    if (!portable && __builtin_cpu_supports("avx2")) copy_ints = copy_ints_avx2;
    /* Before Zen 3, AMD's pext is microcode, and slower than shifting. */
    bool is_slow = __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
    if (!portable && __builtin_cpu_supports("bmi2") && !is_slow) fill_usual = fill_usual_bmi2;
#endif
}

static bool fill_row(const Schema *schema, Span payload, const Walk *walk) {
    Entries entries = {.rest = payload};
    Entry entry;
    int found = next_map(&entries);
    bool any = false;
    while (found == FOUND) {
        const uint8_t *start = entries.map.at;
        if (walk->may_spill && !entries.is_list && !fill_usual(schema, &entries.map, walk))
            return false;
        any |= entries.map.at != start;
        if ((found = next_entry(&entries, &entry)) != FOUND) break;
        any = true;
        prefetch((Span){later(walk, entry.message.at), later(walk, entry.message.end)});
        const Column *column = find_column(schema, entry.name, entry.is_list);
        if (!column && schema->is_complete) return false;
        if (!column) continue;
        Output *output = &walk->outputs[column->index];
        if (!catch_up(column, output, walk->row, walk->scratch) ||
            !fill_entry(column, output, walk->row, &entry, walk->may_spill, walk->scratch))
            return false;
        output->rows_done = walk->row + 1;
    }
    return found != MALFORMED && (any || may_be_empty_example(payload));
}

/* A table writes to more places than the processor follows by itself. */
static void prefetch_outputs(const Schema *schema, const Output *outputs, size_t row) {
    for (size_t i = 0; i < schema->count; i++)
        if (schema->columns[i].size == 1)
            __builtin_prefetch(outputs[i].data + row * schema->columns[i].itemsize, 1);
}

bool fill_columns(const Schema *schema, const Payloads *records, Output *outputs, Values *scratch) {
    size_t rows = records->count;
    for (size_t row = 0; row < rows; row++) {
        Span payload = records->spans[row], soon = records->spans[smaller(row + 2, rows - 1)];
        uintptr_t ahead = (uintptr_t)soon.at - (uintptr_t)payload.at;
        Walk walk = {outputs, scratch, row, row + 8 <= rows, ahead};
        if (row % 8 == 0 && row + 16 < rows) prefetch_outputs(schema, outputs, row + 16);
        if (!fill_row(schema, payload, &walk)) return false;
        if (span_size(payload) < span_size(soon)) /* the walk has asked only for its front */
            prefetch((Span){soon.at + span_size(payload), soon.end});
    }
    for (size_t i = 0; i < schema->count; i++)
        if (!catch_up(&schema->columns[i], &outputs[i], rows, scratch)) return false;
    return true;
}

bool fill_ragged(const Column *column, Output *output) {
    Column whole = *column;
    whole.size = output->size;
    const uint8_t *varints = output->varints.bytes;
    if (varints && !add_run(&output->runs, (Span){varints, varints + output->varints.size}))
        return false;
    return copy_values(&whole, &output->runs, output->data, false) == (ptrdiff_t)whole.size;
}
