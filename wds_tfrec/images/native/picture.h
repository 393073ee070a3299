/* A JPEG's way into a batch: decode.c fills one plane per component with the wanted region (through
 * scan.c where it can), and resize.c resizes the planes and only then converts their colours. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#ifndef LIBJPEG_TURBO_VERSION_NUMBER
#error "This is not libjpeg-turbo 1.5 or later, so Pillow will decode JPEGs."
#endif

/* scan.c relies on one private structure, which a new major version may be expected to change. */
#define OWN_SCAN (LIBJPEG_TURBO_VERSION_NUMBER < 4000000)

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
    const uint8_t *data;
    size_t size;
    int left, top, right, bottom, flip;
    uint8_t *out; /* channels x height x width */
    int channels, height, width;
    bool vector;
} Job;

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

/* False for whatever is left to Pillow: other formats, CMYK, 12 bits, a damaged header. */
bool measure_jpeg(const uint8_t *data, size_t size, int *width, int *height);
bool decode_jpeg(const Job *job, char reason[JMSG_LENGTH_MAX]);
_Noreturn void refuse(j_decompress_ptr jpeg, const char *reason);

void read_scan(j_decompress_ptr jpeg, const Plane *planes, int count, bool vector);
void resize_planes(j_decompress_ptr jpeg, const Plane *planes, int count, const Job *job);
