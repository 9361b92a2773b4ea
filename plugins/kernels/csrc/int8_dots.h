/* Exact dot products of unsigned weight bytes and signed input bytes, on each instruction set.
 *
 * A lane of `weights` holds four columns of one output, and every lane meets the same inputs.
 * There are two forms:
 *   BYTES  one step takes all four columns. Without VNNI, x86 sums these in 16 bits, which only
 *          holds 32 columns of 4-bit codes: 32 / 2 * 15 * 128 < 2**15.
 *   PAIRS  both sides are widened to 16 bits, and a step takes two columns. Nothing can saturate.
 *
 * For each instruction set:
 *   dot_bytes, dot_pairs   `sums` plus one step
 *   finish_bytes           the sums of dot_bytes as int32
 *   look_up                levels[code] for each byte
 *   sum_codes              the sum of `count` bytes, a multiple of 16 */
#pragma once

enum { BYTES, PAIRS };
typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
typedef uint8_t Sixteen __attribute__((vector_size(16), aligned(1), may_alias));

#if defined(ISA_VNNI) || defined(ISA_NEON)
enum { SHORT_SUMS = 0 };
INLINE int dot_form(int bits, int kind) { return BYTES; }
#else
enum { SHORT_SUMS = 1 };
INLINE int dot_form(int bits, int kind) { return bits == 4 && kind == AFFINE ? BYTES : PAIRS; }
#endif

/* Keeps a sum in its register. Or the compiler adds in a tree, and runs out of them. */
#if defined(TARGET)
#define IN_ORDER(sums) __asm__("" : "+v"(sums))
#else
#define IN_ORDER(sums)
#endif

#if defined(ISA_AVX512)

INLINE Words dot_bytes(Words sums, Words weights, Words x) {
#if defined(ISA_VNNI)
    return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#else
    return (Words)((Halves)sums + (Halves)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x));
#endif
}
INLINE Words finish_bytes(Words sums) {
    return SHORT_SUMS ? (Words)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)) : sums;
}
INLINE Words dot_pairs(Words sums, Words weights, Words x) {
    return sums + (Words)_mm512_madd_epi16((__m512i)weights, (__m512i)x);
}
INLINE Words look_up(const uint8_t *levels, Words codes) {
    __m512i table = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)levels));
    return (Words)_mm512_shuffle_epi8(table, (__m512i)codes);
}

#elif defined(ISA_AVX2)

INLINE Words dot_bytes(Words sums, Words weights, Words x) {
    return (Words)((Halves)sums + (Halves)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
}
INLINE Words finish_bytes(Words sums) {
    return (Words)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}
INLINE Words dot_pairs(Words sums, Words weights, Words x) {
    return sums + (Words)_mm256_madd_epi16((__m256i)weights, (__m256i)x);
}
INLINE Words look_up(const uint8_t *levels, Words codes) {
    __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)levels));
    return (Words)_mm256_shuffle_epi8(table, (__m256i)codes);
}

#elif defined(ISA_NEON)

INLINE Words dot_bytes(Words sums, Words weights, Words x) {
#if defined(ISA_DOTPROD) /* in assembly, as compilers differ in how a function may ask for it */
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
            : "+w"(sums)
            : "w"(weights), "w"(x));
    return sums;
#else
    int8x16_t a = (int8x16_t)weights, b = (int8x16_t)x;
    int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)));
    return sums + (Words)vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(a, b)));
#endif
}
INLINE Words finish_bytes(Words sums) { return sums; }
INLINE Words dot_pairs(Words sums, Words weights, Words x) { __builtin_trap(); }
INLINE Words look_up(const uint8_t *levels, Words codes) {
    return (Words)vqtbl1q_u8(vld1q_u8(levels), (uint8x16_t)codes);
}

#else

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
INLINE Words dot_bytes(Words sums, Words weights, Words x) {
    Halves even = (Halves)((Shorts)((Halves)x << 8) >> 8), odd = (Halves)((Shorts)x >> 8);
    return (Words)((Halves)sums + ((Halves)weights & 255) * even + ((Halves)weights >> 8) * odd);
}
INLINE Words finish_bytes(Words sums) {
    return (Words)(((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16));
}
INLINE Words dot_pairs(Words sums, Words weights, Words x) {
    return sums + finish_bytes((Words)((Halves)weights * (Halves)x)); /* a product fits int16 */
}
INLINE Words look_up(const uint8_t *levels, Words codes) {
    Sixteen bytes = (Sixteen)codes;
    for (int i = 0; i < 16; i++) bytes[i] = levels[bytes[i]];
    return (Words)bytes;
}

#endif

/* sums + small * other, for `small` in 0 to 15 and an `other` that fits int16. */
INLINE Words add_product(Words sums, Words small, uint32_t other) {
#if defined(TARGET)
    return dot_pairs(sums, small, (Words){0} + other);
#else
    return sums + small * other;
#endif
}

/* NEON multiplies signed bytes only. There, weights of 8 bits and their zero points lose this. */
#if defined(ISA_NEON)
enum { WEIGHT_OFFSET = 128 };
#else
enum { WEIGHT_OFFSET = 0 };
#endif

INLINE int32_t sum_codes(const uint8_t *codes, i64 count) {
#if defined(TARGET)
    __m128i sums = _mm_setzero_si128();
    for (i64 k = 0; k < count; k += 16)
        sums += _mm_sad_epu8(_mm_loadu_si128((const void *)(codes + k)), _mm_setzero_si128());
    return sums[0] + sums[1];
#else
    Words sums = {0};
    for (i64 k = 0; k < count; k += 16) sums += sum_bytes((Words) * (const Sixteen *)(codes + k));
    return sums[0] + sums[1] + sums[2] + sums[3];
#endif
}
