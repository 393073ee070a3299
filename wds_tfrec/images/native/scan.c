/* Huffman decoding of a JPEG that has a single scan (ITU T.81, F.2.2), where most of the time goes.
 * Unlike libjpeg's, it branches once per block rather than per symbol, and passes over blocks
 * outside the box two symbols at a time. libjpeg has read and checked the tables. */
#include "picture.h"

/* How libjpeg keeps the vector inverse DCT that it chose for each component. Some packagers leave
 * out the header that says so, jpegint.h; these members are the same from 1.5 to 3.2. */
struct jpeg_inverse_dct {
    void (*start_pass)(j_decompress_ptr);
    void (*inverse_DCT[MAX_COMPONENTS])(j_decompress_ptr, jpeg_component_info *, JCOEFPTR block,
                                        JSAMPARRAY rows, JDIMENSION column);
};

/* Calls nothing. For three components of one scale, which must have one function between them. */
bool finds_inverse_dcts(j_decompress_ptr jpeg) {
    const struct jpeg_inverse_dct *idct = jpeg->idct;
    return idct && idct->inverse_DCT[0] && idct->inverse_DCT[0] == idct->inverse_DCT[1] &&
           idct->inverse_DCT[0] == idct->inverse_DCT[2];
}

#define PEEK 11
/* A block has at most 64 symbols of 31 bits, so with this padding one check per block is enough. */
#define PADDING (64 * 4 + 8)

/* A step packs the bits that a symbol takes, its value included; how many coefficients it moves on;
 * and a mask for its value. A block's position ends at 64, or above 128 by an end-of-block symbol:
 * anything between is damage. */
typedef uint32_t Step;
#define STEP(bits, advance, mask) ((bits) | (advance) << 8 | (Step)(mask) << 16)
#define BITS(step) ((step) & 255)
#define ADVANCE(step) ((step) >> 8 & 255)
#define MASK(step) ((step) >> 16)
#define END_OF_BLOCK 128
#define UNKNOWN STEP(0, 64, 0)
#define CORRUPT "the JPEG data is corrupt or ends early"

typedef struct {
    Step steps[1 << PEEK];     /* by the next PEEK bits; UNKNOWN for a longer code */
    uint16_t leaps[1 << PEEK]; /* the sum of the steps of up to two AC symbols */
    Step by_rank[256];
    uint32_t limit[17]; /* per code length: the first code that is longer, widened to 16 bits */
    int rank[17];       /* per code length: a code's place in by_rank, less the code */
} Table;

typedef struct {
    const uint8_t *bytes;
    size_t at;     /* in bits */
    uint64_t next; /* at least 16 bits from `at`, kept so that a look-up doesn't wait for a load */
} Reader;

/* One of the blocks of an MCU, and the MCUs in which it touches the box. */
typedef struct {
    const Table *dc, *ac;
    jpeg_component_info *component;
    int x, y, first_column, end_column, first_row, end_row;
} Slot;

/* By the position after a coefficient. Those past the block lead to the DC, which is set last. */
static const uint8_t NATURAL_ORDER[64 + END_OF_BLOCK] = {
    0,  0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40,
    48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15,
    23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

INLINE void add_leaps(Table *table) {
    for (unsigned peek = 0; peek < 1 << PEEK; peek++) {
        Step first = table->steps[peek];
        Step second = table->steps[peek << BITS(first) & ((1 << PEEK) - 1)];
        /* The second symbol's code must lie inside the peek; its value need not. */
        int code_end = BITS(first) + BITS(second) - __builtin_ctz(MASK(second) + 1);
        bool joins = (ADVANCE(first) < 64) & (second != UNKNOWN) & (code_end <= PEEK);
        table->leaps[peek] = first + (joins ? second : 0);
    }
}

INLINE Table *make_table(j_decompress_ptr jpeg, const JHUFF_TBL *source, bool is_ac) {
    Table *table = allocate(jpeg, sizeof(Table));
    int rank = 0, code = 0, filled = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        table->rank[length] = rank - code;
        for (int i = 0; i < source->bits[length]; i++, rank++, code++) {
            int run = source->huffval[rank] >> 4, size = source->huffval[rank] & 15;
            int advance = is_ac && size == 0 && run != 15 ? END_OF_BLOCK : run + 1;
            Step step = table->by_rank[rank] = STEP(length + size, advance, (1 << size) - 1);
            if (length > PEEK) continue;
            for (int end = (code + 1) << (PEEK - length); filled < end; filled++)
                table->steps[filled] = step;
        }
        table->limit[length] = code << (16 - length);
    }
    while (filled < 1 << PEEK) table->steps[filled++] = UNKNOWN;
    if (is_ac) add_leaps(table);
    return table;
}

