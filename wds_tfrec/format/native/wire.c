/* Finds features as protobuf would: unknown fields are skipped, and repeated parts merge. */
#include "wire.h"

#include <stdlib.h>

enum { VARINT, FIXED64, LENGTH, GROUP, GROUP_END, FIXED32 };
enum { MAX_GROUP_DEPTH = 100 };

typedef struct {
    uint32_t tag;
    Span value; /* a number is left encoded, which makes it a packed run of one */
} Field;

static bool skip_group(Span *message, uint32_t tag, int depth);

static inline bool read_field(Span *message, Field *field, int depth) {
    uint64_t tag, size;
    if (!read_varint(message, 5, &tag) || tag > UINT32_MAX || tag < 8) return false;
    field->tag = tag;
    field->value = (Span){message->at, message->at};
    switch (tag & 7) {
    case LENGTH:
        if (!read_varint(message, 5, &size)) return false;
        break;
    case VARINT:
        if (!read_varint(message, 10, &size)) return false;
        field->value.end = message->at;
        return true;
    case FIXED32: size = 4; break;
    case FIXED64: size = 8; break;
    case GROUP: return skip_group(message, tag, depth + 1);
    case GROUP_END: return depth > 0;
    default: return false;
    }
    if (size > span_size(*message)) return false;
    field->value = (Span){message->at, message->at + size};
    message->at += size;
    return true;
}

static bool skip_group(Span *message, uint32_t tag, int depth) {
    Field field;
    while (depth <= MAX_GROUP_DEPTH && read_field(message, &field, depth))
        if ((field.tag & 7) == GROUP_END) return field.tag >> 3 == tag >> 3;
    return false;
}

/* Finds the next length-delimited field with this number. */
int next_part(Span *message, uint32_t number, Span *part) {
    Field field;
    while (message->at < message->end) {
        if (!read_field(message, &field, 0)) return MALFORMED;
        if (field.tag == LENGTH_TAG(number)) {
            *part = field.value;
            return FOUND;
        }
    }
    return DONE;
}

static int name_entry(Entry *entry) {
    Span rest = entry->message;
    Field field;
    bool has_value = false;
    entry->name = (Span){rest.at, rest.at};
    while (rest.at < rest.end) {
        if (!read_field(&rest, &field, 0)) return MALFORMED;
        if (field.tag == LENGTH_TAG(1)) entry->name = field.value;
        has_value |= field.tag == LENGTH_TAG(2);
    }
    /* A message that wraps Examples parses as one, with an inner message in place of a name. */
    bool foreign = !has_value && (!span_size(entry->name) || *entry->name.at == LENGTH_TAG(1));
    return foreign ? MALFORMED : FOUND;
}

int next_map(Entries *entries) {
    Field field;
    while (entries->rest.at < entries->rest.end) {
        if (!read_field(&entries->rest, &field, 0)) return MALFORMED;
        entries->is_list = field.tag == LENGTH_TAG(2);
        entries->map = field.value;
        if (field.tag == LENGTH_TAG(1) || entries->is_list) return FOUND;
    }
    entries->map = entries->rest;
    return DONE;
}

int next_entry(Entries *entries, Entry *entry) {
    int found;
    while ((found = next_part(&entries->map, 1, &entry->message)) == DONE)
        if ((found = next_map(entries)) != FOUND) return found;
    entry->is_list = entries->is_list;
    return found == FOUND ? name_entry(entry) : MALFORMED;
}

/* For a record without entries: anything but empty maps shows it to be some other message. */
bool may_be_empty_example(Span payload) {
    Field field;
    while (payload.at < payload.end) {
        if (!read_field(&payload, &field, 0) || span_size(field.value)) return false;
        if (field.tag != LENGTH_TAG(1) && field.tag != LENGTH_TAG(2)) return false;
    }
    return true;
}

bool grow_values(Values *values) {
    size_t capacity = 2 * values->capacity + 16;
    Span *runs = realloc(values->runs, capacity * sizeof(Span));
    if (!runs) return false;
    values->runs = runs;
    values->capacity = capacity;
    return true;
}

static bool add_list(Span list, Values *values) {
    static const uint32_t unpacked_tags[] = {[FLOATS] = 1 << 3 | FIXED32, [INTS] = 1 << 3 | VARINT};
    Field field;
    while (list.at < list.end) {
        if (!read_field(&list, &field, 0)) return false;
        if (field.tag != LENGTH_TAG(1) && field.tag != unpacked_tags[values->kind]) continue;
        if (values->kind == FLOATS && span_size(field.value) % 4) return false;
        if (!add_run(values, field.value)) return false;
    }
    return true;
}

/* A list of another kind replaces the values so far, which must still be well formed. */
static bool replace_kind(Values *values, Kind kind) {
    uint64_t unused;
    for (size_t i = 0; values->kind == INTS && i < values->count; i++)
        for (Span run = values->runs[i]; run.at < run.end;)
            if (!read_varint(&run, 10, &unused)) return false;
    values->kind = kind;
    values->count = 0;
    return true;
}

/* Merges one Feature message into `values`. Packed varints are checked when they are decoded. */
bool add_feature(Span feature, Values *values) {
    Field field;
    while (feature.at < feature.end) {
        if (!read_field(&feature, &field, 0)) return false;
        uint32_t kind = field.tag >> 3;
        if ((field.tag & 7) != LENGTH || kind > INTS) continue;
        if (kind != values->kind && !replace_kind(values, kind)) return false;
        if (!add_list(field.value, values)) return false;
    }
    return true;
}

bool read_feature(const Entry *entry, Values *values) {
    Span rest = entry->message, part;
    values->kind = NO_KIND;
    values->count = 0;
    while (next_part(&rest, 2, &part) == FOUND)
        if (!add_feature(part, values)) return false;
    return true;
}
