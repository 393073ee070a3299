/* Decides whether scan.c may be used with the libjpeg that was loaded, which need not be the one
 * that we were compiled against. It first looks at the private structure without calling into it,
 * and then compares scan.c with libjpeg's public calls on a small picture, at each scale. */
#include "picture.h"

#include <setjmp.h>
#include <stdlib.h>

#define SIDE 32

typedef struct {
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    struct jpeg_compress_struct writer;
    struct jpeg_decompress_struct reader;
    unsigned char *data;
    unsigned long size;
} Probe;

static void on_error(j_common_ptr jpeg) { longjmp(((Probe *)jpeg->err)->escape, 1); }

static void write_picture(Probe *probe) {
    j_compress_ptr jpeg = &probe->writer;
    jpeg_create_compress(jpeg);
    jpeg_mem_dest(jpeg, &probe->data, &probe->size);
    jpeg->image_width = jpeg->image_height = SIDE;
    jpeg->input_components = 3;
    jpeg->in_color_space = JCS_RGB;
    jpeg_set_defaults(jpeg);
    jpeg->comp_info[0].h_samp_factor = jpeg->comp_info[0].v_samp_factor = 1;
    jpeg_start_compress(jpeg, TRUE);
    for (int y = 0; y < SIDE; y++) {
        JSAMPLE samples[3 * SIDE], *row = samples;
        for (int x = 0; x < 3 * SIDE; x++) samples[x] = x * x + 11 * y * (x % 3 + 1);
        jpeg_write_scanlines(jpeg, &row, 1);
    }
    jpeg_finish_compress(jpeg);
}

static bool has_known_structure(Probe *probe) {
    j_decompress_ptr jpeg = &probe->reader;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, probe->data, probe->size);
    jpeg_read_header(jpeg, TRUE);
    jpeg_start_decompress(jpeg);
    return finds_inverse_dcts(jpeg);
}

static bool both_ways_agree(const Probe *probe) {
    for (int side = SIDE; side >= SIDE / 8; side /= 2) {
        uint8_t pixels[2][3 * SIDE * SIDE];
        for (int own = 0; own < 2; own++) {
            Options options = {{.height = side, .width = side}, 3, SIDE * SIDE, .own_scan = own};
            Cut cut;
            Job job = {&options, probe->data, probe->size, .cut = &cut, .out = pixels[own]};
            char reason[JMSG_LENGTH_MAX];
            if (run_job(&job, reason) != DONE) return false;
        }
        if (memcmp(pixels[0], pixels[1], 3 * side * side)) return false;
    }
    return true;
}

static bool try_probe(Probe *probe) {
    probe->writer.err = probe->reader.err = jpeg_std_error(&probe->errors);
    probe->errors.error_exit = on_error;
    if (setjmp(probe->escape)) return false;
    write_picture(probe);
    return has_known_structure(probe) && both_ways_agree(probe);
}

bool own_scan_works(void) {
    Probe probe = {0};
    bool works = try_probe(&probe);
    jpeg_destroy_compress(&probe.writer);
    jpeg_destroy_decompress(&probe.reader);
    free(probe.data);
    return works;
}
