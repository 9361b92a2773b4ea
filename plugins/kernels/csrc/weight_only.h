/* A linear layer and an embedding on packed codes, with float32 inputs and outputs. */
#pragma once

/* What decodes one vector of outputs. */
typedef struct {
    const uint32_t *words;
    i64 output, scales;
    Table table; /* SHUFFLE */
    Ints tables; /* GATHER: where each lane's table starts */
} Decoder;

#if defined(ISA_AVX512)
#define SHUFFLE_AFFINE 1 /* one shuffle is cheaper than extracting and converting four bits */
#else
#define SHUFFLE_AFFINE 0
#endif

INLINE Decoder decoder(const Codes *c, i64 output, int kind) {
    static const float centred[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    Ints tables = {0};
    for (int i = 0; kind == GATHER && i < LANES && output + i < c->outputs; i++)
        tables[i] = (uint32_t)(output + i) / (uint32_t)c->table_rows << c->bits;
    return (Decoder){
        c->words + panel_offset(output, ceil_div(c->columns, 32 / c->bits)), output,
        panel_offset(output, ceil_div(c->columns, c->group_size)),
        load_table(kind == SHUFFLE ? c->table + output / PANEL * 16 : centred), tables};
}

INLINE Floats group_scale(const Codes *c, const Decoder *d, i64 group) {
    return scale_at(c, d->scales + group * PANEL);
}

#if defined(ISA_AVX2)
#include "rows_avx2.h"
#endif

/* Affine levels are centred on 2**(bits - 1), which keeps sums small. This is what remains. */
INLINE Floats group_shift(const Codes *c, const Decoder *d, i64 group, int bits) {
    return to_floats(load_bytes(c->zero_point + d->scales + group * PANEL) - (1 << (bits - 1)));
}

/* The levels of the code that starts at bit `shift` of each word. */
INLINE Floats levels(const Codes *c, const Decoder *d, Words word, int shift, int bits, int kind) {
    if (kind == SHUFFLE || (SHUFFLE_AFFINE && kind == AFFINE && bits == 4))
        return shuffle(d->table, word >> shift);
    if (kind == AFFINE) {
        word ^= 0xffffffffu / ((1u << bits) - 1) << (bits - 1); /* each code's top bit */
        return to_floats((Ints)(word << (32 - bits - shift)) >> (32 - bits));
    }
    return gather(c->table, d->tables + (Ints)(word >> shift & ((1u << bits) - 1)));
}

/* Without a cheap shuffle, one row leaves 4-bit codes where they are in their half word: a mask
 * replaces two shifts, and x is divided by each place's value instead. */
INLINE int in_place(int bits, int kind) { return !SHUFFLE_AFFINE && kind == AFFINE && bits == 4; }

/* One row, straight from the codes: a group's scale and zero point apply once, to its sum.
 * x is padded to whole words, and no word straddles two groups. */
INLINE void row_tile(const LinearJob *job, const float *x, const float *x_sums, float *y, i64 first,
                     int bits, int kind) {
    const Codes c = job->codes;
    const int per_word = 32 / bits;
    Decoder d[VECTORS];
    Floats totals[VECTORS];
    EACH(v, VECTORS) {
        d[v] = decoder(&c, vector_output(first, v, c.outputs), kind);
        totals[v] = load(job->bias + d[v].output);
    }
    i64 steps = ceil_div(c.columns, per_word), group_steps = ceil_div(c.group_size, per_word);
    i64 groups = ceil_div(c.columns, c.group_size);
    for (i64 group = 0, k = 0; k < steps; group++) {
        Floats sums[VECTORS] = {0};
        prefetch_next_scales(&c, first, groups, group);
        for (i64 end = least(k + group_steps, steps); k < end; k++) {
            Words words[VECTORS];
            prefetch_next_tile(c.words, first, steps, k, sizeof(uint32_t));
            EACH(v, VECTORS) {
                words[v] = load_words(d[v].words + k * PANEL);
                if (v * LANES % PANEL == 0) __builtin_prefetch(d[v].words + (k + AHEAD) * PANEL);
            }
            EACH(j, per_word) EACH(v, VECTORS) {
                Floats level = in_place(bits, kind)
                                   ? to_floats((Ints)(words[v] >> j / 4 * 16 & 15u << j % 4 * 4))
                                   : levels(&c, &d[v], words[v], j * bits, bits, kind);
                sums[v] += level * x[k * per_word + j];
            }
        }
        EACH(v, VECTORS) {
            if (kind == AFFINE && c.zero_point)
                sums[v] -= group_shift(&c, &d[v], group, bits) * x_sums[group];
            if (in_place(bits, kind)) sums[v] -= 8 * x_sums[group];
            totals[v] += sums[v] * group_scale(&c, &d[v], group);
        }
    }
    EACH(v, VECTORS) {
        i64 n = first + v * LANES;
        if (n < c.outputs) store_some(y + n, totals[v], c.outputs - n);
    }
}

/* Affine codes have 4 or 8 bits: Python turns narrower ones into tables, or widens them. */
#define FOR_FORMAT(c, call, ...)                                                   \
    ((c)->kind == AFFINE && (c)->bits == 4 ? call(__VA_ARGS__, 4, AFFINE)          \
     : (c)->kind == AFFINE                 ? call(__VA_ARGS__, 8, AFFINE)          \
     : (c)->kind == GATHER                 ? call(__VA_ARGS__, (c)->bits, GATHER)  \
     : (c)->bits == 4                      ? call(__VA_ARGS__, 4, SHUFFLE)         \
                                           : call(__VA_ARGS__, (c)->bits, SHUFFLE))

static int few_rows(const LinearJob *job, i64 first, i64 last) {
    const Codes *c = &job->codes;
    i64 padded = c->columns + 32, groups = ceil_div(c->columns, c->group_size);
    float *x = calloc(padded + groups, sizeof(float));
    if (!x) return 1;
    float *x_sums = x + padded;
    for (i64 row = 0; row < job->rows; row++) {
#if defined(ISA_AVX2)
        if (row_by_bytes(job, job->x + row * c->columns, job->y + row * c->outputs, first, last))
            continue;
#endif
        memcpy(x, job->x + row * c->columns, c->columns * sizeof(float));
        for (i64 group = 0; c->kind == AFFINE && group < groups; group++) {
            i64 end = least((group + 1) * c->group_size, c->columns);
            Floats sums = {0};
            for (i64 k = group * c->group_size; k < end; k += LANES)
                sums += load_some(x + k, end - k);
            Four four = {0};
            EACH(i, LANES / 4) four += ((const Four *)&sums)[i];
            x_sums[group] = (four[0] + four[1]) + (four[2] + four[3]);
        }
        for (i64 k = 0; in_place(c->bits, c->kind) && k < c->columns; k += 4)
            *(Four *)(x + k) *= (Four){1, 0x1p-4f, 0x1p-8f, 0x1p-12f};
        for (i64 n = first; n < last; n += TILE)
            FOR_FORMAT(c, row_tile, job, x, x_sums, job->y + row * c->outputs, n);
    }
    free(x);
    return 0;
}

/* Many rows: a tile's weights are decoded DEPTH columns at a time, and multiplied in the cache
 * with up to HEIGHT rows, STRIP at a time. Rows of x are copied PITCH apart, which is no power of
 * two, so that they do not evict each other. */
enum { DEPTH = 256, PITCH = DEPTH + 16, HEIGHT = 384, STRIP = 6, WIDE = REGISTERS / 8 };

INLINE void decode_tile(const Codes *codes, i64 first, i64 start, i64 depth,
                        Floats (*weights)[VECTORS], int bits, int kind) {
    const Codes c = *codes;
    const int per_word = 32 / bits;
    for (int v = 0; v < VECTORS; v++) {
        Decoder d = decoder(&c, vector_output(first, v, c.outputs), kind);
        for (i64 k = start, group = start / c.group_size; k < start + depth; group++) {
            Floats scale = group_scale(&c, &d, group), shift = {0};
            if (kind == AFFINE && c.zero_point) shift = group_shift(&c, &d, group, bits);
            i64 end = least((group + 1) * c.group_size, start + depth);
            while (k < end) {
                int place = k & (per_word - 1);
                Words word = load_words(d.words + (k >> __builtin_ctz(per_word)) * PANEL);
                if (place == 0 && k + per_word <= end) {
                    EACH(j, per_word) {
                        Floats level = levels(&c, &d, word, j * bits, bits, kind);
                        weights[k - start + j][v] = (level - shift) * scale;
                    }
                    k += per_word;
                } else {
                    Floats level = levels(&c, &d, word, place * bits, bits, kind);
                    weights[k++ - start][v] = (level - shift) * scale;
                }
            }
        }
    }
}

/* y = (bias, or else y) + x * weights, for `rows` rows and `width` outputs. */
INLINE void multiply_strip(const float *x, const Floats *weights, i64 depth, const float *bias,
                           float *y, i64 outputs, i64 width, int rows) {
    Floats sums[STRIP][WIDE] = {0};
    EACH(r, rows) EACH(v, WIDE) __builtin_prefetch(y + r * outputs + v * LANES);
    _Pragma("GCC unroll 2") for (i64 k = 0; k < depth; k++) {
        EACH(r, rows) EACH(v, WIDE) sums[r][v] += weights[k * VECTORS + v] * x[r * PITCH + k];
    }
    EACH(r, rows) EACH(v, WIDE) {
        float *to = y + r * outputs + v * LANES;
        i64 count = width - v * LANES;
        if (count > 0)
            store_some(to, sums[r][v] + load_some(bias ? bias + v * LANES : to, count), count);
    }
}

static void multiply(const float *x, const Floats *weights, i64 depth, const float *bias, float *y,
                     i64 outputs, i64 width, i64 rows) {
    for (i64 r = 0; r < rows;) {
#define MULTIPLY(count)                                                                        \
    multiply_strip(x + r * PITCH, weights, depth, bias, y + r * outputs, outputs, width, count), \
        r += count
        if (rows - r >= STRIP)
            MULTIPLY(STRIP);
        else if (rows - r >= 4)
            MULTIPLY(4);
        else if (rows - r >= 2)
            MULTIPLY(2);
        else
            MULTIPLY(1);
#undef MULTIPLY
    }
}

static int many_rows(const LinearJob *job, i64 first, i64 last) {
    const Codes *c = &job->codes;
    i64 floats = DEPTH * TILE + least(HEIGHT, job->rows) * PITCH;
    Floats(*weights)[VECTORS] = aligned_alloc(64, floats * sizeof(float));
    if (!weights) return 1;
    float *x = (float *)(weights + DEPTH);
    for (i64 row = 0; row < job->rows; row += HEIGHT) {
        i64 rows = least(HEIGHT, job->rows - row);
        for (i64 k = 0; k < c->columns; k += DEPTH) {
            i64 depth = least(DEPTH, c->columns - k);
            for (i64 r = 0; r < rows; r++)
                memcpy(x + r * PITCH, job->x + (row + r) * c->columns + k, depth * sizeof(float));
            for (i64 n = first; n < last; n += TILE) {
                FOR_FORMAT(c, decode_tile, c, n, k, depth, weights);
                for (i64 m = n; m < least(n + TILE, last); m += WIDE * LANES)
                    multiply(x, *weights + (m - n) / LANES, depth, k ? NULL : job->bias + m,
                             job->y + row * c->outputs + m, c->outputs, last - m, rows);
            }
        }
    }
    free(weights);
    return 0;
}

static int linear(const void *arguments, i64 part, i64 parts) {
    const LinearJob *job = arguments;
    const Codes *c = &job->codes;
    i64 tiles = ceil_div(c->outputs, TILE), first = share(tiles, part, parts) * TILE;
    i64 last = least(share(tiles, part + 1, parts) * TILE, c->outputs);
    int whole_words = c->group_size >= c->columns || c->group_size % (32 / c->bits) == 0;
    if (first >= last) return 0;
    if (job->rows <= 2 && whole_words) return few_rows(job, first, last);
    return many_rows(job, first, last);
}

static int lookup(const void *arguments, i64 part, i64 parts) {
    const LookupJob *job = arguments;
    const Codes c = job->codes;
    int bits = c.bits, per_word = 32 / bits;
    for (i64 row = share(job->rows, part, parts); row < share(job->rows, part + 1, parts); row++) {
        i64 index = job->indices[row], lane = index % LANES;
        Decoder d = decoder(&c, index - lane, AFFINE);
        const float *table = c.kind == AFFINE    ? NULL
                             : c.kind == SHUFFLE ? c.table + index / PANEL * 16
                                                 : c.table + (index / c.table_rows << bits);
        for (i64 group = 0, k = 0; k < c.columns; group++) {
            float scale = group_scale(&c, &d, group)[lane];
            int zero = 1 << (bits - 1);
            if (c.zero_point) zero = c.zero_point[d.scales + group * PANEL + lane];
            for (i64 end = least(k + c.group_size, c.columns); k < end; k++) {
                uint32_t word = d.words[(k >> __builtin_ctz(per_word)) * PANEL + lane];
                int code = word >> (k & (per_word - 1)) * bits & ((1 << bits) - 1);
                job->y[row * c.columns + k] = (table ? table[code] : code - zero) * scale;
            }
        }
    }
    return 0;
}
