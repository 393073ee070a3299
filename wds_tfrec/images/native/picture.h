/* A picture's way into a batch: cut.c chooses the box, decode.c fills one plane per component with
 * that region (through scan.c where it can), and resize.c resizes the planes and only then converts
 * their colours. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#ifndef LIBJPEG_TURBO_VERSION_NUMBER
#error "This is not libjpeg-turbo 1.5 or later, so Pillow will decode JPEGs."
#endif

#if JPEG_LIB_VERSION >= 70
#define BLOCK_SIDE(component) ((component)->DCT_h_scaled_size)
#else
#define BLOCK_SIDE(component) ((component)->DCT_scaled_size)
#endif

/* An INLINE function is compiled once more inside each VECTOR function that calls it. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __x86_64__
#define VECTOR __attribute__((target("avx2,bmi2")))
#define HAS_VECTOR() (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))
#else
#define VECTOR
#define HAS_VECTOR() false
#endif

typedef struct {
    int64_t left, top, right, bottom;
} Box;

/* These two are laid out as in boxes.py, which explains them. */
typedef struct {
    int crop, flip, height, width;
    double least_scale, most_scale, least_ratio, most_ratio, fraction;
} Framing;

typedef struct {
    Box box;
    int64_t stored_height, stored_width, flipped;
    Box window;
} Cut;

enum { WHOLE, CENTER, RANDOM, LETTERBOX };

/* What all pictures of a batch share. */
typedef struct {
    Framing framing;
    int channels;
    double max_pixels;
    bool lanczos, vector, own_scan;
} Options;

typedef struct {
    const Options *options;
    const uint8_t *data; /* a JPEG of `size` bytes, or else height x width x channels of pixels */
    size_t size;
    int height, width; /* 0 for a JPEG */
    ptrdiff_t strides[3];
    uint64_t seed;
    Cut *cut;
    uint8_t *out; /* channels x height x width of the framing */
} Job;

typedef enum { DONE, DECLINED, FAILED } Outcome;

/* The box along one axis of a plane: exactly, and as the samples [first, end) that it touches. */
typedef struct {
    double from, to;
    int first, end;
} Span;

/* Whole-width rows of one component, from `first_row` on. Only blocks in the box are filled. */
typedef struct {
    Span x, y;
    uint8_t *samples;
    size_t stride;
    int first_row;
} Plane;

/* How far past a plane's last sample the resize may read; it gives those bytes no weight. */
#define PLANE_SLACK 32

INLINE uint8_t *plane_row(const Plane *plane, int row) {
    return plane->samples + (size_t)(row - plane->first_row) * plane->stride;
}

/* libjpeg owns this memory, so that an error can jump out from anywhere without a leak. */
INLINE void *allocate(j_decompress_ptr jpeg, size_t size) {
    return jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, size);
}

Cut choose_cut(const Framing *framing, int width, int height, uint64_t seed);

/* DECLINED for whatever is left to Python: other formats, CMYK, 12 bits, a damaged header, too many
 * pixels. Only FAILED gives a reason. */
Outcome run_job(const Job *job, char reason[JMSG_LENGTH_MAX]);
_Noreturn void refuse(j_decompress_ptr jpeg, const char *reason);

/* scan.c relies on one private structure of libjpeg. These two check it; see probe.c. */
bool finds_inverse_dcts(j_decompress_ptr jpeg);
bool own_scan_works(void);

void read_scan(j_decompress_ptr jpeg, const Plane *planes, int count, bool vector);
void resize_planes(j_decompress_ptr jpeg, const Plane *planes, int count, const Job *job);
