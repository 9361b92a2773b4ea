/* The inner loop of binary layers: the bits in which rows of inputs and of weights differ.
 * count_tile fills counts[row][output] for a tile of outputs, rounding `rows` up to COUNT_ROWS. */
#pragma once

/* A byte gains at most 8 a step, so it is emptied after this many. */
enum { BYTE_STEPS = 31 };

#if defined(ISA_VPOPCNTDQ) || defined(ISA_NEON)

/* With a popcount instruction: xor, count and add, on 4 rows by 4 vectors of accumulators. */
enum { COUNT_ROWS = 4 };
#define prepare_rows(x, rows, steps)

#if defined(ISA_NEON)
enum { SPAN = BYTE_STEPS };
INLINE Words count_some(Words v) { return count_bytes(v); }
INLINE Words count_total(Words v) { return sum_bytes(v); }
#else
enum { SPAN = 1 << 30 };
INLINE Words count_total(Words v) { return v; }
INLINE Words count_some(Words v) { return (Words)_mm512_popcnt_epi32((__m512i)v); }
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

/* An adder's first step is the XOR of its two words. For inputs that is done once, here, and for
 * weights once for all rows: in each run of eight, every second word becomes its pair's XOR. */
static void prepare_rows(uint32_t *x, i64 rows, i64 steps) {
    for (i64 r = 0; r < rows; r++, x += steps) {
        for (i64 k = 0; k < steps / 8 * 8; k += 2) x[k + 1] ^= x[k];
    }
}

/* add_eight adds eight words of w ^ x to the counters, and returns the carries worth eight. */
#if defined(ISA_AVX512)

#define LOGIC(a, b, c, table) \
    (Words) _mm512_ternarylogic_epi32((__m512i)(a), (__m512i)(b), (__m512i)(c), table)
enum { PARITY = 0x96, CARRY = 0xd4 }; /* CARRY: of two of an adder's inputs and its sum */

INLINE Words add_pair(Words *sum, const uint32_t *x, const Words *w) {
    Words before = *sum;
    *sum = LOGIC(before, w[1], _mm512_set1_epi32(x[1]), PARITY);
    return LOGIC(w[0] ^ x[0], before, *sum, CARRY);
}

INLINE Words add_bits(Words *sum, Words a, Words b) {
    *sum = LOGIC(*sum, a, b, PARITY);
    return LOGIC(a, b, *sum, CARRY);
}

INLINE Words add_eight(Words *ones, Words *twos, Words *fours, const uint32_t *x, const Words *w) {
    Words carries[2];
    EACH(half, 2) {
        Words first = add_pair(ones, x + 4 * half, w + 4 * half);
        carries[half] = add_bits(twos, first, add_pair(ones, x + 4 * half + 2, w + 4 * half + 2));
    }
    return add_bits(fours, carries[0], carries[1]);
}

#else

/* Two words a and b, as a and a ^ b. In this form two adders take 8 gates, not 10. */
typedef struct {
    Words first, odd;
} Pair;

INLINE Pair add_pairs(Words *sum, Pair a, Pair b) {
    Words middle = *sum ^ a.odd, mixed = a.odd | (a.first ^ *sum);
    *sum = middle ^ b.odd;
    return (Pair){middle ^ mixed, mixed ^ (~b.odd & (b.first ^ middle))};
}

INLINE Words add_eight(Words *ones, Words *twos, Words *fours, const uint32_t *x, const Words *w) {
    Pair carries[2];
    EACH(half, 2) {
        int i = 4 * half;
        carries[half] = add_pairs(ones, (Pair){w[i] ^ x[i], w[i + 1] ^ x[i + 1]},
                                  (Pair){w[i + 2] ^ x[i + 2], w[i + 3] ^ x[i + 3]});
    }
    Pair last = add_pairs(twos, carries[0], carries[1]);
    Words mixed = last.odd | (last.first ^ *fours);
    *fours ^= last.odd;
    return *fours ^ mixed;
}

#endif

INLINE void count_span(const uint32_t *x, const uint32_t *weights, i64 steps, i64 k, i64 end,
                       Words *totals) {
    Words ones[COUNT_ROWS] = {0}, twos[COUNT_ROWS] = {0}, fours[COUNT_ROWS] = {0};
    Words eights[COUNT_ROWS] = {0}, rest[COUNT_ROWS];
    for (; k + 8 <= end; k += 8) {
        Words w[8];
        EACH(i, 8) w[i] = load_words(weights + (k + i) * PANEL);
        EACH(i, 4) w[2 * i + 1] ^= w[2 * i];
        EACH(r, COUNT_ROWS) {
            Words carries = add_eight(&ones[r], &twos[r], &fours[r], x + r * steps + k, w);
            eights[r] += count_bytes(carries);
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
