/* Vector types, and the few steps that each instruction set does in its own way. */
#pragma once

#if defined(ISA_AVX512)
#define LANES 16
#define REGISTERS 32
#elif defined(ISA_AVX2)
#define LANES 8
#define REGISTERS 16
#elif defined(ISA_NEON)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

/* Outputs are computed a tile at a time: four vectors, which is a whole number of panels. */
enum { VECTORS = 4, TILE = VECTORS * LANES };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
#ifdef __clang__
#define MIX __builtin_shufflevector
#else
#define MIX(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

/* Register tiles are arrays with constant bounds: inlined and unrolled, they become registers. */
#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 share(i64 count, i64 part, i64 parts) { return count * part / parts; }

/* Where the steps of `output` start in a [panels][steps][16] array. */
INLINE i64 panel_offset(i64 output, i64 steps) {
    return output / PANEL * steps * PANEL + output % PANEL;
}

/* The first output of a tile's vector. Vectors past the end repeat the first, and are dropped. */
INLINE i64 vector_output(i64 first, int vector, i64 outputs) {
    return first + vector * LANES < outputs ? first + vector * LANES : first;
}

INLINE Floats load(const float *from) {
    Floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE Words load_words(const uint32_t *from) {
    Words v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void store(float *to, Floats v) { memcpy(to, &v, sizeof v); }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats splat(float x) { return x - (Floats){0}; }

/* For each instruction set:
 *   lane_bits    a comparison's result, one bit a lane
 *   load_bytes, load_halves    uint8 as integers, and float16 as floats
 *   shuffle      table[index % 16]
 *   count_bytes  the set bits of each byte
 *   sum_bytes    the sum of each word's four bytes */
#if defined(ISA_AVX512)

typedef __m512 Table;
INLINE Table load_table(const float *table) { return _mm512_loadu_ps(table); }
INLINE Floats shuffle(Table table, Words index) {
    return _mm512_permutexvar_ps((__m512i)index, table);
}
INLINE unsigned lane_bits(Ints v) { return _mm512_movepi32_mask((__m512i)v); }
INLINE Ints load_bytes(const uint8_t *from) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from));
}
INLINE Floats load_halves(const uint16_t *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}
INLINE Words count_bytes(Words v) {
    __m512i counts = _mm512_set4_epi32(0x04030302, 0x03020201, 0x03020201, 0x02010100);
    return (Words)_mm512_shuffle_epi8(counts, (__m512i)(v & 0x0f0f0f0f)) +
           (Words)_mm512_shuffle_epi8(counts, (__m512i)(v >> 4 & 0x0f0f0f0f));
}
INLINE Words sum_bytes(Words v) {
    __m512i pairs = _mm512_maddubs_epi16((__m512i)v, _mm512_set1_epi8(1));
    return (Words)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

#elif defined(ISA_AVX2)

typedef struct {
    __m256 low, high;
} Table;
INLINE Table load_table(const float *table) {
    return (Table){_mm256_loadu_ps(table), _mm256_loadu_ps(table + 8)};
}
INLINE Floats shuffle(Table table, Words index) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.low, (__m256i)index),
                            _mm256_permutevar8x32_ps(table.high, (__m256i)index),
                            (__m256)(index << 28));
}
INLINE unsigned lane_bits(Ints v) { return _mm256_movemask_ps((__m256)v); }
INLINE Ints load_bytes(const uint8_t *from) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
}
INLINE Floats load_halves(const uint16_t *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}
INLINE Words count_bytes(Words v) {
    __m256i counts = _mm256_set_epi32(0x04030302, 0x03020201, 0x03020201, 0x02010100, 0x04030302,
                                      0x03020201, 0x03020201, 0x02010100);
    return (Words)_mm256_shuffle_epi8(counts, (__m256i)(v & 0x0f0f0f0f)) +
           (Words)_mm256_shuffle_epi8(counts, (__m256i)(v >> 4 & 0x0f0f0f0f));
}
INLINE Words sum_bytes(Words v) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)v, _mm256_set1_epi8(1));
    return (Words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

#elif defined(ISA_NEON)

typedef uint8x16x4_t Table;
INLINE Table load_table(const float *table) { return vld1q_u8_x4((const uint8_t *)table); }
INLINE Floats shuffle(Table table, Words index) {
    return (Floats)vqtbl4q_u8(table, (uint8x16_t)((index & 15) * 0x04040404 + 0x03020100));
}
INLINE unsigned lane_bits(Ints v) { return vaddvq_s32((int32x4_t)(v & (Ints){1, 2, 4, 8})); }
INLINE Ints load_bytes(const uint8_t *from) { return (Ints){from[0], from[1], from[2], from[3]}; }
INLINE Floats load_halves(const uint16_t *from) {
    return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE Words count_bytes(Words v) { return (Words)vcntq_u8((uint8x16_t)v); }
INLINE Words sum_bytes(Words v) { return (Words)vpaddlq_u16(vpaddlq_u8((uint8x16_t)v)); }

#else

typedef const float *Table;
INLINE Table load_table(const float *table) { return table; }
INLINE Floats shuffle(Table table, Words index) {
    index &= 15;
    return (Floats){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
INLINE unsigned lane_bits(Ints v) { return (v[0] & 1) | (v[1] & 2) | (v[2] & 4) | (v[3] & 8); }
INLINE Ints load_bytes(const uint8_t *from) { return (Ints){from[0], from[1], from[2], from[3]}; }
INLINE Floats load_halves(const uint16_t *from) {
    Words half = {from[0], from[1], from[2], from[3]}, size = half & 0x7fff;
    Words small = (Words)(size < 0x400), normal = (size << 13) + ((127u - 15) << 23);
    Words subnormal = (Words)(to_floats((Ints)size) * 0x1p-24f);
    return (Floats)((half & 0x8000) << 16 | (small & subnormal) | (~small & normal));
}
INLINE Words count_bytes(Words v) {
    v -= v >> 1 & 0x55555555;
    v = (v & 0x33333333) + (v >> 2 & 0x33333333);
    return (v + (v >> 4)) & 0x0f0f0f0f;
}
INLINE Words sum_bytes(Words v) {
    v = (v & 0x00ff00ff) + (v >> 8 & 0x00ff00ff);
    return (v & 0xffff) + (v >> 16);
}

#endif

INLINE Floats gather(const float *from, Ints index) {
#if defined(ISA_AVX512)
    return _mm512_i32gather_ps((__m512i)index, from, 4);
#elif defined(ISA_AVX2)
    return _mm256_i32gather_ps(from, (__m256i)index, 4);
#else
    return (Floats){from[index[0]], from[index[1]], from[index[2]], from[index[3]]};
#endif
}

/* The first `count` floats of a vector, where a row ends inside it. */
INLINE Floats load_some(const float *from, i64 count) {
    if (count >= LANES) return load(from);
#if defined(ISA_AVX512)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#else
    Floats v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
#endif
}

INLINE void store_some(float *to, Floats v, i64 count) {
    if (count >= LANES) {
        store(to, v);
        return;
    }
#if defined(ISA_AVX512)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
    memcpy(to, &v, count * sizeof(float));
#endif
}

INLINE Floats scale_at(const Codes *c, i64 at) {
    if (c->half) return load_halves((const uint16_t *)c->scale + at);
    return load((const float *)c->scale + at);
}

enum { AHEAD = 16 };  /* steps of codes to prefetch */
enum { INTO_L2 = 2 }; /* a locality of __builtin_prefetch */

/* One row reads each code once, so memory sets the pace, and it is fastest when read in order.
 * While a tile reads one step of each of its panels, this asks for as much of the next tile. */
INLINE void prefetch_next_tile(const void *array, i64 first, i64 steps, i64 step, i64 item_bytes) {
    enum { PANELS = TILE / PANEL };
    const char *next = (const char *)array + ((first + TILE) * steps + step * TILE) * item_bytes;
    EACH(i, PANELS) {
        if (i * PANEL * item_bytes % 64 == 0)
            __builtin_prefetch(next + i * PANEL * item_bytes, 0, INTO_L2);
    }
}

INLINE void prefetch_next_scales(const Codes *c, i64 first, i64 groups, i64 group) {
    if (c->half)
        prefetch_next_tile(c->scale, first, groups, group, sizeof(uint16_t));
    else
        prefetch_next_tile(c->scale, first, groups, group, sizeof(float));
}
