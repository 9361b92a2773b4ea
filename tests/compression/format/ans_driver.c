/* Runs ans.c where ctypes can't load it: under qemu, or with sanitizers. A request is six numbers
 * and then the arrays. Every array gets an allocation of its exact size. */
#include <stdio.h>
#include <stdlib.h>

#include "ans.c"

static void *receive(size_t size) {
    void *data = malloc(size);
    if (fread(data, 1, size, stdin) != size) exit(1);
    return data;
}

int main(void) {
    struct {
        int64_t table_count, width, has_contexts, count;
        int64_t word_count; /* -1 asks to encode */
        uint64_t state;
    } job;
    while (fread(&job, sizeof job, 1, stdin) == 1) {
        int encoding = job.word_count < 0;
        uint32_t *tables = receive(4 * job.table_count * job.width);
        uint8_t *contexts = job.has_contexts ? receive(job.count) : NULL;
        uint8_t *symbols = encoding ? receive(job.count) : calloc(job.count, 1);
        uint32_t *words = encoding ? malloc(4 * job.count) : receive(4 * job.word_count);
        int64_t result =
            encoding ? shrink_ans_encode(tables, job.width, contexts, symbols, job.count,
                                         &job.state, words)
                     : shrink_ans_decode(tables, job.table_count, job.width, contexts, symbols,
                                         job.count, &job.state, words, job.word_count);
        fwrite(&job.state, 8, 1, stdout);
        fwrite(&result, 8, 1, stdout);
        if (encoding) {
            fwrite(words, 4, result, stdout);
        } else {
            fwrite(symbols, 1, job.count, stdout);
        }
        fflush(stdout);
        free(tables);
        free(contexts);
        free(symbols);
        free(words);
    }
    return 0;
}
