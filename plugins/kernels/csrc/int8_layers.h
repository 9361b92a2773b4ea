/* A linear layer and a convolution that round their inputs to 8 bits, with float32 in and out. */
#pragma once
#include "int8_product.h"

/* How many bytes of rows meet one tile of weights before the next tile is read. A linear layer's
 * weight is large, and should be read seldom; a convolution's shares the cache with its rows. */
enum { LINEAR_BYTES = 1 << 20, CONVOLUTION_BYTES = 1 << 16 };

/* The rows and outputs that one thread computes. */
typedef struct {
    i64 start, end, first, last;
} Share;

/* Threads split the rows if there are many, so that each is rounded once. Else, the outputs. */
static Share share_of(i64 rows, i64 outputs, i64 part, i64 parts) {
    i64 strips = ceil_div(rows, DOT_ROWS), tiles = ceil_div(outputs, TILE);
    if (strips >= 4 * parts || strips > tiles)
        return (Share){share(strips, part, parts) * DOT_ROWS,
                       least(share(strips, part + 1, parts) * DOT_ROWS, rows), 0, outputs};
    return (Share){0, rows, share(tiles, part, parts) * TILE,
                   least(share(tiles, part + 1, parts) * TILE, outputs)};
}

/* Multiplies `rows` rows, and writes them to `y` from row `start` on. See `write_block`. */
static void multiply_rows(const Rows *in, i64 rows, Share mine, i64 start, float *y, i64 layout,
                          i64 plane) {
    Block block;
    for (i64 first = mine.first; first < mine.last; first += TILE) {
        for (i64 row = 0; row < rows; row += BLOCK_ROWS) {
            i64 count = least(BLOCK_ROWS, rows - row);
            dot_block(in, row, count, first, block);
            write_block(block, y, layout, in->weight->codes.outputs, plane, start + row, count, first);
        }
    }
}

static int int8_linear(const void *arguments, i64 part, i64 parts) {
    const Int8LinearJob *job = arguments;
    const Rounding *rounding = &job->rounding;
    i64 columns = job->weight.codes.columns;
    Share mine = share_of(job->rows, job->weight.codes.outputs, part, parts);
    if (mine.start >= mine.end || mine.first >= mine.last) return 0;
    Rows in;
    int status = allocate_rows(&in, &job->weight, mine.end - mine.start, LINEAR_BYTES);
    Grid grid = {0};
    if (rounding->kind != TOKEN) grid = find_grid(rounding, job->x, job->rows, columns);
    for (i64 start = mine.start; start < mine.end && !status; start += in.capacity) {
        i64 rows = least(in.capacity, mine.end - start);
        for (i64 row = 0; row < rows; row++) {
            const float *x = job->x + (start + row) * columns;
            if (rounding->kind == TOKEN) grid = find_grid(rounding, x, 1, columns);
            status |= round_inputs(x, rounding->column_scale, columns, grid, in.codes);
            add_row(&in, row, grid);
        }
        multiply_rows(&in, rows, mine, start, job->y, ROWS, 1);
    }
    free(in.x);
    return status;
}

/* One image as codes, [height][width][channels], with the padding that its windows reach.
 * A window's row is `runs` runs of `run` codes, at `offsets` from the window's corner. */
typedef struct {
    i64 height, width, runs, run;
    i64 *offsets;
    float *line; /* [width][channels] of the input, on its way from PLANES */
    uint8_t *codes;
} Image;

/* The caller frees `offsets`. */
static int allocate_image(Image *image, const Window *w, const Codes *c) {
    image->height = (w->out_height - 1) * w->stride_y + (w->kernel_y - 1) * w->dilation_y + 1;
    image->width = w->left + w->width;
    i64 reach = (w->out_width - 1) * w->stride_x + (w->kernel_x - 1) * w->dilation_x + 1;
    if (reach > image->width) image->width = reach;
    int channels_first = c->group_size < c->columns && c->columns > w->channels;
    image->run = channels_first ? 1 : w->channels * (w->dilation_x == 1 ? w->kernel_x : 1);
    image->runs = c->columns / image->run;

    i64 line = w->width * w->channels, codes = image->height * image->width * w->channels;
    image->offsets = malloc(image->runs * sizeof(i64) + line * sizeof(float) + codes + 32);
    if (!image->offsets) return OUT_OF_MEMORY;
    image->line = (float *)(image->offsets + image->runs);
    image->codes = (uint8_t *)(image->line + line);
    for (i64 i = 0, taps = w->kernel_y * w->kernel_x; i < image->runs; i++) {
        i64 tap = channels_first ? i % taps : i * image->run / w->channels;
        i64 y = tap / w->kernel_x * w->dilation_y, x = tap % w->kernel_x * w->dilation_x;
        image->offsets[i] = (y * image->width + x) * w->channels + (channels_first ? i / taps : 0);
    }
    return 0;
}

