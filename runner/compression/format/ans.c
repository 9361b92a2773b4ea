/* The two inner loops of the ANS coder. ans.py explains the arguments, and ans_python.py has the
 * same loops in Python. There are no floats here: the tables arrive as integers. */
#include <stddef.h>
#include <stdint.h>

#define PRECISION 24
#define WORD_BITS 32
#define GUESS_BITS 14

/* Push the symbols, last first, and return how many words left the state.
 * `words` has room for `count`. Each symbol must be one that its table has. */
int64_t shrink_ans_encode(const uint32_t *tables, int64_t width, const uint8_t *contexts,
                          const uint8_t *symbols, int64_t count, uint64_t *stored_state,
                          uint32_t *words) {
    uint64_t state = *stored_state;
    int64_t written = 0;
    for (int64_t place = count - 1; place >= 0; place--) {
        const uint32_t *bounds = contexts ? tables + contexts[place] * width : tables;
        uint64_t start = bounds[symbols[place]];
        uint64_t size = bounds[symbols[place] + 1] - start;
        if (state >> (64 - PRECISION) >= size) {
            words[written++] = (uint32_t)state;
            state >>= WORD_BITS;
        }
        state = (state / size << PRECISION) + state % size + start;
    }
    *stored_state = state;
    return written;
}

/* For each table and each value of a slot's top `bits` bits, note the lowest symbol that such a
 * slot can belong to. A search that starts there seldom takes a step. */
static void fill_guesses(const uint32_t *tables, int64_t table_count, int64_t width, int bits,
                         uint8_t *guesses) {
    for (int64_t table = 0; table < table_count; table++) {
        const uint32_t *bounds = tables + table * width;
        int64_t symbol = 0;
        for (uint32_t top = 0; top < 1u << bits; top++) {
            while (symbol < width - 2 && bounds[symbol + 1] <= top << (PRECISION - bits)) symbol++;
            *guesses++ = (uint8_t)symbol;
        }
    }
}

/* Pop `count` symbols, taking words from the end of `words`. Return how many words are left, or -1
 * at a slot that belongs to no symbol. The state and the words may hold anything. */
int64_t shrink_ans_decode(const uint32_t *tables, int64_t table_count, int64_t width,
                          const uint8_t *contexts, uint8_t *symbols, int64_t count,
                          uint64_t *stored_state, const uint32_t *words, int64_t word_count) {
    uint8_t guesses[1 << GUESS_BITS];
    int bits = GUESS_BITS;
    while (table_count << bits > 1 << GUESS_BITS) bits--;
    fill_guesses(tables, table_count, width, bits, guesses);

    uint64_t state = *stored_state;
    for (int64_t place = 0; place < count; place++) {
        size_t table = contexts ? contexts[place] : 0;
        const uint32_t *bounds = tables + table * width;
        uint32_t slot = state & ((1u << PRECISION) - 1);
        if (slot >= bounds[width - 1]) return -1;
        size_t symbol = guesses[(table << bits) + (slot >> (PRECISION - bits))];
        while (bounds[symbol + 1] <= slot) symbol++;
        symbols[place] = (uint8_t)symbol;

        uint32_t start = bounds[symbol];
        state = (state >> PRECISION) * (bounds[symbol + 1] - start) + (slot - start);
        if (state >> WORD_BITS == 0 && word_count > 0) {
            state = state << WORD_BITS | words[--word_count];
        }
    }
    *stored_state = state;
    return word_count;
}
