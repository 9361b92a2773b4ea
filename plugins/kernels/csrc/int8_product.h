/* Rows of 8-bit inputs times a weight of 4 or 8 bits.
 *
 * An input code c is multiplied as the signed byte c - 128. Products are summed as integers over
 * a *span* of columns, the weight's zero point included, so without error. Each span's sum is then
 * scaled and added in float32. The input's own zero point comes last, through the sum of each
 * output's weights; so the rounding error follows the input's range, and not its values. */
#pragma once
#include "blocks.h"
#include "int8_dots.h"
#include "int8_rounding.h"

/* The register tile for many rows: DOT_ROWS by DOT_VECTORS sums. */
#if defined(ISA_AVX512)
enum { DOT_ROWS = 8, DOT_VECTORS = 2 };
#elif defined(ISA_AVX2)
enum { DOT_ROWS = 6, DOT_VECTORS = 2 };
#else
enum { DOT_ROWS = REGISTERS / 8, DOT_VECTORS = 4 };
#endif
enum { BLOCK_ROWS = 48, LONGEST_SPAN = 1 << 16 }; /* 255 * 128 * 2**16 fits int32 */

/* Up to `capacity` rows of inputs, as the dot products read them, and what they share. */
typedef struct {
    const Int8Weight *weight;
    Codes codes_of; /* the weight's */
    i64 form, padded, words, groups, span, spans, spans_per_group, capacity, pitch;
    uint8_t *x;         /* [capacity][pitch] */
    uint32_t *sums;     /* [spans][capacity]: minus the sum of a span, times a shared zero point */
    Grid *grids;        /* [capacity] */
    uint8_t *codes;     /* the next row's codes in their plain order, with room to overshoot */
    uint8_t levels[16]; /* a table's, plus 128 */
    int32_t offset;     /* what the weight's bytes have lost on this instruction set */
} Rows;

/* Makes room for `rows` rows, or for those that fit about `bytes`. The caller frees `x`. */
static int allocate_rows(Rows *in, const Int8Weight *weight, i64 rows, i64 bytes) {
    const Codes *c = &weight->codes;
    *in = (Rows){weight, *c, dot_form(c->bits, c->kind), ceil_div(c->columns, 16) * 16};
    in->words = ceil_div(c->columns, 32 / c->bits);
    in->groups = ceil_div(c->columns, c->group_size);
    i64 longest = SHORT_SUMS && in->form == BYTES ? 32 : LONGEST_SPAN;
    if (c->group_size >= c->columns) {
        in->span = longest;
        in->spans_per_group = ceil_div(c->columns, longest);
    } else {
        i64 power_of_two = c->group_size & -c->group_size;
        in->span = c->group_size <= longest ? c->group_size : least(power_of_two, longest);
        in->spans_per_group = c->group_size / in->span;
    }
    in->spans = ceil_div(c->columns, in->span);
    in->offset = c->bits == 8 || c->kind == SHUFFLE ? WEIGHT_OFFSET : 0;
    for (int i = 0; c->kind == SHUFFLE && i < 16; i++)
        in->levels[i] = (int)c->table[i] + 128 - WEIGHT_OFFSET;

    /* An odd number of cache lines, so that rows do not evict each other. */
    in->pitch = (ceil_div(in->padded << in->form, 64) | 1) * 64;
    in->capacity = least(rows, ceil_div(bytes, in->pitch * BLOCK_ROWS) * BLOCK_ROWS);
    i64 per_row = in->pitch + in->spans * sizeof(uint32_t) + sizeof(Grid);
    in->x = aligned_alloc(64, ceil_div(in->capacity * per_row + in->padded + 32, 64) * 64);
    if (!in->x) return OUT_OF_MEMORY;
    in->sums = (uint32_t *)(in->x + in->capacity * in->pitch);
    in->grids = (Grid *)(in->sums + in->capacity * in->spans);
    in->codes = (uint8_t *)(in->grids + in->capacity);
    return 0;
}

#ifdef __clang__
#define REORDER(v, ...) __builtin_shufflevector(v, v, __VA_ARGS__)
#else
#define REORDER(v, ...) __builtin_shuffle(v, (Sixteen){__VA_ARGS__})
#endif

