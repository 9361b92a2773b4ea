/* The inner loop of binary layers: the bits in which rows of inputs and of weights differ.
 * count_tile fills counts[row][output] for a tile of outputs, rounding `rows` up to COUNT_ROWS. */
#pragma once

/* A byte gains at most 8 a step, so it is emptied after this many. */
enum { BYTE_STEPS = 31 };

#if defined(ISA_VPOPCNTDQ) || defined(ISA_NEON)

/* With a popcount instruction: xor, count and add, on 4 rows by 4 vectors of accumulators. */
enum { COUNT_ROWS = 4 };

#if defined(ISA_NEON)
enum { SPAN = BYTE_STEPS };
INLINE Words count_some(Words v) { return count_bytes(v); }
INLINE Words count_total(Words v) { return sum_bytes(v); }
#else
enum { SPAN = 1 << 30 };
INLINE Words count_total(Words v) { return v; }
#ifdef EMULATE_VPOPCNTDQ /* for tests on CPUs without the instruction */
INLINE Words count_some(Words v) { return sum_bytes(count_bytes(v)); }
#else
INLINE Words count_some(Words v) { return (Words)_mm512_popcnt_epi32((__m512i)v); }
#endif
#endif

INLINE void count_block(const uint32_t *x, const uint32_t *const *weights, i64 steps, int vectors,
                        Floats (*counts)[VECTORS]) {
    for (i64 start = 0; start < steps; start += SPAN) {
        Words sums[COUNT_ROWS][VECTORS] = {0};
        for (i64 k = start, end = least(start + SPAN, steps); k < end; k++) {
            Words w[VECTORS];
            EACH(v, vectors) w[v] = load_words(weights[v] + k * PANEL);
            EACH(r, COUNT_ROWS) EACH(v, vectors) sums[r][v] += count_some(w[v] ^ x[r * steps + k]);
        }
        EACH(r, COUNT_ROWS) EACH(v, vectors) {
            Floats count = to_floats((Ints)count_total(sums[r][v]));
            counts[r][v] = start ? counts[r][v] + count : count;
        }
    }
}

static void count_tile(const uint32_t *x, i64 rows, const uint32_t *const *weights, i64 steps,
                       int vectors, Floats (*counts)[VECTORS]) {
    for (i64 r = 0; r < rows; r += COUNT_ROWS) {
        if (vectors > 2)
            count_block(x + r * steps, weights, steps, VECTORS, counts + r);
        else
            count_block(x + r * steps, weights, steps, 2, counts + r);
    }
}

#else

/* Without one, Harley-Seal: carry-save adders turn eight words into one that has to be counted
 * (Mula, Kurz and Lemire, "Faster Population Counts Using AVX2 Instructions"). */
enum { COUNT_ROWS = REGISTERS / 8, SPAN = 8 * BYTE_STEPS };

/* Adds two bits to each bit of `sum`, and returns the carries. */
INLINE Words add_bits(Words *sum, Words a, Words b) {
#if defined(ISA_AVX512)
    /* The carry comes from the new sum, so that neither instruction needs a copy of an operand. */
    *sum = (Words)_mm512_ternarylogic_epi32((__m512i)*sum, (__m512i)a, (__m512i)b, 0x96);
    return (Words)_mm512_ternarylogic_epi32((__m512i)a, (__m512i)b, (__m512i)*sum, 0xd4);
#else
    Words odd = a ^ b, carry = (a & b) | (odd & *sum);
    *sum ^= odd;
    return carry;
#endif
}

INLINE Words add_four_words(Words *ones, Words *twos, const uint32_t *x, const Words *w) {
    Words first = add_bits(ones, w[0] ^ x[0], w[1] ^ x[1]);
    return add_bits(twos, first, add_bits(ones, w[2] ^ x[2], w[3] ^ x[3]));
}

INLINE void count_span(const uint32_t *x, const uint32_t *weights, i64 steps, i64 k, i64 end,
                       Words *totals) {
    Words ones[COUNT_ROWS] = {0}, twos[COUNT_ROWS] = {0}, fours[COUNT_ROWS] = {0};
    Words eights[COUNT_ROWS] = {0}, rest[COUNT_ROWS];
    for (; k + 8 <= end; k += 8) {
        Words w[8];
        EACH(i, 8) w[i] = load_words(weights + (k + i) * PANEL);
        EACH(r, COUNT_ROWS) {
            Words first = add_four_words(&ones[r], &twos[r], x + r * steps + k, w);
            Words second = add_four_words(&ones[r], &twos[r], x + r * steps + k + 4, w + 4);
            eights[r] += count_bytes(add_bits(&fours[r], first, second));
        }
    }
    EACH(r, COUNT_ROWS) {
        rest[r] = (count_bytes(fours[r]) * 2 + count_bytes(twos[r])) * 2 + count_bytes(ones[r]);
    }
    for (; k < end; k++) {
        Words w = load_words(weights + k * PANEL);
        EACH(r, COUNT_ROWS) rest[r] += count_bytes(w ^ x[r * steps + k]);
    }
    EACH(r, COUNT_ROWS) totals[r] += sum_bytes(eights[r]) * 8 + sum_bytes(rest[r]);
}

static void count_tile(const uint32_t *x, i64 rows, const uint32_t *const *weights, i64 steps,
                       int vectors, Floats (*counts)[VECTORS]) {
    for (int v = 0; v < vectors; v++) {
        for (i64 row = 0; row < rows; row += COUNT_ROWS) {
            Words totals[COUNT_ROWS] = {0};
            for (i64 k = 0; k < steps; k += SPAN)
                count_span(x + row * steps, weights[v], steps, k, least(k + SPAN, steps), totals);
            EACH(r, COUNT_ROWS) counts[row + r][v] = to_floats((Ints)totals[r]);
        }
    }
}

#endif
