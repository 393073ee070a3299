/* Antialiased bilinear and Lanczos3 resizing, with the filters of Pillow, and colour conversion.
 * The vector and the portable code give the same bytes. */
#include "picture.h"

#include <math.h>

#define WEIGHT_BITS 14
#define FRACTION_BITS 6 /* kept between the passes */
#define WHITE (255 << FRACTION_BITS)
#define LANES 16
#define PADDED(size) (((size) + LANES - 1) / LANES * LANES)
#define BAND 32 /* rows narrowed together, few enough to stay in the first-level cache */

/* Result i is the weighted sum of 2 * pairs samples from starts[i], counted from the span's first.
 * Weights lie as [pair][result][2], which is what a vector multiply-add takes. */
typedef struct {
    int pairs, count;
    bool is_dense; /* four results are sure to start within one load of 16 samples */
    int *starts;
    int16_t *weights;
} Filter;

INLINE int16_t *pair_weights(const Filter *filter, int pair, int result) {
    return filter->weights + 2 * ((size_t)pair * filter->count + result);
}

INLINE float triangle(float distance, float radius) {
    float height = radius - fabsf(distance);
    return (height + fabsf(height)) / 2;
}

/* sinc(x) sinc(x / 3), with one sine, since sin 3a = 3 sin a - 4 sin^3 a. */
INLINE float lanczos3(float distance, float radius) {
    float angle = fabsf(distance) / radius * (float)M_PI;
    if (angle >= (float)M_PI) return 0;
    if (angle < 1e-4f) return 1;
    float sine = sinf(angle);
    return (3 - 4 * sine * sine) * sine * sine / (3 * angle * angle);
}

INLINE Filter make_filter(j_decompress_ptr jpeg, Span span, int size, bool flip, bool lanczos) {
    double step = (span.to - span.from) / size, radius = (step > 1 ? step : 1) * (lanczos ? 3 : 1);
    int samples = span.end - span.first, taps = ceil(2 * radius);
    if (taps > samples) taps = samples;
    Filter filter = {.pairs = (taps + 1) / 2, .count = PADDED(size), .is_dense = step <= 4};
    int count = filter.count;
    filter.starts = allocate(jpeg, count * sizeof(int));
    filter.weights = allocate(jpeg, (size_t)filter.pairs * count * 2 * sizeof(int16_t));
    float *restrict centres = allocate(jpeg, 3 * count * sizeof(float));
    float *restrict totals = memset(centres + count, 0, 2 * count * sizeof(float));
    float *restrict sums = totals + count;
    float *restrict heights = allocate(jpeg, (size_t)taps * count * sizeof(float));

    for (int i = 0; i < count; i++) {
        int place = i < size ? i : size - 1;
        double centre = span.from - span.first + ((flip ? size - 1 - place : place) + 0.5) * step;
        int start = centre - radius + 0.5;
        start = start < 0 ? 0 : start > samples - taps ? samples - taps : start;
        filter.starts[i] = start;
        centres[i] = centre - start - 0.5;
    }
    for (int tap = 0; tap < taps; tap++) {
        float *restrict row = heights + (size_t)tap * count;
        if (lanczos)
            for (int i = 0; i < count; i++) row[i] = lanczos3(tap - centres[i], radius);
        else
            for (int i = 0; i < count; i++) row[i] = triangle(tap - centres[i], radius);
        for (int i = 0; i < count; i++) totals[i] += row[i];
    }
    /* Rounding running sums, not single weights, makes every set of weights add up exactly. */
    memset(pair_weights(&filter, filter.pairs - 1, 0), 0, count * 2 * sizeof(int16_t));
    for (int tap = 0; tap < taps; tap++) {
        int16_t *weights = pair_weights(&filter, tap / 2, 0) + tap % 2;
        for (int i = 0; i < count; i++) {
            float unit = (1 << WEIGHT_BITS) / totals[i];
            int before = sums[i] * unit + 0.5f;
            sums[i] += heights[(size_t)tap * count + i];
            weights[2 * i] = (int)(sums[i] * unit + 0.5f) - before;
        }
    }
    return filter;
}

INLINE void one_across(const Filter *filter, int pairs, int i, const uint8_t *samples,
                       size_t stride, int rows, int16_t *restrict out) {
    const uint8_t *in = samples + filter->starts[i];
    for (int y = 0; y < rows; y++) {
        int sum = 0;
        for (int pair = 0; pair < pairs; pair++) {
            const int16_t *weights = pair_weights(filter, pair, i);
            const uint8_t *taps = in + y * stride + 2 * pair;
            sum += taps[0] * weights[0] + taps[1] * weights[1];
        }
        out[(size_t)y * filter->count + i] = sum >> (WEIGHT_BITS - FRACTION_BITS);
    }
}

