/* Drives libjpeg: the header, the scale, the planes and the errors. */
#include "picture.h"

#include <jerror.h>
#include <math.h>
#include <setjmp.h>

/* Encoders write about ten. Each costs a pass over the picture, however few bytes it has. */
#define MAX_SCANS 256

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    char *reason;
} Decoder;

void refuse(j_decompress_ptr jpeg, const char *reason) {
    Decoder *decoder = (Decoder *)jpeg;
    snprintf(decoder->reason, JMSG_LENGTH_MAX, "%s", reason);
    longjmp(decoder->escape, 1);
}

static void on_error(j_common_ptr jpeg) {
    char reason[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, reason);
    refuse((j_decompress_ptr)jpeg, reason);
}

/* After any other warning than these, which cameras cause, libjpeg would make pixels up. */
static void on_message(j_common_ptr jpeg, int level) {
    int code = jpeg->err->msg_code;
    if (level < 0 && code != JWRN_EXTRANEOUS_DATA && code != JWRN_JFIF_MAJOR &&
        code != JWRN_ADOBE_XFORM && code != JWRN_NOT_SEQUENTIAL)
        on_error(jpeg);
}

static void on_progress(j_common_ptr common) {
    j_decompress_ptr jpeg = (j_decompress_ptr)common;
    if (jpeg->input_scan_number > MAX_SCANS) refuse(jpeg, "the JPEG has more than 256 scans");
}

static bool read_header(Decoder *decoder, const uint8_t *data, size_t size) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    jpeg->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = on_error;
    decoder->errors.emit_message = on_message;
    jpeg_create_decompress(jpeg);
    decoder->progress.progress_monitor = on_progress;
    jpeg->progress = &decoder->progress;
    jpeg_mem_src(jpeg, data, size);
    jpeg_read_header(jpeg, TRUE);
    bool uses_dct = jpeg->progressive_mode || jpeg->Se == DCTSIZE2 - 1;
    return uses_dct && jpeg->data_precision == 8 &&
           (jpeg->jpeg_color_space == JCS_YCbCr || jpeg->jpeg_color_space == JCS_GRAYSCALE);
}

bool measure_jpeg(const uint8_t *data, size_t size, int *width, int *height) {
    char reason[JMSG_LENGTH_MAX];
    Decoder decoder = {.reason = reason};
    volatile bool supported = false;
    if (!setjmp(decoder.escape)) {
        supported = read_header(&decoder, data, size);
        *width = decoder.jpeg.image_width;
        *height = decoder.jpeg.image_height;
    }
    jpeg_destroy_decompress(&decoder.jpeg);
    return supported;
}

static Span scale_span(int from, int to, int samples, int pixels) {
    Span span = {.from = (double)from * samples / pixels, .to = (double)to * samples / pixels};
    span.first = floor(span.from);
    span.end = ceil(span.to);
    return span;
}

/* A strip is what libjpeg calls an iMCU row: this many rows of the picture, at full scale. */
static int strip_height(j_decompress_ptr jpeg) { return jpeg->max_v_samp_factor * DCTSIZE; }

static Plane make_plane(j_decompress_ptr jpeg, const jpeg_component_info *component,
                        const Job *job) {
    if (!component->quant_table) refuse(jpeg, "the JPEG ends before all of its colours");
    int side = BLOCK_SIDE(component), rows = component->v_samp_factor * side;
    int first_strip = job->top / strip_height(jpeg);
    int strips = (job->bottom - 1) / strip_height(jpeg) - first_strip + 1;
    Plane plane = {
        .x = scale_span(job->left, job->right, component->h_samp_factor * side,
                        jpeg->max_h_samp_factor * DCTSIZE),
        .y = scale_span(job->top, job->bottom, rows, strip_height(jpeg)),
        .stride = (size_t)component->width_in_blocks * side,
        .first_row = first_strip * rows,
    };
    plane.samples = allocate(jpeg, plane.stride * rows * strips + PLANE_SLACK);
    return plane;
}

/* The general way, for progressive JPEGs above all. */
static void read_strips(j_decompress_ptr jpeg, const Plane *planes, int count, const Job *job) {
    JSAMPROW rows[3][MAX_SAMP_FACTOR * DCTSIZE];
    JSAMPARRAY components[3] = {rows[0], rows[1], rows[2]};
    for (int strip = 0; strip * strip_height(jpeg) < job->bottom; strip++) {
        for (int c = 0; c < jpeg->num_components; c++) {
            jpeg_component_info *component = &jpeg->comp_info[c];
            int height = component->v_samp_factor * BLOCK_SIDE(component);
            component->component_needed = c < count && strip * height >= planes[c].first_row;
            for (int y = 0; component->component_needed && y < height; y++)
                rows[c][y] = plane_row(&planes[c], strip * height + y);
        }
        jpeg_read_raw_data(jpeg, components, strip_height(jpeg));
    }
}

static void decode(Decoder *decoder, const Job *job) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    if (!read_header(decoder, job->data, job->size)) refuse(jpeg, "unsupported kind of JPEG");
    if (job->left < 0 || job->right <= job->left || job->right > (int)jpeg->image_width ||
        job->top < 0 || job->bottom <= job->top || job->bottom > (int)jpeg->image_height)
        refuse(jpeg, "the box is not inside the picture");

    int shrink = 8;
    while (shrink > 1 && ((job->right - job->left) / shrink < job->width ||
                          (job->bottom - job->top) / shrink < job->height))
        shrink /= 2;
    jpeg->scale_num = 1;
    jpeg->scale_denom = shrink;
    jpeg->raw_data_out = TRUE;
    jpeg->do_block_smoothing = FALSE;
    jpeg_start_decompress(jpeg);

    Plane planes[3];
    int count = job->channels == 1 ? 1 : jpeg->num_components;
    for (int c = 0; c < count; c++) planes[c] = make_plane(jpeg, &jpeg->comp_info[c], job);
    if (OWN_SCAN && !jpeg_has_multiple_scans(jpeg) && !jpeg->arith_code)
        read_scan(jpeg, planes, count, job->vector);
    else
        read_strips(jpeg, planes, count, job);
    resize_planes(jpeg, planes, count, job);
}

bool decode_jpeg(const Job *job, char reason[JMSG_LENGTH_MAX]) {
    Decoder decoder = {.reason = reason};
    volatile bool done = false;
    if (!setjmp(decoder.escape)) {
        decode(&decoder, job);
        done = true;
    }
    jpeg_destroy_decompress(&decoder.jpeg);
    return done;
}
