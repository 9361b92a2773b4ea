/* The arguments of every operation. Each field takes 8 bytes, so that native.py passes a job as
 * an array of integers. Python has checked all shapes and types; nothing is checked again here.
 *
 * Weights come in panels of 16 output channels, [panels][steps][16], so that a vector holds one
 * step of neighbouring outputs and no sum crosses lanes. Per-output arrays are padded to whole
 * panels. A bit image is [batch][height][width][ceil(channels / 16)] of uint16, spare bits zero. */
#pragma once
#include <stdint.h>

_Static_assert(sizeof(void *) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "jobs and bit images assume a 64-bit, little-endian CPU");

typedef int64_t i64;
enum { PANEL = 16 };

typedef struct {
    i64 batch, channels, height, width, out_height, out_width;
    i64 kernel_y, kernel_x, stride_y, stride_x, dilation_y, dilation_x, top, left;
} Window;

/* Where `sum * scale + bias` goes: floats with channels last or first, or a bit image. */
enum { ROWS, PLANES, BITS };
typedef struct {
    void *data;
    i64 layout, outputs;
    const float *scale, *bias;
    const float *threshold; /* BITS: (value >= threshold) ^ flip */
    const uint16_t *flip;
} Output;

/* Floats [batch][channels][pixels] to a bit image: x > threshold if strict, else x >= threshold. */
typedef struct {
    const float *x;
    uint16_t *bits;
    i64 batch, channels, pixels, strict;
    const float *threshold;
} PackJob;

/* Per window and channel the OR of the bits, or the AND where `invert` is set. */
typedef struct {
    const uint16_t *x;
    uint16_t *bits;
    const uint16_t *invert;
    Window window;
} PoolJob;

/* A bit image to one row of bits a sample, in the order of torch.flatten. */
typedef struct {
    const uint16_t *x;
    uint16_t *bits;
    i64 batch, channels, pixels;
} FlattenJob;

/* sum = base + slope * (bits that differ), with zero bits around the image. */
typedef struct {
    const uint16_t *x;
    const uint32_t *words; /* a row's bits are ordered like a window of the bit image */
    const float *base;
    i64 base_stride, slope; /* base_stride is 0, or the distance between two pixels' bases */
    Window window;
    Output output;
} BinaryJob;

/* A float convolution of an input that is already padded, channels first. */
typedef struct {
    const float *x, *weights;
    Window window;
    Output output;
} StemJob;

/* weight = level * scale. The level is `code - zero_point`, or looked up in one table of 16 a
 * panel (SHUFFLE), or in a table of 2**bits for every `table_rows` rows (GATHER). */
enum { AFFINE, SHUFFLE, GATHER };
typedef struct {
    const uint32_t *words; /* 32 / bits codes each, the first in the lowest bits */
    i64 outputs, columns, bits, kind, group_size;
    const void *scale; /* [panels][groups][16], float16 if `half` */
    i64 half;
    const uint8_t *zero_point; /* like scale; null for 2**(bits - 1) */
    const float *table;
    i64 table_rows;
} Codes;

typedef struct {
    const float *x;
    float *y;
    i64 rows;
    const float *bias;
    Codes codes;
} LinearJob;

typedef struct {
    const i64 *indices;
    float *y;
    i64 rows;
    Codes codes;
} LookupJob;

/* How inputs become 8-bit codes: the kinds of `PackedInput`. Only STATIC reads `scale`. */
enum { STATIC, DYNAMIC, TOKEN };
typedef struct {
    i64 kind, zero_point;
    const float *scale;
    const float *column_scale; /* [columns], by which a row is multiplied first; or null */
} Rounding;

/* A weight that meets 8-bit inputs. Its codes are AFFINE, or of 4 bits with one SHUFFLE table of
 * int8 levels. If a row has several groups, their size is a multiple of 16. */
typedef struct {
    const float *bias, *sums; /* sums: of each output's weights */
    Codes codes;
} Int8Weight;

typedef struct {
    const float *x;
    float *y;
    i64 rows;
    Rounding rounding;
    Int8Weight weight;
} Int8LinearJob;

/* `x` and `y` have the same layout, ROWS or PLANES. Around the image are zeros. A weight's columns
 * are ordered [channel][y][x] if it has several groups, and else [y][x][channel]. */
typedef struct {
    const float *x;
    float *y;
    i64 layout;
    Window window;
    Rounding rounding;
    Int8Weight weight;
} Int8ConvolutionJob;

/* Compressed sparse rows: output n has the entries from starts[n] up to starts[n + 1]. */
typedef struct {
    const float *x;
    float *y;
    i64 rows, outputs, columns;
    const i64 *starts;
    const uint16_t *indices;
    const float *values, *bias;
} SparseJob;

/* A status is 0, or any of these bits. */
enum { OUT_OF_MEMORY = 1, UNKNOWN_NAME = 2, NOT_A_NUMBER = 4 };

/* Does share `part` of `parts` of a job, and returns a status. */
typedef int Operation(const void *job, i64 part, i64 parts);
typedef struct {
    const char *name;
    Operation *run;
} NamedOperation;

int shrink_supports(const char *isa);
int shrink_run(const char *isa, const char *operation, const void *job, int threads);