static void across_portable(const Filter *filter, const uint8_t *samples, size_t stride, int rows,
                            int16_t *out) {
    for (int i = 0; i < filter->count; i++) {
        /* The usual counts as constants, so that their loops are unrolled. */
        if (filter->pairs == 1)
            one_across(filter, 1, i, samples, stride, rows, out);
        else if (filter->pairs == 2)
            one_across(filter, 2, i, samples, stride, rows, out);
        else
            one_across(filter, filter->pairs, i, samples, stride, rows, out);
    }
}

static void down_portable(const Filter *filter, int y, const int16_t *rows, int width,
                          int16_t *restrict out) {
    for (int x = 0; x < width; x += LANES) {
        const int16_t *in = rows + (size_t)filter->starts[y] * width + x;
        int sums[LANES] = {0};
        for (int pair = 0; pair < filter->pairs; pair++, in += 2 * width) {
            const int16_t *weights = pair_weights(filter, pair, y);
            for (int i = 0; i < LANES; i++)
                sums[i] += in[i] * weights[0] + in[width + i] * weights[1];
        }
        for (int i = 0; i < LANES; i++) {
            int level = sums[i] >> WEIGHT_BITS; /* Lanczos overshoots at edges. */
            out[x + i] = level < 0 ? 0 : level > WHITE ? WHITE : level;
        }
    }
}

#ifdef __x86_64__
#include <immintrin.h>

#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))
#define LOAD_HALF(address) _mm_loadu_si128((const __m128i *)(address))

VECTOR INLINE __m256i join(__m128i low, __m128i high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
}

/* Results i to i + 7. Each half of a register shuffles the samples for four out of one load. */
VECTOR INLINE void eight_across(Filter filter, int pairs, int i, const uint8_t *samples,
                                size_t stride, int rows, int16_t *out) {
    const int *starts = filter.starts + i; /* descending if flipped */
    int low = starts[starts[0] < starts[3] ? 0 : 3], high = starts[starts[4] < starts[7] ? 4 : 7];
    __m256i offsets =
        _mm256_sub_epi32(LOAD(starts), join(_mm_set1_epi32(low), _mm_set1_epi32(high)));
    /* Per result: the byte at its offset, a zero, the next byte, a zero. */
    __m256i shuffle = _mm256_add_epi32(_mm256_mullo_epi32(offsets, _mm256_set1_epi32(0x00010001)),
                                       _mm256_set1_epi32((int)0x80018000));
    for (int y = 0; y < rows; y++) {
        __m256i sums = _mm256_setzero_si256();
        for (int pair = 0; pair < pairs; pair++) {
            const uint8_t *in = samples + y * stride + 2 * pair;
            __m256i taps =
                _mm256_shuffle_epi8(join(LOAD_HALF(in + low), LOAD_HALF(in + high)), shuffle);
            sums = _mm256_add_epi32(sums,
                                    _mm256_madd_epi16(taps, LOAD(pair_weights(&filter, pair, i))));
        }
        sums = _mm256_srai_epi32(sums, WEIGHT_BITS - FRACTION_BITS);
        __m128i results =
            _mm_packs_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
        _mm_storeu_si128((__m128i *)(out + (size_t)y * filter.count + i), results);
    }
}

VECTOR static void across_vector(const Filter *filter, const uint8_t *samples, size_t stride,
                                 int rows, int16_t *out) {
    if (!filter->is_dense) {
        across_portable(filter, samples, stride, rows, out);
        return;
    }
    for (int i = 0; i < filter->count; i += 8) {
        if (filter->pairs == 1)
            eight_across(*filter, 1, i, samples, stride, rows, out);
        else if (filter->pairs == 2)
            eight_across(*filter, 2, i, samples, stride, rows, out);
        else
            eight_across(*filter, filter->pairs, i, samples, stride, rows, out);
    }
}

