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

/* The low and the high bytes of a table's entries as float16, if that is what they are. */
INLINE int split_table(const float *table, __m256i *planes) {
    __m128i halves[2], apart = _mm_setr_epi32(0x06040200, 0x0e0c0a08, 0x07050301, 0x0f0d0b09);
    EACH(i, 2) {
        halves[i] = _mm256_cvtps_ph(load(table + 8 * i), _MM_FROUND_TO_NEAREST_INT);
        if (lane_bits((Floats)_mm256_cvtph_ps(halves[i]) != load(table + 8 * i))) return 0;
        halves[i] = _mm_shuffle_epi8(halves[i], apart);
    }
    planes[0] = _mm256_broadcastsi128_si256(_mm_unpacklo_epi64(halves[0], halves[1]));
    planes[1] = _mm256_broadcastsi128_si256(_mm_unpackhi_epi64(halves[0], halves[1]));
    return 1;
}

/* Two byte shuffles look 32 levels up, as float16. */
typedef uint16_t Levels[2][2][32] __attribute__((aligned(32))); /* [odd][vector] of one step */

INLINE void look_up_step(const uint32_t *words, const __m256i *planes, Levels levels) {
    prefetch_codes(words);
    EACH(odd, 2) EACH(v, 2) {
        __m256i codes = BYTES(load_words(words + v * 8) >> 4 * odd & NIBBLES);
        __m256i low = _mm256_shuffle_epi8(planes[0], codes);
        __m256i high = _mm256_shuffle_epi8(planes[1], codes);
        _mm256_store_si256((void *)levels[odd][v], _mm256_unpacklo_epi8(low, high));
        _mm256_store_si256((void *)(levels[odd][v] + 16), _mm256_unpackhi_epi8(low, high));
    }
}

/* The sums of a panel over `steps` words. A vector of levels is four columns of two outputs. */
INLINE void palette_sums(const uint32_t *words, i64 steps, const __m256i *planes, const float *x,
                         Floats *totals) {
    Floats sums[2][4] = {0};
    for (i64 k = 0; k < steps; k++) {
        Levels levels;
        look_up_step(words + k * PANEL, planes, levels);
        __asm__("" : "+m"(levels)); /* converting from memory saves two shuffles a vector */
        EACH(odd, 2) {
            Floats four = _mm256_broadcast_ps((const void *)(x + 8 * k + 4 * odd));
            EACH(v, 2) EACH(i, 4) sums[v][i] += load_halves(levels[odd][v] + 8 * i) * four;
        }
    }
    EACH(v, 2) {
        Floats mixed = _mm256_hadd_ps(_mm256_hadd_ps(sums[v][0], sums[v][2]),
                                      _mm256_hadd_ps(sums[v][1], sums[v][3]));
        totals[v] = _mm256_permutevar8x32_ps(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    }
}

static int palette_row(const LinearJob *job, const float *x, float *y, i64 first, i64 last) {
    const Codes *c = &job->codes;
    __m256i planes[2] = {0};
    int has_one_table = c->table_rows >= c->outputs;
    /* All tables are checked, because each thread must take the same path. */
    for (i64 n = 0; n < (has_one_table ? 1 : c->outputs); n += PANEL)
        if (!split_table(c->table + n, planes)) return 0;
    i64 steps = ceil_div(c->columns, 8), group_steps = ceil_div(c->group_size, 8);
    i64 groups = ceil_div(c->columns, c->group_size);
    float *dealt = calloc(8 * steps, sizeof(float)); /* each word's even columns, then its odd */
    if (!dealt) return 0;
    for (i64 k = 0; k < c->columns; k += 8) {
        __m256i order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
        store(dealt + k, _mm256_permutevar8x32_ps(load_some(x + k, c->columns - k), order));
    }
    for (i64 n = first; n < last; n += PANEL) {
        const uint32_t *words = c->words + panel_offset(n, steps);
        Floats totals[2] = {load(job->bias + n), load(job->bias + n + 8)};
        if (!has_one_table) split_table(c->table + n, planes);
        for (i64 k = 0, at = panel_offset(n, groups); k < steps; k += group_steps, at += PANEL) {
            Floats sums[2];
            palette_sums(words + k * PANEL, least(group_steps, steps - k), planes, dealt + 8 * k, sums);
            EACH(v, 2) totals[v] += sums[v] * scale_at(c, at + v * 8);
        }
        EACH(v, 2) {
            if (n + v * 8 < c->outputs) store_some(y + n + v * 8, totals[v], c->outputs - n - v * 8);
        }
    }
    free(dealt);
    return 1;
}

static int row_by_bytes(const LinearJob *job, const float *x, float *y, i64 first, i64 last) {
    const Codes *c = &job->codes;
    if (c->bits != 4 || c->kind == GATHER) return 0;
    return (c->kind == AFFINE ? affine_row : palette_row)(job, x, y, first, last);
}
