/* One row against 4-bit codes with AVX2, whose byte operations are far cheaper than turning each
 * code into a float. Each function returns 0, having written nothing, for what it does not serve. */
#pragma once

#define BYTES(v) ((__m256i)(v))
enum { NIBBLES = 0x0f0f0f0f };

/* These functions read one panel after the other, so all codes in order. */
INLINE void prefetch_codes(const uint32_t *words) { __builtin_prefetch(words + 4 * AHEAD * PANEL); }

/* 32 columns of x as `unit` times integers of 23 bits, each in three signed bytes. */
typedef struct {
    /* [word of codes][even or odd columns][digit], four columns each. Typed as floats, whose
     * broadcast is a plain load on every CPU. */
    float digits[4][2][4];
    float unit;
    uint32_t sum;
} Fixed;

/* 32 of these, times codes of up to 15, still fit int32. */
#define LARGEST_FIXED 4.4e6f

static int to_fixed(const float *x, Fixed *fixed) {
    Ints sizes = {0};
    EACH(i, 4) {
        sizes = (Ints)_mm256_max_epi32(BYTES(sizes), BYTES((Ints)load(x + 8 * i) & INT32_MAX));
    }
    int32_t top = 0; /* the bits of floats without sign sort as they do, with NaN last */
    EACH(i, 8) top = sizes[i] > top ? sizes[i] : top;
    float largest;
    memcpy(&largest, &top, sizeof top);
    if (top && !(largest > 1e-20f && largest < 1e20f)) return 0;
    float factor = top ? LARGEST_FIXED / largest : 0;
    Words sums = {0};
    EACH(i, 4) {
        Words whole = (Words)_mm256_cvtps_epi32(load(x + 8 * i) * factor);
        sums += whole;
        __m256i digits = _mm256_permutevar8x32_epi32(BYTES((whole + 0x808080) ^ 0x808080),
                                                     _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
        __m128i across = _mm_setr_epi32(0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703);
        digits = _mm256_shuffle_epi8(digits, _mm256_broadcastsi128_si256(across));
        memcpy(fixed->digits[i], &digits, sizeof digits);
    }
    fixed->unit = largest / LARGEST_FIXED;
    fixed->sum = 0;
    EACH(i, 8) fixed->sum += sums[i];
    return 1;
}

/* The exact sums of code times integer over 32 columns, for the two vectors of a panel. */
INLINE void fixed_sums(const uint32_t *words, const Fixed *x, Words *totals) {
    __m256i sums[2][3] = {0};
    EACH(k, 4) {
        prefetch_codes(words + k * PANEL);
        EACH(odd, 2) {
            __m256i codes[2];
            EACH(v, 2) codes[v] = BYTES(load_words(words + k * PANEL + v * 8) >> 4 * odd & NIBBLES);
            EACH(digit, 3) EACH(v, 2) {
                __m256i four = BYTES(_mm256_broadcast_ss(&x->digits[k][odd][digit]));
                sums[v][digit] =
                    _mm256_add_epi16(sums[v][digit], _mm256_maddubs_epi16(codes[v], four));
                /* Or the compiler adds in a tree, and runs out of registers. */
                if (k || odd) __asm__("" : "+x"(sums[v][digit]));
            }
        }
    }
    EACH(v, 2) {
        totals[v] = (Words)_mm256_madd_epi16(sums[v][0], _mm256_set1_epi16(1)) +
                    (Words)_mm256_madd_epi16(sums[v][1], _mm256_set1_epi16(256)) +
                    ((Words)_mm256_madd_epi16(sums[v][2], _mm256_set1_epi16(1)) << 16);
    }
}

static int affine_row(const LinearJob *job, const float *x, float *y, i64 first, i64 last) {
    const Codes c = job->codes;
    i64 blocks = c.columns / 32, groups = ceil_div(c.columns, c.group_size);
    if (c.columns % 32 || (groups > 1 && c.group_size % 32)) return 0;
    Fixed *fixed = malloc(blocks * sizeof(Fixed));
    int served = fixed != NULL;
    for (i64 b = 0; served && b < blocks; b++) served = to_fixed(x + 32 * b, fixed + b);
    for (i64 n = first, per_group = ceil_div(c.group_size, 32); served && n < last; n += PANEL) {
        const uint32_t *words = c.words + panel_offset(n, 4 * blocks);
        Floats totals[2] = {load(job->bias + n), load(job->bias + n + 8)};
        for (i64 b = 0, at = panel_offset(n, groups), left = per_group; b < blocks; b++) {
            Words sums[2];
            fixed_sums(words + 4 * b * PANEL, fixed + b, sums);
            EACH(v, 2) {
                Words zero = (Words){0} + 8;
                if (c.zero_point)
                    zero = (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(c.zero_point + at + v * 8));
                totals[v] += to_floats((Ints)(sums[v] - zero * fixed[b].sum)) * fixed[b].unit *
                             scale_at(&c, at + v * 8);
            }
            if (!--left) at += PANEL, left = per_group;
        }
        EACH(v, 2) {
            if (n + v * 8 < c.outputs) store_some(y + n + v * 8, totals[v], c.outputs - n - v * 8);
        }
    }
    free(fixed);
    return served;
}

/* Two byte shuffles look 32 levels up, if they fit 16 bits. Integers of 8 bits fit bfloat16, which
 * a shift or a mask turns into floats, faster than float16 is converted. */
enum { BFLOAT16, FLOAT16, NEITHER };

/* The low and the high bytes of a table's entries. Returns 0 unless `type` holds them exactly. */
INLINE int split_table(const float *table, int type, __m256i *planes) {
    __m128i halves[2], apart = _mm_setr_epi32(0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09);
    EACH(i, 2) {
        Floats levels = load(table + 8 * i), kept;
        if (type == FLOAT16) {
            halves[i] = _mm256_cvtps_ph(levels, _MM_FROUND_TO_NEAREST_INT);
            kept = _mm256_cvtph_ps(halves[i]);
        } else {
            __m256i tops = BYTES((Words)levels >> 16);
            __m128i upper = _mm256_extracti128_si256(tops, 1);
            halves[i] = _mm_packus_epi32(_mm256_castsi256_si128(tops), upper);
            kept = (Floats)((Words)tops << 16);
        }
        if (lane_bits(kept != levels)) return 0;
        halves[i] = _mm_shuffle_epi8(halves[i], apart);
    }
    planes[0] = _mm256_broadcastsi128_si256(_mm_unpacklo_epi64(halves[0], halves[1]));
    planes[1] = _mm256_broadcastsi128_si256(_mm_unpackhi_epi64(halves[0], halves[1]));
    return 1;
}

/* The first type that holds every table: all threads must take the same path. */
static int table_type(const Codes *c) {
    __m256i planes[2];
    i64 end = c->table_rows >= c->outputs ? 1 : c->outputs;
    for (int type = BFLOAT16; type < NEITHER; type++) {
        i64 n = 0;
        while (n < end && split_table(c->table + n, type, planes)) n += PANEL;
        if (n >= end) return type;
    }
    return NEITHER;
}

/* The levels of the even or the odd columns of eight words, four columns of an output together.
 * The first vector has outputs 0, 1, 4 and 5, and the second the others. */
INLINE void look_up_levels(const uint32_t *words, int odd, const __m256i *planes, __m256i *levels) {
    __m256i codes = BYTES(load_words(words) >> 4 * odd & NIBBLES);
    __m256i low = _mm256_shuffle_epi8(planes[0], codes), high = _mm256_shuffle_epi8(planes[1], codes);
    levels[0] = _mm256_unpacklo_epi8(low, high);
    levels[1] = _mm256_unpackhi_epi8(low, high);
}

/* The sums of a panel over `steps` words. A vector of floats is four columns of two outputs. */
INLINE void float16_sums(const uint32_t *words, i64 steps, const __m256i *planes, const float *x,
                         Floats *totals) {
    Floats sums[2][4] = {0};
    for (i64 k = 0; k < steps; k++) {
        prefetch_codes(words + k * PANEL);
        __m256i levels[2][2][2];
        EACH(odd, 2) EACH(v, 2) look_up_levels(words + k * PANEL + v * 8, odd, planes, levels[odd][v]);
        __asm__("" : "+m"(levels)); /* converting from memory saves two shuffles a vector */
        EACH(odd, 2) {
            Floats four = _mm256_broadcast_ps((const void *)(x + 8 * k + 4 * odd));
            EACH(v, 2) EACH(i, 4) sums[v][i] += load_halves((uint16_t *)levels[odd][v] + 8 * i) * four;
        }
    }
    EACH(v, 2) {
        Floats mixed = _mm256_hadd_ps(_mm256_hadd_ps(sums[v][0], sums[v][2]),
                                      _mm256_hadd_ps(sums[v][1], sums[v][3]));
        totals[v] = _mm256_permutevar8x32_ps(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    }
}

/* Likewise, but a vector of floats is two columns of four outputs. */
INLINE void bfloat16_sums(const uint32_t *words, i64 steps, const __m256i *planes, const float *x,
                          Floats *totals) {
    Floats sums[2][2] = {0};
    for (i64 k = 0; k < steps; k++) {
        prefetch_codes(words + k * PANEL);
        EACH(odd, 2) {
            const float *four = x + 8 * k + 4 * odd;
            Floats for_low = (Floats)_mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)four));
            Floats for_high = (Floats)_mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)(four + 2)));
            EACH(v, 2) {
                __m256i levels[2];
                look_up_levels(words + k * PANEL + v * 8, odd, planes, levels);
                EACH(i, 2) {
                    sums[v][i] += (Floats)((Words)levels[i] << 16) * for_low;
                    sums[v][i] += (Floats)((Words)levels[i] & 0xffff0000) * for_high;
                }
            }
        }
    }
    EACH(v, 2) totals[v] = _mm256_hadd_ps(sums[v][0], sums[v][1]);
}

