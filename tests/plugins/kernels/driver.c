/* Runs jobs that arrive on stdin, so that the Python tests can reach a build that Python can't
 * load: NEON under qemu, or AddressSanitizer. Every buffer gets an allocation of its exact size.
 *
 * A request is two names of 32 bytes, a thread count and a field count. Each field is -1 and an
 * integer, or a size and that many bytes. The reply is the status, then every buffer. */
#include <stdio.h>
#include <stdlib.h>

#include "jobs.h"

static void receive(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

int main(void) {
    for (;;) {
        char names[2][32];
        i64 threads, count, sizes[64];
        receive(names, sizeof names);
        receive(&threads, 8);
        receive(&count, 8);
        i64 *job = malloc(8 * count);
        for (i64 i = 0; i < count; i++) {
            receive(&sizes[i], 8);
            if (sizes[i] < 0) {
                receive(&job[i], 8);
            } else {
                job[i] = (i64)malloc(sizes[i]);
                receive((void *)job[i], sizes[i]);
            }
        }
        putchar(shrink_run(names[0], names[1], job, threads));
        for (i64 i = 0; i < count; i++) {
            if (sizes[i] < 0) continue;
            fwrite((void *)job[i], 1, sizes[i], stdout);
            free((void *)job[i]);
        }
        free(job);
        fflush(stdout);
    }
}