/* Puts 16 columns in the order in which `weight_step` takes them out of their words. */
INLINE void arrange_columns(const uint8_t *codes, uint8_t *to, i64 count, int bits, int form) {
    typedef int16_t Widened __attribute__((vector_size(32)));
    for (i64 k = 0; k < count; k += 16) {
        Sixteen v = *(const Sixteen *)(codes + k) ^ 128;
        if (bits == 4 && form == BYTES)
            v = REORDER(v, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
        else if (bits == 4)
            v = REORDER(v, 0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15);
        else if (form == PAIRS)
            v = REORDER(v, 0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
        if (form == BYTES) {
            *(Sixteen *)(to + k) = v;
        } else {
#if defined(TARGET)
            Widened wide = (Widened)_mm256_cvtepi8_epi16((__m128i)v);
#else
            typedef int8_t Signed __attribute__((vector_size(16)));
            Widened wide = __builtin_convertvector((Signed)v, Widened);
#endif
            memcpy(to + 2 * k, &wide, sizeof wide);
        }
    }
}

#define FOR_INT8_FORMAT(c, call, ...)                      \
    ((c)->bits == 8        ? call(__VA_ARGS__, 8, AFFINE)  \
     : (c)->kind == AFFINE ? call(__VA_ARGS__, 4, AFFINE)  \
                           : call(__VA_ARGS__, 4, SHUFFLE))

INLINE void arrange_row(const Rows *in, i64 row, int bits, int kind) {
    arrange_columns(in->codes, in->x + row * in->pitch, in->padded, bits, dot_form(bits, kind));
}

/* Makes `in->codes`, which were rounded on `grid`, the row with this number. */
static void add_row(Rows *in, i64 row, Grid grid) {
    const Codes *c = &in->weight->codes;
    memset(in->codes + c->columns, 128, 16);
    FOR_INT8_FORMAT(c, arrange_row, in, row);
    int32_t zero_point = (c->bits == 4 && c->kind == AFFINE ? 8 : 128) - in->offset;
    if (c->zero_point) zero_point = 1; /* each output then applies its own */
    /* Both 16-bit sums of a lane start from half of it. Each then holds 16 products with codes
     * less 4, and 16 with -4, which still fits: 16 * (11 + 4) * 128 < 2**15. */
    int is_halved = SHORT_SUMS && in->form == BYTES && !c->zero_point;
    for (i64 span = 0, k = 0; span < in->spans; span++, k += in->span) {
        i64 count = least(in->span, in->padded - k);
        int32_t sum = (128 * count - sum_codes(in->codes + k, count)) * zero_point;
        in->sums[span * in->capacity + row] = is_halved ? (uint16_t)(sum / 2) * 0x10001u : sum;
    }
    in->grids[row] = grid;
}

/* The weights for one of the steps that a vector of words holds. */
INLINE Words weight_step(const Rows *in, Words word, int step, int bits, int kind) {
    int form = dot_form(bits, kind);
    if (bits == 4) word = word >> 4 * (step >> form) & 0x0f0f0f0f;
    if (kind == SHUFFLE) word = look_up(in->levels, word);
    if (bits == 8) word ^= WEIGHT_OFFSET * 0x01010101u;
    if (form == BYTES) return word;
    return (Words)(step % 2 ? (Halves)word >> 8 : (Halves)word & 255);
}

/* Hides a value from the compiler, which would else keep more forms of it than it has registers. */
#define OPAQUE(value) __asm__("" : "+r"(value))
#define RELOAD() __asm__ volatile("" ::: "memory")

/* The zero points of one group of a vector of outputs, if they have their own. */
INLINE Words own_zero_points(const Rows *in, i64 at) {
    return (Words)(load_bytes(in->codes_of.zero_point + at) - in->offset);
}

/* Where a tile reads its next word of codes, and the inputs that meet it. */
typedef struct {
    const uint32_t *words, *next_tile;
    i64 offsets[VECTORS]; /* from `words` to each vector's */
    const uint32_t *x[2]; /* the first and the second half of the rows: this needs fewest registers */
    i64 pitch;
} Cursor;

/* Adds the products of one word of each output to `sums`, and moves on. */
INLINE void dot_word(const Rows *in, Cursor *at, Words (*sums)[VECTORS], int rows, int vectors,
                     int bits, int kind) {
    const int form = dot_form(bits, kind), steps = 8 / bits << form, half = (rows + 1) / 2;
    EACH(v, vectors) {
        if (v * LANES % PANEL) continue;
        __builtin_prefetch(at->words + at->offsets[v] + AHEAD * PANEL);
        if (rows <= 2) __builtin_prefetch(at->next_tile + v * LANES, 0, INTO_L2);
    }
    EACH(step, steps) {
        Words weights[VECTORS];
        if (rows > 1) RELOAD();
        EACH(v, vectors) {
            weights[v] = weight_step(in, load_words(at->words + at->offsets[v]), step, bits, kind);
        }
        EACH(r, rows) {
            Words four = (Words){0} + (at->x[r / half] + r % half * at->pitch)[step];
            EACH(v, vectors) {
                sums[r][v] = form == BYTES ? dot_bytes(sums[r][v], weights[v], four)
                                           : dot_pairs(sums[r][v], weights[v], four);
                IN_ORDER(sums[r][v]);
            }
        }
    }
    EACH(i, rows / half) {
        at->x[i] += steps;
        OPAQUE(at->x[i]);
    }
    at->words += PANEL;
    at->next_tile += TILE;
    OPAQUE(at->words);
}

/* totals[r][v] = the scaled sums of `rows` rows from `row` on, for outputs from `first` on. */
INLINE void dot_tile(const Rows *in, i64 row, i64 first, Floats *totals, int rows, int vectors,
                     int has_zero_points, int bits, int kind) {
    const Codes *c = &in->codes_of;
    const int per_word = 32 / bits, is_short = SHORT_SUMS && dot_form(bits, kind) == BYTES;
    Cursor cursor = {c->words + panel_offset(first, in->words), .pitch = in->pitch / 4};
    cursor.next_tile = cursor.words + TILE * in->words;
    EACH(i, 2) cursor.x[i] = (const uint32_t *)in->x + (row + i * (rows / 2)) * cursor.pitch;
    const uint32_t *x_sums = in->sums + row;
    i64 group = 0, at = panel_offset(first, in->groups), scale_offsets[VECTORS];
    EACH(v, vectors) {
        /* A panel past the end repeats the first, and is dropped. */
        i64 panel = v * LANES / PANEL, lane = v * LANES % PANEL;
        if (first + panel * PANEL >= c->outputs) panel = 0;
        cursor.offsets[v] = panel * in->words * PANEL + lane;
        scale_offsets[v] = panel * in->groups * PANEL + lane;
        EACH(r, rows) totals[r * VECTORS + v] = (Floats){0};
    }
    for (i64 words_left = in->words, spans_left = in->spans_per_group; words_left > 0;) {
        Words sums[DOT_ROWS][VECTORS];
        if (is_short && has_zero_points) {
            EACH(r, rows) EACH(v, vectors) sums[r][v] = (Words){0};
        } else if (has_zero_points) {
            EACH(v, vectors) {
                Words zero_points = own_zero_points(in, at + scale_offsets[v]);
                EACH(r, rows) sums[r][v] = zero_points * x_sums[r];
            }
        } else {
            EACH(r, rows) EACH(v, vectors) sums[r][v] = (Words){0} + x_sums[r];
        }

        i64 count = least(in->span / per_word, words_left);
        words_left -= count;
        const uint32_t *end = cursor.words + count * PANEL;
        OPAQUE(end); /* if gcc knows that the loop runs, it keeps each sum in two registers */
        while (cursor.words != end) dot_word(in, &cursor, sums, rows, vectors, bits, kind);

        RELOAD();
        EACH(v, vectors) {
            Floats scale = scale_at(c, at + scale_offsets[v]);
            Words zero_points = {0};
            if (is_short && has_zero_points) zero_points = own_zero_points(in, at + scale_offsets[v]);
            EACH(r, rows) {
                Words sum = is_short ? finish_bytes(sums[r][v]) : sums[r][v];
                if (is_short && has_zero_points) sum = add_product(sum, zero_points, x_sums[r]);
                totals[r * VECTORS + v] += to_floats((Ints)sum) * scale;
            }
            if (rows > 1) RELOAD();
        }
        x_sums += in->capacity;
        if (!--spans_left) {
            if (rows <= 2) prefetch_next_scales(c, first, in->groups, group++);
            at += PANEL;
            spans_left = in->spans_per_group;
        }
    }
}

/* Short spans end so often that a test for zero points there is worth another copy of the tile. */
INLINE void dot_any_tile(const Rows *in, i64 row, i64 first, Floats *totals, int rows, int vectors,
                         int bits, int kind) {
    int has_zero_points = kind == AFFINE && in->codes_of.zero_point;
    if (SHORT_SUMS && dot_form(bits, kind) == BYTES && !has_zero_points)
        dot_tile(in, row, first, totals, rows, vectors, 0, bits, kind);
    else
        dot_tile(in, row, first, totals, rows, vectors, has_zero_points, bits, kind);
}

/* One function for each shape of tile, so that each has all registers to itself. */
#define DOT_TILE(name, rows, vectors)                                                            \
    static __attribute__((noinline)) void name(const Rows *in, i64 row, i64 first, Floats *to) { \
        FOR_INT8_FORMAT(&in->codes_of, dot_any_tile, in, row, first, to, rows, vectors);         \
    }
DOT_TILE(dot_many_rows, DOT_ROWS, DOT_VECTORS)
DOT_TILE(dot_two_rows, 2, VECTORS)
DOT_TILE(dot_one_row, 1, VECTORS)

/* Fills a block with the layer's outputs from `first` on, for `rows` rows from `row` on. */
static void dot_block(const Rows *in, i64 row, i64 rows, i64 first, Block block) {
    const Int8Weight *weight = in->weight;
    int vectors = tile_vectors(first, weight->codes.outputs);
    i64 r = rows - rows % DOT_ROWS;
    for (int v = 0; v < vectors; v += DOT_VECTORS)
        for (i64 strip = 0; strip < r; strip += DOT_ROWS)
            dot_many_rows(in, row + strip, first + v * LANES, &block[strip][v]);
    for (; r + 2 <= rows; r += 2) dot_two_rows(in, row + r, first, block[r]);
    if (r < rows) dot_one_row(in, row + r, first, block[r]);

    for (int v = 0; v < vectors; v++) {
        Floats sums = load(weight->sums + first + v * LANES);
        Floats bias = load(weight->bias + first + v * LANES);
        for (r = 0; r < rows; r++) {
            Grid grid = in->grids[row + r];
            block[r][v] = (block[r][v] + sums * (float)(128 - grid.zero_point)) * grid.scale + bias;
        }
    }
}
