/* Stands in for the compiler's header, so that the AVX-512 sources run on a CPU with only AVX2.
 * Each intrinsic that they use is a loop over lanes, after Intel's description of it. This tests
 * the sources' logic and their tiles of 16 lanes, but not the instructions that a compiler picks. */
#include_next <immintrin.h>
#include <stdint.h>

#if defined(ISA_AVX512)
#undef TARGET
#define TARGET "avx2,fma,f16c"
#define __asm__(...) /* these only steer the compiler, and no register holds 64 bytes */

typedef union {
    __m512i whole;
    __m512 floats;
    __m256i half;
    __m128i quarter;
    uint8_t u8[64];
    int8_t i8[64];
    uint16_t u16[32];
    int16_t i16[32];
    uint32_t u32[16];
    int32_t i32[16];
    float f32[16];
} Lanes;

/* The vector whose lane `i` of this type is `value`, in which `a`, `b` and `c` are the operands. */
#define BY_LANE(result, type, value, ...)                                       \
    ({                                                                          \
        Lanes operands[3] = {__VA_ARGS__}, out;                                 \
        const Lanes *a = operands, *b = operands + 1, *c = operands + 2;        \
        for (int i = 0; i < 64 / sizeof out.type[0]; i++) out.type[i] = (value); \
        out.result;                                                             \
    })
#define INTEGERS(...) BY_LANE(whole, __VA_ARGS__)
#define FLOATS(...) BY_LANE(floats, f32, __VA_ARGS__)

#define BYTE_PRODUCT(u, s, i) ((u)->u8[i] * (s)->i8[i])
#define BYTE_PAIR(u, s, i) (BYTE_PRODUCT(u, s, 2 * (i)) + BYTE_PRODUCT(u, s, 2 * (i) + 1))
#define SHORT_PRODUCT(i) (uint32_t)(a->i16[i] * b->i16[i])
static inline int saturated(int sum) { return sum < -32768 ? -32768 : sum > 32767 ? 32767 : sum; }

#define _mm512_maddubs_epi16(u, s) INTEGERS(i16, saturated(BYTE_PAIR(a, b, i)), {u}, {s})
#define _mm512_madd_epi16(x, y) INTEGERS(u32, SHORT_PRODUCT(2 * i) + SHORT_PRODUCT(2 * i + 1), {x}, {y})
#define _mm512_dpbusd_epi32(sums, u, s) \
    INTEGERS(u32, a->u32[i] + BYTE_PAIR(b, c, 2 * i) + BYTE_PAIR(b, c, 2 * i + 1), {sums}, {u}, {s})

#define _mm512_set1_epi8(x) INTEGERS(u8, x)
#define _mm512_set1_epi16(x) INTEGERS(u16, x)
#define _mm512_set1_epi32(x) INTEGERS(u32, x)
#define _mm512_set4_epi32(w, z, y, x) INTEGERS(u32, a->u32[i % 4], {.u32 = {x, y, z, w}})
#define _mm512_broadcast_i32x4(x) INTEGERS(u32, a->u32[i % 4], {.quarter = x})
#define _mm512_cvtepu8_epi32(x) INTEGERS(u32, a->u8[i], {.quarter = x})
#define _mm512_cvtph_ps(x) FLOATS(_cvtsh_ss(a->u16[i]), {.half = x})

#define _mm512_shuffle_epi8(table, index) \
    INTEGERS(u8, b->i8[i] < 0 ? 0 : a->u8[i / 16 * 16 + b->u8[i] % 16], {table}, {index})
#define _mm512_permutexvar_ps(index, table) FLOATS(b->f32[a->u32[i] % 16], {index}, {.floats = table})
#define _mm512_max_ps(x, y) \
    FLOATS(a->f32[i] > b->f32[i] ? a->f32[i] : b->f32[i], {.floats = x}, {.floats = y})
#define _mm512_min_ps(x, y) \
    FLOATS(a->f32[i] < b->f32[i] ? a->f32[i] : b->f32[i], {.floats = x}, {.floats = y})

#define _mm512_loadu_ps(from) FLOATS((from)[i])
#define _mm512_maskz_loadu_ps(mask, from) FLOATS((mask) >> i & 1 ? (from)[i] : 0)
#undef _mm512_i32gather_ps /* gcc has these two as macros */
#undef _mm512_ternarylogic_epi32
#define _mm512_i32gather_ps(index, from, four) FLOATS((from)[a->i32[i]], {index})
#define _mm512_mask_storeu_ps(to, mask, x) FLOATS((mask) >> i & 1 ? (to)[i] = a->f32[i] : 0, {.floats = x})
#define _mm512_movepi32_mask(x)                                           \
    ({                                                                    \
        Lanes signs = {x};                                                \
        unsigned mask = 0;                                                \
        for (int i = 0; i < 16; i++) mask |= signs.u32[i] >> 31 << i;     \
        mask;                                                             \
    })

/* Bit 4x + 2y + z of `table` is the result for the bits x, y and z. */
static inline uint32_t by_table(uint32_t x, uint32_t y, uint32_t z, int table) {
    uint32_t result = 0;
    for (int row = 0; row < 8; row++) {
        if (table >> row & 1) result |= (row & 4 ? x : ~x) & (row & 2 ? y : ~y) & (row & 1 ? z : ~z);
    }
    return result;
}
#define _mm512_ternarylogic_epi32(x, y, z, table) \
    INTEGERS(u32, by_table(a->u32[i], b->u32[i], c->u32[i], table), {x}, {y}, {z})
#define _mm512_popcnt_epi32(x) INTEGERS(u32, __builtin_popcount(a->u32[i]), {x})
#endif