INLINE void palette_panels(const LinearJob *job, const float *dealt, float *y, i64 first, i64 last,
                           int type) {
    const Codes *c = &job->codes;
    i64 steps = ceil_div(c->columns, 8), group_steps = ceil_div(c->group_size, 8);
    i64 groups = ceil_div(c->columns, c->group_size);
    for (i64 n = first; n < last; n += PANEL) {
        const uint32_t *words = c->words + panel_offset(n, steps);
        Floats totals[2] = {load(job->bias + n), load(job->bias + n + 8)};
        __m256i planes[2] = {0};
        split_table(c->table + n, type, planes);
        for (i64 k = 0, at = panel_offset(n, groups); k < steps; k += group_steps, at += PANEL) {
            Floats sums[2];
            i64 count = least(group_steps, steps - k);
            if (type == FLOAT16)
                float16_sums(words + k * PANEL, count, planes, dealt + 8 * k, sums);
            else
                bfloat16_sums(words + k * PANEL, count, planes, dealt + 8 * k, sums);
            EACH(v, 2) totals[v] += sums[v] * scale_at(c, at + v * 8);
        }
        EACH(v, 2) {
            if (n + v * 8 < c->outputs) store_some(y + n + v * 8, totals[v], c->outputs - n - v * 8);
        }
    }
}

static int palette_row(const LinearJob *job, const float *x, float *y, i64 first, i64 last) {
    const Codes *c = &job->codes;
    int type = table_type(c);
    if (type == NEITHER) return 0;
    /* The inputs of each word, in the order in which its levels come out. */
    float *dealt = malloc(ceil_div(c->columns, 8) * sizeof(Floats));
    if (!dealt) return 0;
    __m256i order = type == FLOAT16 ? _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7)
                                    : _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
    for (i64 k = 0; k < c->columns; k += 8)
        store(dealt + k, _mm256_permutevar8x32_ps(load_some(x + k, c->columns - k), order));
    if (type == FLOAT16)
        palette_panels(job, dealt, y, first, last, FLOAT16);
    else
        palette_panels(job, dealt, y, first, last, BFLOAT16);
    free(dealt);
    return 1;
}

static int row_by_bytes(const LinearJob *job, const float *x, float *y, i64 first, i64 last) {
    const Codes *c = &job->codes;
    if (c->bits != 4 || c->kind == GATHER) return 0;
    return (c->kind == AFFINE ? affine_row : palette_row)(job, x, y, first, last);
}
