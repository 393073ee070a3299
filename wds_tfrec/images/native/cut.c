/* The twin of boxes.py. A seed must keep its box, so the arithmetic is Python's, step for step. */
#include "picture.h"

#include <math.h>

enum { SMALL_SIDE = 64 };

static double draw(uint64_t *seed) {
    uint64_t mixed = *seed += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
    return (mixed >> 11) * 0x1p-53;
}

/* Whatever the options are, even NaN, a box lies inside its picture. */
static int64_t within(double length, int most) { return fmin(fmax(length, 1), most); }

static Box centred(double wanted_across, double wanted_down, int width, int height) {
    int64_t across = within(wanted_across, width), down = within(wanted_down, height);
    int64_t left = (width - across) / 2, top = (height - down) / 2;
    return (Box){left, top, left + across, top + down};
}

static Box center_box(int width, int height, double aspect, double fraction) {
    return centred(rint(fraction * fmin(width, height * aspect)),
                   rint(fraction * fmin(height, width / aspect)), width, height);
}

static Box random_box(const Framing *f, int width, int height, uint64_t *seed) {
    for (int attempt = 0; attempt < 10; attempt++) {
        double share = f->least_scale + (f->most_scale - f->least_scale) * draw(seed);
        double area = (double)width * height * share;
        double aspect = f->least_ratio * pow(f->most_ratio / f->least_ratio, draw(seed));
        double wide = sqrt(area * aspect), high = sqrt(area / aspect);
        double across = rint(wide), down = rint(high);
        int fits = fmin(width, height) < SMALL_SIDE || (wide <= width && high <= height);
        if (fits && 0 < across && across <= width && 0 < down && down <= height) {
            int64_t left = draw(seed) * (width - across + 1);
            int64_t top = draw(seed) * (height - down + 1);
            return (Box){left, top, left + across, top + down};
        }
    }
    double aspect = fmin(fmax((double)width / height, f->least_ratio), f->most_ratio);
    return center_box(width, height, aspect, 1);
}

Cut choose_cut(const Framing *f, int width, int height, uint64_t seed) {
    Cut cut = {
        .box = {0, 0, width, height},
        .stored_height = height,
        .stored_width = width,
        .flipped = draw(&seed) < 0.5 && f->flip,
        .window = {0, 0, f->width, f->height},
    };
    if (f->crop == RANDOM)
        cut.box = random_box(f, width, height, &seed);
    else if (f->crop == CENTER)
        cut.box = center_box(width, height, (double)f->width / f->height, f->fraction);
    else if (f->crop == LETTERBOX)
        cut.window = centred((int64_t)width * f->height / height,
                             (int64_t)height * f->width / width, f->width, f->height);
    return cut;
}
