/* Rounds float inputs to 8-bit codes, bit for bit as `apply_input` in activations.py does. */
#pragma once
#include <float.h>

typedef struct {
    float scale;
    int32_t zero_point;
} Grid;

/* Adding this leaves a small float's nearest integer, ties to even, in the sum's lowest bits. */
#define ROUNDER 0x1.8p23f

/* For each instruction set: `larger` and `smaller`, which may drop a NaN, and `store_low_bytes`. */
#if defined(ISA_AVX512)
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
#elif defined(ISA_AVX2)
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#else
INLINE Floats choose(Ints mask, Floats a, Floats b) {
    return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}
INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return choose(a < b, a, b); }
#endif

INLINE void store_low_bytes(uint8_t *to, Words v) {
#if defined(ISA_AVX2)
    __m256i low = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
    __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    _mm_storel_epi64((void *)to, both);
#else
    typedef uint8_t Bytes __attribute__((vector_size(LANES)));
    Bytes low = __builtin_convertvector(v, Bytes);
    memcpy(to, &low, LANES);
#endif
}

/* The inputs from `k` on, times their `factors` if there are any. Lanes past `count` are zero. */
INLINE Floats smoothed(const float *x, const float *factors, i64 k, i64 count) {
    Floats v = load_some(x + k, count - k);
    return factors ? v * load_some(factors + k, count - k) : v;
}

/* The least and the largest value of `rows` rows, with zero between them. */
static void find_range(const float *x, const float *factors, i64 rows, i64 columns, float *range) {
    Floats low = {0}, high = {0};
    for (i64 row = 0; row < rows; row++) {
        for (i64 k = 0; k < columns; k += LANES) {
            Floats v = smoothed(x + row * columns, factors, k, columns);
            low = smaller(v, low);
            high = larger(v, high);
        }
    }
    range[0] = range[1] = 0;
    for (int i = 0; i < LANES; i++) {
        range[0] = low[i] < range[0] ? low[i] : range[0];
        range[1] = high[i] > range[1] ? high[i] : range[1];
    }
}

/* The one grid of these rows. An infinite range makes its scale NaN, which `round_inputs` finds. */
static Grid find_grid(const Rounding *rounding, const float *x, i64 rows, i64 columns) {
    int32_t zero_point = rounding->zero_point;
    if (rounding->kind == STATIC) return (Grid){*rounding->scale, zero_point};
    float range[2], scale;
    find_range(x, rounding->column_scale, rows, columns, range);
    if (rounding->kind == TOKEN) {
        float above = range[1] * (float)(1.0 / (255 - zero_point));
        float below = zero_point ? range[0] * (float)(-1.0 / zero_point) : 0;
        scale = above > below ? above : below;
        if (scale < 0x1p-100f) scale = 0x1p-100f; /* MIN_TOKEN_SCALE */
    } else {
        scale = (range[1] - range[0]) / 255;
        if (scale < FLT_MIN) scale = 1;
        float steps = -range[0] / scale;
        zero_point = steps < 255 ? (int32_t)(steps + ROUNDER - ROUNDER) : 255;
    }
    return (Grid){scale <= FLT_MAX ? scale : __builtin_nanf(""), zero_point};
}

/* Writes `count` codes, and up to LANES - 1 more. Returns a status. */
static int round_inputs(const float *x, const float *factors, i64 count, Grid grid, uint8_t *codes) {
    Floats lowest = splat(-grid.zero_point), highest = splat(255 - grid.zero_point);
    Ints is_nan = {0};
    for (i64 k = 0; k < count; k += LANES) {
        Floats level = smoothed(x, factors, k, count) / grid.scale;
        is_nan |= level != level;
        level = smaller(larger(level, lowest), highest);
        store_low_bytes(codes + k, (Words)(level + ROUNDER) + grid.zero_point);
    }
    return lane_bits(is_nan) ? NOT_A_NUMBER : 0;
}
