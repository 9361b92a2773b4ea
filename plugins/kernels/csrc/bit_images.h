/* Making, pooling and flattening the bit images that binary layers read. */
#pragma once

INLINE Ints is_set(Floats x, Floats threshold, i64 strict) {
    return strict ? x > threshold : x >= threshold;
}

/* Channels lie side by side: a comparison gives the bits directly. */
static void pack_row(PackJob job, const float *x, uint16_t *to) {
    Floats threshold = splat(*job.threshold);
    i64 whole = job.channels / PANEL;
    for (i64 panel = 0; panel < whole; panel++, x += PANEL) {
        unsigned bits = 0;
        EACH(i, PANEL / LANES) {
            bits |= lane_bits(is_set(load(x + i * LANES), threshold, job.strict)) << i * LANES;
        }
        to[panel] = bits;
    }
    i64 rest = job.channels % PANEL;
    unsigned bits = 0;
    for (i64 c = 0; c < rest; c += LANES)
        bits |= lane_bits(is_set(load_some(x + c, rest - c), threshold, job.strict)) << c;
    if (rest) to[whole] = bits & ((1u << rest) - 1);
}

/* Channels are planes: each lane gathers one pixel's bits, from up to 16 planes. */
static void pack_planes(PackJob job, const float *x, i64 planes, uint16_t *to, i64 panels) {
    Floats threshold = splat(*job.threshold);
    for (i64 p = 0; p < job.pixels; p += LANES) {
        i64 count = least(LANES, job.pixels - p);
        Ints bits = {0};
        for (i64 c = planes - 1; c >= 0; c--) /* a true comparison is -1 */
            bits += bits - is_set(load_some(x + c * job.pixels + p, count), threshold, job.strict);
        for (i64 i = 0; i < count; i++) to[(p + i) * panels] = bits[i];
    }
}

static int pack(const void *arguments, i64 part, i64 parts) {
    const PackJob job = *(const PackJob *)arguments;
    i64 panels = ceil_div(job.channels, PANEL);
    i64 tasks = job.pixels == 1 ? job.batch : job.batch * panels;
    for (i64 task = share(tasks, part, parts), end = share(tasks, part + 1, parts); task < end;
         task++) {
        if (job.pixels == 1) {
            pack_row(job, job.x + task * job.channels, job.bits + task * panels);
            continue;
        }
        i64 image = task / panels, panel = task % panels;
        pack_planes(job, job.x + (image * job.channels + panel * PANEL) * job.pixels,
                    least(PANEL, job.channels - panel * PANEL),
                    job.bits + image * job.pixels * panels + panel, panels);
    }
    return 0;
}

/* Pools one line of outputs, for `count` panels at once: at most the four of a 64-bit word. */
INLINE void pool_line(const PoolJob *job, i64 line, i64 panel, int count) {
    const Window w = job->window;
    i64 panels = ceil_div(w.channels, PANEL), top = line % w.out_height * w.stride_y - w.top;
    const uint16_t *image = job->x + line / w.out_height * w.height * w.width * panels + panel;
    uint16_t *to = job->bits + line * w.out_width * panels + panel;
    uint64_t invert = 0;
    memcpy(&invert, job->invert + panel, 2 * count);
    for (i64 p = 0; p < w.out_width; p++) {
        uint64_t any = 0;
        for (i64 i = 0, y = top; i < w.kernel_y; i++, y += w.dilation_y) {
            if (y < 0 || y >= w.height) continue;
            for (i64 j = 0, x = p * w.stride_x - w.left; j < w.kernel_x; j++, x += w.dilation_x) {
                if (x < 0 || x >= w.width) continue;
                uint64_t bits = 0;
                memcpy(&bits, image + (y * w.width + x) * panels, 2 * count);
                any |= bits ^ invert;
            }
        }
        any ^= invert;
        memcpy(to + p * panels, &any, 2 * count);
    }
}

static int pool(const void *arguments, i64 part, i64 parts) {
    const PoolJob *job = arguments;
    i64 panels = ceil_div(job->window.channels, PANEL);
    i64 lines = job->window.batch * job->window.out_height;
    for (i64 line = share(lines, part, parts), end = share(lines, part + 1, parts); line < end;
         line++) {
        i64 panel = 0;
        for (; panel + 4 <= panels; panel += 4) pool_line(job, line, panel, 4);
        for (; panel < panels; panel++) pool_line(job, line, panel, 1);
    }
    return 0;
}

static int flatten(const void *arguments, i64 part, i64 parts) {
    const FlattenJob job = *(const FlattenJob *)arguments;
    i64 panels = ceil_div(job.channels, PANEL), width = ceil_div(job.channels * job.pixels, PANEL);
    /* One panel's pixels, a word each, so that a vector's comparison yields one channel's bits. */
    uint32_t *spread = calloc(job.pixels + LANES, sizeof(uint32_t));
    if (!spread) return 1;
    for (i64 b = share(job.batch, part, parts); b < share(job.batch, part + 1, parts); b++) {
        uint16_t *to = job.bits + b * width;
        uint32_t pending = 0, filled = 0;
        for (i64 c = 0; c < job.channels; c++) {
            for (i64 p = 0; c % PANEL == 0 && p < job.pixels; p++)
                spread[p] = job.x[(b * job.pixels + p) * panels + c / PANEL];
            for (i64 p = 0; p < job.pixels; p += LANES) {
                Words channel = load_words(spread + p) & (uint32_t)(1u << c % PANEL);
                pending |= lane_bits(channel != 0) << filled;
                filled += least(LANES, job.pixels - p);
                if (filled >= PANEL) *to++ = pending, pending >>= PANEL, filled -= PANEL;
            }
        }
        if (filled) *to = pending;
    }
    free(spread);
    return 0;
}
