/* Binary convolution, of which a linear layer is the 1x1 case, and the float convolution that
 * starts a binary network. Both fill a block of pixels by a tile of outputs, then emit it. */
#pragma once
#include "blocks.h"
#include "popcount.h"

/* Writes `rows` pixels from `pixel` on, counted through the batch; an image has `plane` pixels. */
static void emit(const Output *out, Block block, i64 pixel, i64 rows, i64 first, i64 plane) {
    i64 outputs = out->outputs;
    int vectors = tile_vectors(first, outputs);
    for (int v = 0; v < vectors; v++) {
        Floats scale = load(out->scale + first + v * LANES);
        Floats bias = load(out->bias + first + v * LANES);
        for (i64 r = 0; r < rows; r++) block[r][v] = block[r][v] * scale + bias;
    }
    if (out->layout != BITS) {
        write_block(block, out->data, out->layout, outputs, plane, pixel, rows, first);
    } else {
        i64 panels = ceil_div(outputs, PANEL);
        for (int v = 0; v < vectors; v += PANEL / LANES) {
            i64 n = first + v * LANES;
            uint16_t *to = (uint16_t *)out->data + pixel * panels + n / PANEL;
            Floats threshold[PANEL / LANES];
            EACH(i, PANEL / LANES) threshold[i] = load(out->threshold + n + i * LANES);
            unsigned flip = out->flip[n / PANEL];
            for (i64 r = 0; r < rows; r++) {
                unsigned bits = flip;
                EACH(i, PANEL / LANES) {
                    bits ^= lane_bits(block[r][v + i] >= threshold[i]) << i * LANES;
                }
                to[r * panels] = bits;
            }
        }
    }
}

typedef struct {
    i64 image, y, x;
} Place;

INLINE Place place_of(const Window *w, i64 pixel) {
    i64 line = pixel / w->out_width;
    return (Place){line / w->out_height, line % w->out_height, pixel % w->out_width};
}

INLINE void advance(const Window *w, Place *at) {
    if (++at->x < w->out_width) return;
    at->x = 0;
    if (++at->y < w->out_height) return;
    at->y = 0;
    at->image++;
}

/* Copies each pixel's window into one row of `steps` words. A pixel takes `bytes`. */
INLINE void unfold_sized(Window w, const char *x, i64 pixel, i64 rows, uint32_t *unfolded,
                         i64 steps, i64 bytes) {
    Place at = place_of(&w, pixel);
    for (i64 r = 0; r < rows; r++, advance(&w, &at)) {
        char *to = (char *)(unfolded + r * steps);
        unfolded[(r + 1) * steps - 1] = 0; /* the window may fill only half of it */
        i64 y = at.y * w.stride_y - w.top;
        for (i64 i = 0; i < w.kernel_y; i++, y += w.dilation_y) {
            uint64_t column = at.x * w.stride_x - w.left;
            uint64_t width = y >= 0 && y < w.height ? w.width : 0;
            i64 line = (at.image * w.height + y) * w.width;
            for (i64 j = 0; j < w.kernel_x; j++, column += w.dilation_x, to += bytes) {
                if (column < width)
                    memcpy(to, x + (line + column) * bytes, bytes);
                else
                    memset(to, 0, bytes);
            }
        }
    }
}

static void unfold(const BinaryJob *job, i64 pixel, i64 rows, uint32_t *unfolded, i64 steps) {
    i64 bytes = 2 * ceil_div(job->window.channels, PANEL);
#define UNFOLD(size) \
    unfold_sized(job->window, (const char *)job->x, pixel, rows, unfolded, steps, size)
    switch (bytes) { /* a copy of constant size is one instruction */
    case 2: UNFOLD(2); break;
    case 4: UNFOLD(4); break;
    case 8: UNFOLD(8); break;
    case 16: UNFOLD(16); break;
    case 32: UNFOLD(32); break;
    default: UNFOLD(bytes);
    }
#undef UNFOLD
    prepare_rows(unfolded, rows, steps);
}

