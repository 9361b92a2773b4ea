/* A block of results, pixels by a tile of outputs, and its way into a float tensor. */
#pragma once

enum { BLOCK = 64 };
typedef Floats Block[BLOCK][VECTORS];

/* The vectors of a tile that hold outputs, in whole panels. */
INLINE int tile_vectors(i64 first, i64 outputs) {
    return least(TILE, ceil_div(outputs - first, PANEL) * PANEL) / LANES;
}

/* to[channel][pixel] = from[pixel][channel], in squares of four. */
INLINE void transpose(const float *from, i64 pitch, float *to, i64 plane, i64 pixels,
                      i64 channels) {
    i64 square_pixels = pixels & ~3, square_channels = channels & ~3;
    for (i64 c = 0; c < square_channels; c += 4) {
        for (i64 p = 0; p < square_pixels; p += 4) {
            Four in[4];
            EACH(i, 4) in[i] = *(const Four *)(from + (p + i) * pitch + c);
            EACH(round, 2) { /* interleaving twice transposes */
                Four a0 = in[0], a1 = in[1], a2 = in[2], a3 = in[3];
                in[0] = MIX(a0, a2, 0, 4, 1, 5), in[1] = MIX(a0, a2, 2, 6, 3, 7);
                in[2] = MIX(a1, a3, 0, 4, 1, 5), in[3] = MIX(a1, a3, 2, 6, 3, 7);
            }
            EACH(i, 4) *(Four *)(to + (c + i) * plane + p) = in[i];
        }
    }
    for (i64 c = 0; c < channels; c++)
        for (i64 p = c < square_channels ? square_pixels : 0; p < pixels; p++)
            to[c * plane + p] = from[p * pitch + c];
}

/* Writes `rows` pixels from `pixel` on, counted through the batch, and the outputs from `first` on.
 * An image has `plane` pixels, and `layout` is ROWS or PLANES. */
static void write_block(Block block, float *y, i64 layout, i64 outputs, i64 plane, i64 pixel,
                        i64 rows, i64 first) {
    i64 width = least(TILE, outputs - first);
    if (layout == ROWS) {
        float *to = y + pixel * outputs + first;
        for (i64 r = 0; r < rows; r++)
            for (i64 n = 0; n < width; n += LANES)
                store_some(to + r * outputs + n, block[r][n / LANES], width - n);
        return;
    }
    for (i64 r = 0, run; r < rows; r += run) {
        i64 image = (pixel + r) / plane, start = (pixel + r) % plane;
        float *to = y + (image * outputs + first) * plane + start;
        run = least(rows - r, plane - start);
        transpose((const float *)block[r], TILE, to, plane, run, width);
    }
}
