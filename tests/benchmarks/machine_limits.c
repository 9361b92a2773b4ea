/* The most that one core reads or multiplies, with the kernels' own vectors and instructions. */
#include <string.h>

#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define ISA_AVX512
#if defined(__AVX512VNNI__)
#define ISA_VNNI
#endif
#elif defined(__AVX2__)
#define ISA_AVX2
#elif defined(__aarch64__)
#define ISA_NEON
#if defined(__ARM_FEATURE_DOTPROD)
#define ISA_DOTPROD
#endif
#endif

#if defined(ISA_NEON)
#include <arm_neon.h>
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define TARGET
#include <immintrin.h>
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#endif

#include "jobs.h"
#include "vectors.h"

#include "int8_dots.h"

enum { SUMS = 12, STREAMS = 4 }; /* enough to hide the latency of a multiplier, and of memory */

/* Reads `bytes`, a multiple of 256, as several streams: one alone is slower on most CPUs. */
void read_memory(const uint32_t *words, i64 bytes) {
    Words sums[STREAMS] = {0};
    i64 count = bytes / sizeof(uint32_t) / STREAMS;
    for (i64 k = 0; k < count; k += LANES)
        EACH(i, STREAMS) sums[i] ^= load_words(words + i * count + k);
    EACH(i, STREAMS) OPAQUE(sums[i]);
}

/* Does `count` multiply-adds in registers, of which each `step` does `per_lane` in a lane. */
#define MULTIPLY(Vector, per_lane, step)                             \
    Vector sums[SUMS] = {0}, a = {0}, b = {0};                       \
    OPAQUE(b);                                                       \
    for (; count > 0; count -= SUMS * LANES * (per_lane)) {          \
        _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) {    \
            OPAQUE(a);                                               \
            sums[i] = (step);                                        \
            OPAQUE(sums[i]);                                         \
        }                                                            \
    }

void multiply_floats(i64 count) { MULTIPLY(Floats, 1, sums[i] + a * b); }

/* The fastest exact product of 8-bit inputs, and of 4-bit codes or of any bytes. */
void multiply_nibbles(i64 count) { MULTIPLY(Words, 4, dot_bytes(sums[i], a, b)); }
void multiply_bytes(i64 count) {
    MULTIPLY(Words, SHORT_SUMS ? 2 : 4, SHORT_SUMS ? dot_pairs(sums[i], a, b) : dot_bytes(sums[i], a, b));
}