/* Rounds the lines of a sample that the output lines from `first` to `last` read. */
static int round_image(const Int8ConvolutionJob *job, Image *image, Grid grid, i64 sample, i64 first,
                       i64 last) {
    const Window *w = &job->window;
    i64 plane = w->height * w->width, count = w->width * w->channels;
    i64 left = w->left * w->channels, bytes = image->width * w->channels;
    const float *x = job->x + sample * plane * w->channels;
    int status = 0;
    i64 end = last * w->stride_y + (w->kernel_y - 1) * w->dilation_y + 1;
    for (i64 line = first * w->stride_y; line < end; line++) {
        uint8_t *codes = image->codes + line * bytes;
        i64 y = line - w->top;
        if (y < 0 || y >= w->height) {
            memset(codes, grid.zero_point, bytes);
            continue;
        }
        const float *values = x + y * count;
        if (job->layout == PLANES && w->channels > 1) {
            transpose(x + y * w->width, plane, image->line, w->channels, w->channels, w->width);
            values = image->line;
        }
        memset(codes, grid.zero_point, left);
        status |= round_inputs(values, NULL, count, grid, codes + left);
        memset(codes + left + count, grid.zero_point, bytes - left - count);
    }
    return status;
}

/* Copies a window to `codes`. Runs overshoot, and the next one mends that. */
static void copy_window(const Image *image, const uint8_t *corner, uint8_t *restrict codes) {
    const i64 *offsets = image->offsets, runs = image->runs, run = image->run;
    if (run == 1) {
        for (i64 i = 0; i < runs; i++) codes[i] = corner[offsets[i]];
        return;
    }
    for (i64 i = 0; i < runs; i++, codes += run)
        for (i64 k = 0; k < run; k += 32) memcpy(codes + k, corner + offsets[i] + k, 32);
}

static int int8_convolution(const void *arguments, i64 part, i64 parts) {
    const Int8ConvolutionJob *job = arguments;
    const Window *w = &job->window;
    i64 plane = w->out_height * w->out_width;
    Share mine = share_of(w->batch * plane, job->weight.codes.outputs, part, parts);
    if (mine.start >= mine.end || mine.first >= mine.last) return 0;
    Rows in;
    Image image;
    int status = allocate_rows(&in, &job->weight, mine.end - mine.start, CONVOLUTION_BYTES) |
                 allocate_image(&image, w, &job->weight.codes);
    Grid grid = find_grid(&job->rounding, job->x, w->batch, w->channels * w->height * w->width);

    i64 sample = mine.start / plane, y = mine.start % plane / w->out_width;
    i64 x = mine.start % w->out_width, rounded = -1;
    for (i64 start = mine.start; start < mine.end && !status; start += in.capacity) {
        i64 rows = least(in.capacity, mine.end - start);
        for (i64 row = 0; row < rows; row++) {
            if (rounded != sample) {
                i64 last = (least(mine.end - sample * plane, plane) - 1) / w->out_width;
                status |= round_image(job, &image, grid, sample, y, last);
                rounded = sample;
            }
            i64 corner = (y * w->stride_y * image.width + x * w->stride_x) * w->channels;
            copy_window(&image, image.codes + corner, in.codes);
            add_row(&in, row, grid);
            if (++x == w->out_width) x = 0, y++;
            if (y == w->out_height) y = 0, sample++;
        }
        multiply_rows(&in, rows, mine, start, job->y, job->layout, plane);
    }
    free(in.x);
    free(image.offsets);
    return status;
}