static int binary(const void *arguments, i64 part, i64 parts) {
    const BinaryJob *job = arguments;
    const Window *w = &job->window;
    i64 outputs = job->output.outputs, tiles = ceil_div(outputs, TILE);
    i64 plane = w->out_height * w->out_width, pixels = w->batch * plane;
    i64 steps = ceil_div(w->kernel_y * w->kernel_x * ceil_div(w->channels, PANEL), 2);
    i64 tasks = ceil_div(pixels, BLOCK) * tiles, start = share(tasks, part, parts);
    uint32_t *unfolded = calloc(least(BLOCK, pixels + COUNT_ROWS) * steps, sizeof(uint32_t));
    if (!unfolded) return 1;
    Block block;
    for (i64 task = start; task < share(tasks, part + 1, parts); task++) {
        i64 pixel = task / tiles * BLOCK, rows = least(BLOCK, pixels - pixel);
        i64 first = task % tiles * TILE;
        if (first == 0 || task == start) unfold(job, pixel, rows, unfolded, steps);
        const uint32_t *weights[VECTORS];
        int vectors = tile_vectors(first, outputs);
        EACH(v, VECTORS) {
            weights[v] = job->words + panel_offset(vector_output(first, v, outputs), steps);
        }
        count_tile(unfolded, rows, weights, steps, vectors, block);
        float slope = job->slope;
        for (i64 r = 0, inside = pixel % plane; r < rows; r++) {
            const float *base = job->base + inside * job->base_stride + first;
            for (int v = 0; v < vectors; v++)
                block[r][v] = block[r][v] * slope + load(base + v * LANES);
            if (++inside == plane) inside = 0;
        }
        emit(&job->output, block, pixel, rows, first, plane);
    }
    free(unfolded);
    return 0;
}

static void stem_tile(const StemJob *job, const float *const *corners, i64 rows,
                      const i64 *offsets, i64 steps, i64 first, Block block) {
    i64 outputs = job->output.outputs;
    for (int v = 0; v < tile_vectors(first, outputs); v += 2) {
        const float *weights[2];
        EACH(i, 2) {
            weights[i] = job->weights + panel_offset(vector_output(first, v + i, outputs), steps);
        }
        for (i64 row = 0; row < rows; row += 4) {
            Floats sums[4][2] = {0};
            for (i64 k = 0; k < steps; k++) {
                EACH(r, 4) EACH(i, 2) {
                    sums[r][i] += load(weights[i] + k * PANEL) * corners[row + r][offsets[k]];
                }
            }
            EACH(r, 4) EACH(i, 2) block[row + r][v + i] = sums[r][i];
        }
    }
}

static int stem(const void *arguments, i64 part, i64 parts) {
    const StemJob *job = arguments;
    const Window w = job->window;
    i64 plane = w.out_height * w.out_width, pixels = w.batch * plane;
    i64 steps = w.channels * w.kernel_y * w.kernel_x, blocks = ceil_div(pixels, BLOCK);
    i64 *offsets = malloc(steps * sizeof(i64));
    if (!offsets) return 1;
    for (i64 c = 0, k = 0; c < w.channels; c++)
        for (i64 i = 0; i < w.kernel_y; i++)
            for (i64 j = 0; j < w.kernel_x; j++)
                offsets[k++] = (c * w.height + i * w.dilation_y) * w.width + j * w.dilation_x;
    Block block;
    for (i64 b = share(blocks, part, parts); b < share(blocks, part + 1, parts); b++) {
        i64 pixel = b * BLOCK, rows = least(BLOCK, pixels - pixel);
        const float *corners[BLOCK];
        Place at = place_of(&w, pixel);
        for (i64 r = 0; r < BLOCK; r++, advance(&w, &at)) {
            i64 line = at.image * w.channels * w.height + at.y * w.stride_y;
            corners[r] = r < rows ? job->x + line * w.width + at.x * w.stride_x : job->x;
        }
        for (i64 first = 0; first < job->output.outputs; first += TILE) {
            stem_tile(job, corners, rows, offsets, steps, first, block);
            emit(&job->output, block, pixel, rows, first, plane);
        }
    }
    free(offsets);
    return 0;
}