INLINE uint64_t load_bits(const Reader *reader) {
    uint64_t word;
    memcpy(&word, reader->bytes + reader->at / 8, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << reader->at % 8;
}

INLINE Step find_step(const Reader *reader, const Table *table) {
    Step step = table->steps[reader->next >> (64 - PEEK)];
    if (__builtin_expect(step != UNKNOWN, 1)) return step;
    uint32_t code = reader->next >> 48;
    for (int length = PEEK + 1; length <= 16; length++)
        if (code < table->limit[length])
            return table->by_rank[table->rank[length] + (int)(code >> (16 - length))];
    return UNKNOWN;
}

/* Moves past a symbol and returns its value. */
INLINE int take(Reader *reader, Step step) {
    uint64_t word = load_bits(reader);
    reader->next = word << (step & 63);
    reader->at += BITS(step);
    int mask = MASK(step), value = word >> (-step & 63) & mask;
    return value - (mask & (value * 2 - mask) >> 31);
}

INLINE unsigned read_ac(Reader *reader, const Table *table, JCOEF *block) {
    unsigned position = 1;
    while (position < 64) {
        Step step = find_step(reader, table);
        position += ADVANCE(step);
        block[NATURAL_ORDER[position]] = take(reader, step);
    }
    return position;
}

INLINE unsigned skip_ac(Reader *reader, const Table *table) {
    unsigned position = 1;
    while (position < 64) {
        Step step = table->leaps[reader->next >> (64 - PEEK)];
        /* If a leap reaches the last coefficient, its later symbols may be the next block's. */
        if (__builtin_expect((position + ADVANCE(step)) & 64, 0)) step = find_step(reader, table);
        position += ADVANCE(step);
        take(reader, step);
    }
    return position;
}

/* Copies the data up to the next marker, without the zero that follows each 0xFF, and moves past
 * that marker. Returns the number of bytes. */
static size_t read_segment(j_decompress_ptr jpeg, uint8_t *segment) {
    struct jpeg_source_mgr *source = jpeg->src;
    const uint8_t *at = source->next_input_byte, *end = at + source->bytes_in_buffer;
    size_t size = 0;
    for (;;) {
        const uint8_t *stop = memchr(at, 0xFF, end - at);
        if (!stop) break;
        memcpy(segment + size, at, stop - at);
        size += stop - at;
        for (at = stop; at < end && *at == 0xFF;) at++;
        if (at == end) break;
        if (*at++ != 0) {
            memset(segment + size, 0, PADDING);
            source->next_input_byte = at;
            source->bytes_in_buffer = end - at;
            return size;
        }
        segment[size++] = 0xFF;
    }
    refuse(jpeg, "the JPEG is cut short");
}

/* How many MCUs come before the first whose block starts at `block` or later. */
static int count_mcus(int block, int offset, int blocks_per_mcu) {
    return (block - offset + blocks_per_mcu - 1) / blocks_per_mcu;
}

INLINE void make_slots(j_decompress_ptr jpeg, const Plane *planes, int count, Slot *slot) {
    Table *dc[NUM_HUFF_TBLS] = {0}, *ac[NUM_HUFF_TBLS] = {0};
    for (int c = 0; c < jpeg->comps_in_scan; c++) {
        jpeg_component_info *component = jpeg->cur_comp_info[c];
        int d = component->dc_tbl_no, a = component->ac_tbl_no, side = BLOCK_SIDE(component);
        int across = component->MCU_width, down = component->MCU_height;
        if (!dc[d]) dc[d] = make_table(jpeg, jpeg->dc_huff_tbl_ptrs[d], false);
        if (!ac[a]) ac[a] = make_table(jpeg, jpeg->ac_huff_tbl_ptrs[a], true);
        for (int i = 0; i < across * down; i++, slot++) {
            *slot = (Slot){dc[d], ac[a], component, .x = i % across, .y = i / across};
            if (component->component_index >= count) continue;
            const Plane *plane = &planes[component->component_index];
            slot->first_column = count_mcus(plane->x.first / side, slot->x, across);
            slot->end_column = count_mcus((plane->x.end - 1) / side + 1, slot->x, across);
            slot->first_row = count_mcus(plane->y.first / side, slot->y, down);
            slot->end_row = count_mcus((plane->y.end - 1) / side + 1, slot->y, down);
        }
    }
}

INLINE void draw_block(j_decompress_ptr jpeg, const Slot *slot, const Plane *planes, int row,
                       int column, JCOEF *block) {
    jpeg_component_info *component = slot->component;
    int c = component->component_index, side = BLOCK_SIDE(component);
    uint8_t *corner = plane_row(&planes[c], (row * component->MCU_height + slot->y) * side);
    JSAMPROW rows[DCTSIZE] = {corner};
    for (int y = 1; y < side; y++) rows[y] = rows[y - 1] + planes[c].stride;
    jpeg->idct->inverse_DCT[c](jpeg, component, block, rows,
                               (column * component->MCU_width + slot->x) * side);
}

INLINE void walk(j_decompress_ptr jpeg, const Plane *planes, int count) {
    Slot slots[D_MAX_BLOCKS_IN_MCU];
    make_slots(jpeg, planes, count, slots);
    int rows = 0;
    for (int i = 0; i < jpeg->blocks_in_MCU; i++)
        if (rows < slots[i].end_row) rows = slots[i].end_row;

    uint8_t *segment = allocate(jpeg, jpeg->src->bytes_in_buffer + PADDING);
    Reader reader = {.bytes = segment};
    size_t end = 0;
    unsigned dc[3], segments = 0, mcus_left = 0;
    for (int row = 0; row < rows; row++) {
        for (int column = 0; column < (int)jpeg->MCUs_per_row; column++, mcus_left--) {
            if (mcus_left == 0) {
                if (segments && jpeg->src->next_input_byte[-1] != JPEG_RST0 + (segments - 1) % 8)
                    refuse(jpeg, "a restart marker of the JPEG is missing");
                segments++;
                mcus_left = jpeg->restart_interval ? jpeg->restart_interval : UINT32_MAX;
                end = 8 * read_segment(jpeg, segment);
                reader.at = dc[0] = dc[1] = dc[2] = 0;
                reader.next = load_bits(&reader);
            }
            for (const Slot *slot = slots; slot < slots + jpeg->blocks_in_MCU; slot++) {
                Step step = find_step(&reader, slot->dc);
                if (step == UNKNOWN) refuse(jpeg, CORRUPT);
                unsigned level = dc[slot->component->component_index] += take(&reader, step);
                unsigned position;
                if (row >= slot->first_row && row < slot->end_row && column >= slot->first_column &&
                    column < slot->end_column) {
                    _Alignas(32) JCOEF block[DCTSIZE2];
                    /* In pieces, or GCC picks a string instruction that is slow to start. */
                    for (int i = 0; i < DCTSIZE2; i += 16) memset(block + i, 0, 16 * sizeof(JCOEF));
                    position = read_ac(&reader, slot->ac, block);
                    block[0] = (JCOEF)level;
                    draw_block(jpeg, slot, planes, row, column, block);
                } else {
                    position = skip_ac(&reader, slot->ac);
                }
                if ((position > 64 && position < END_OF_BLOCK) || reader.at > end)
                    refuse(jpeg, CORRUPT);
            }
        }
    }
}

VECTOR static void walk_vector(j_decompress_ptr jpeg, const Plane *planes, int count) {
    walk(jpeg, planes, count);
}

void read_scan(j_decompress_ptr jpeg, const Plane *planes, int count, bool vector) {
    if (vector)
        walk_vector(jpeg, planes, count);
    else
        walk(jpeg, planes, count);
}
