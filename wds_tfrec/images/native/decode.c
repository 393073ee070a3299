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

static void create(Decoder *decoder) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    jpeg->err = jpeg_std_error(&decoder->errors);
    decoder->errors.error_exit = on_error;
    decoder->errors.emit_message = on_message;
    jpeg_create_decompress(jpeg);
    decoder->progress.progress_monitor = on_progress;
    jpeg->progress = &decoder->progress;
}

static bool read_header(j_decompress_ptr jpeg, const Job *job) {
    jpeg_mem_src(jpeg, job->data, job->size);
    jpeg_read_header(jpeg, TRUE);
    bool uses_dct = jpeg->progressive_mode || jpeg->Se == DCTSIZE2 - 1;
    double pixels = (double)jpeg->image_width * jpeg->image_height;
    return uses_dct && pixels <= job->options->max_pixels && jpeg->data_precision == 8 &&
           (jpeg->jpeg_color_space == JCS_YCbCr || jpeg->jpeg_color_space == JCS_GRAYSCALE);
}

static Span scale_span(int from, int to, int samples, int pixels) {
    Span span = {.from = (double)from * samples / pixels, .to = (double)to * samples / pixels};
    span.first = floor(span.from);
    span.end = ceil(span.to);
    return span;
}

/* A strip is what libjpeg calls an iMCU row: this many rows of the picture, at full scale. */
static int strip_height(j_decompress_ptr jpeg) { return jpeg->max_v_samp_factor * DCTSIZE; }

static Plane make_plane(j_decompress_ptr jpeg, const jpeg_component_info *component, Box box) {
    if (!component->quant_table) refuse(jpeg, "the JPEG ends before all of its colours");
    int side = BLOCK_SIDE(component), rows = component->v_samp_factor * side;
    int first_strip = box.top / strip_height(jpeg);
    int strips = (box.bottom - 1) / strip_height(jpeg) - first_strip + 1;
    Plane plane = {
        .x = scale_span(box.left, box.right, component->h_samp_factor * side,
                        jpeg->max_h_samp_factor * DCTSIZE),
        .y = scale_span(box.top, box.bottom, rows, strip_height(jpeg)),
        .stride = (size_t)component->width_in_blocks * side,
        .first_row = first_strip * rows,
    };
    plane.samples = allocate(jpeg, plane.stride * rows * strips + PLANE_SLACK);
    return plane;
}

/* The general way, for progressive JPEGs above all. */
static void read_strips(j_decompress_ptr jpeg, const Plane *planes, int count, Box box) {
    JSAMPROW rows[3][MAX_SAMP_FACTOR * DCTSIZE];
    JSAMPARRAY components[3] = {rows[0], rows[1], rows[2]};
    for (int strip = 0; strip * strip_height(jpeg) < box.bottom; strip++) {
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

static void decode_jpeg(j_decompress_ptr jpeg, const Job *job) {
    const Options *options = job->options;
    Box box = job->cut->box, window = job->cut->window;
    /* libjpeg's own reduction blurs, which would undo the point of Lanczos. */
    int shrink = options->lanczos ? 1 : 8;
    while (shrink > 1 && ((box.right - box.left) / shrink < window.right - window.left ||
                          (box.bottom - box.top) / shrink < window.bottom - window.top))
        shrink /= 2;
    jpeg->scale_num = 1;
    jpeg->scale_denom = shrink;
    jpeg->raw_data_out = TRUE;
    jpeg->do_block_smoothing = FALSE;
    jpeg_start_decompress(jpeg);

    Plane planes[3];
    int count = options->channels == 1 ? 1 : jpeg->num_components;
    for (int c = 0; c < count; c++) planes[c] = make_plane(jpeg, &jpeg->comp_info[c], box);
    if (options->own_scan && !jpeg_has_multiple_scans(jpeg) && !jpeg->arith_code)
        read_scan(jpeg, planes, count, options->vector);
    else
        read_strips(jpeg, planes, count, box);
    resize_planes(jpeg, planes, count, job);
}

INLINE void split(const Job *job, const Plane *planes, ptrdiff_t pixel_stride,
                  ptrdiff_t channel_stride, int count) {
    Box box = job->cut->box;
    for (int y = box.top; y < box.bottom; y++) {
        const uint8_t *restrict in = job->data + y * job->strides[0] + box.left * pixel_stride;
        uint8_t *restrict rows[3];
        for (int c = 0; c < count; c++) rows[c] = plane_row(&planes[c], y);
        for (ptrdiff_t x = 0; x < box.right - box.left; x++)
            for (int c = 0; c < count; c++) rows[c][x] = in[x * pixel_stride + c * channel_stride];
    }
}

VECTOR static void split_rgb_vector(const Job *job, const Plane *planes) {
    split(job, planes, 3, 1, 3);
}

/* Pixels that were decoded elsewhere. libjpeg only lends its memory. */
static void take_pixels(j_decompress_ptr jpeg, const Job *job) {
    Box box = job->cut->box;
    int count = job->options->channels, across = box.right - box.left;
    Plane planes[3];
    for (int c = 0; c < count; c++)
        planes[c] = (Plane){
            .x = {0, across, 0, across},
            .y = {box.top, box.bottom, box.top, box.bottom},
            .samples = allocate(jpeg, across * (box.bottom - box.top) + PLANE_SLACK),
            .stride = across,
            .first_row = box.top,
        };
    if (count == 1)
        split(job, planes, job->strides[1], 0, 1);
    else if (job->options->vector && job->strides[1] == 3 && job->strides[2] == 1)
        split_rgb_vector(job, planes);
    else
        split(job, planes, job->strides[1], job->strides[2], 3);
    resize_planes(jpeg, planes, count, job);
}

Outcome run_job(const Job *job, char reason[JMSG_LENGTH_MAX]) {
    Decoder decoder = {.reason = reason};
    j_decompress_ptr jpeg = &decoder.jpeg;
    const Framing *framing = &job->options->framing;
    volatile Outcome outcome = job->width ? FAILED : DECLINED;
    if (!setjmp(decoder.escape)) {
        create(&decoder);
        if (job->width) {
            *job->cut = choose_cut(framing, job->width, job->height, job->seed);
            take_pixels(jpeg, job);
            outcome = DONE;
        } else if (read_header(jpeg, job)) {
            outcome = FAILED;
            *job->cut = choose_cut(framing, jpeg->image_width, jpeg->image_height, job->seed);
            decode_jpeg(jpeg, job);
            outcome = DONE;
        }
    }
    jpeg_destroy_decompress(jpeg);
    return outcome;
}