VECTOR static void down_vector(const Filter *filter, int y, const int16_t *rows, int width,
                               int16_t *out) {
    const Filter f = *filter; /* a copy, which the stores below can't be taken to change */
    rows += (size_t)f.starts[y] * width;
    for (int x = 0; x < width; x += LANES) {
        const int16_t *in = rows + x;
        __m256i low = _mm256_setzero_si256(), high = low;
        for (int pair = 0; pair < f.pairs; pair++, in += 2 * width) {
            int32_t both;
            memcpy(&both, pair_weights(&f, pair, y), sizeof both);
            __m256i weights = _mm256_set1_epi32(both), upper = LOAD(in), lower = LOAD(in + width);
            low = _mm256_add_epi32(low,
                                   _mm256_madd_epi16(_mm256_unpacklo_epi16(upper, lower), weights));
            high = _mm256_add_epi32(
                high, _mm256_madd_epi16(_mm256_unpackhi_epi16(upper, lower), weights));
        }
        __m256i levels = _mm256_packus_epi32(_mm256_srai_epi32(low, WEIGHT_BITS),
                                             _mm256_srai_epi32(high, WEIGHT_BITS));
        _mm256_storeu_si256((__m256i *)(out + x),
                            _mm256_min_epu16(levels, _mm256_set1_epi16(WHITE)));
    }
}
#else
#define across_vector across_portable
#define down_vector down_portable
#endif

/* These stay within 16 bits, so that compilers put many pixels in a register. */
INLINE uint8_t to_byte(int16_t value) {
    int16_t level = (int16_t)(value + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS;
    level = level < 0 ? 0 : level;
    return level > 255 ? 255 : level;
}

INLINE void to_bytes(const int16_t *values, int width, uint8_t *restrict out) {
    for (int x = 0; x < width; x++) out[x] = to_byte(values[x]);
}

#define TIMES(value, fraction) ((int16_t)((value) * (int16_t)((fraction) * 65536) >> 16))

/* The equations of JFIF. */
INLINE void to_rgb(const int16_t *ys, const int16_t *cbs, const int16_t *crs, int width,
                   uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue) {
    for (int x = 0; x < width; x++) {
        int16_t cb = cbs[x] - (128 << FRACTION_BITS), cr = crs[x] - (128 << FRACTION_BITS);
        red[x] = to_byte(ys[x] + cr + TIMES(cr, 0.402));
        green[x] = to_byte(ys[x] - TIMES(cb, 0.344136) - cr + TIMES(cr, 0.285864));
        blue[x] = to_byte(ys[x] + 2 * cb - TIMES(cb, 0.228));
    }
}

INLINE bool is_same(Span a, Span b) { return a.from == b.from && a.to == b.to; }

INLINE void resize(j_decompress_ptr jpeg, const Plane *planes, int count, const Job *job,
                   bool vector) {
    const Options *options = job->options;
    Box window = job->cut->window;
    int width = window.right - window.left, height = window.bottom - window.top;
    Filter across = {0}, down[3];
    int16_t *narrowed[3], *lines[3] = {0};
    int padded = PADDED(width);
    for (int c = 0; c < count; c++) {
        const Plane *plane = &planes[c];
        if (c == 0 || !is_same(plane->x, plane[-1].x))
            across = make_filter(jpeg, plane->x, width, job->cut->flipped, options->lanczos);
        if (c == 0 || !is_same(plane->y, plane[-1].y))
            down[c] = make_filter(jpeg, plane->y, height, false, options->lanczos);
        else
            down[c] = down[c - 1];
        size_t rows = plane->y.end - plane->y.first;
        /* Two more rows: one that an odd number of taps reads with no weight, one for results. */
        narrowed[c] = allocate(jpeg, (rows + 2) * padded * sizeof(int16_t));
        memset(narrowed[c] + rows * padded, 0, padded * sizeof(int16_t));
        lines[c] = narrowed[c] + (rows + 1) * padded;
        for (size_t y = 0; y < rows; y += BAND)
            (vector ? across_vector : across_portable)(
                &across, plane_row(plane, plane->y.first + y) + plane->x.first, plane->stride,
                rows - y < BAND ? rows - y : BAND, narrowed[c] + y * padded);
    }

    size_t stride = options->framing.width, area = options->framing.height * stride;
    for (int y = 0; y < height; y++) {
        uint8_t *out = job->out + (window.top + y) * stride + window.left;
        for (int c = 0; c < count; c++)
            (vector ? down_vector : down_portable)(&down[c], y, narrowed[c], padded, lines[c]);
        if (jpeg->jpeg_color_space == JCS_YCbCr && count == 3)
            to_rgb(lines[0], lines[1], lines[2], width, out, out + area, out + 2 * area);
        else
            for (int c = 0; c < options->channels; c++)
                to_bytes(lines[c < count ? c : 0], width, out + c * area);
    }
}

VECTOR static void resize_vector(j_decompress_ptr jpeg, const Plane *planes, int count,
                                 const Job *job) {
    resize(jpeg, planes, count, job, true);
}

void resize_planes(j_decompress_ptr jpeg, const Plane *planes, int count, const Job *job) {
    if (job->options->vector)
        resize_vector(jpeg, planes, count, job);
    else
        resize(jpeg, planes, count, job, false);
}
