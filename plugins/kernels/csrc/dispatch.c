/* The library's two entry points: which instruction sets this CPU runs, and running a job. */
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "jobs.h"

extern const NamedOperation portable_operations[], avx2_operations[], avx512_operations[],
    avx512_vpopcntdq_operations[], neon_operations[];

static const NamedOperation *operations(const char *isa) {
    if (!strcmp(isa, "portable")) return portable_operations;
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C, which older compilers can't ask for. */
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl");
#ifdef EMULATE_VPOPCNTDQ
    int vpopcntdq = avx512;
#else
    int vpopcntdq = avx512 && __builtin_cpu_supports("avx512vpopcntdq");
#endif
    if (avx2 && !strcmp(isa, "avx2")) return avx2_operations;
    if (avx512 && !strcmp(isa, "avx512")) return avx512_operations;
    if (vpopcntdq && !strcmp(isa, "avx512_vpopcntdq")) return avx512_vpopcntdq_operations;
#elif defined(__aarch64__)
    if (!strcmp(isa, "neon")) return neon_operations;
#endif
    return NULL;
}

int shrink_supports(const char *isa) {
#ifdef _OPENMP
    if (!strcmp(isa, "openmp")) return 1;
#endif
    return operations(isa) != NULL;
}

/* Returns 0, 1 if memory ran out, or 2 for an unknown name. OpenMP shares torch's thread pool: a
 * pool of our own would compete with torch's idle threads, which spin. */
int shrink_run(const char *isa, const char *operation, const void *job, int threads) {
    const NamedOperation *found = operations(isa);
    while (found && found->name && strcmp(found->name, operation)) found++;
    if (!found || !found->name) return 2;
#ifdef _OPENMP
    if (threads > 1) {
        int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
        failed |= found->run(job, omp_get_thread_num(), omp_get_num_threads());
        return failed;
    }
#endif
    (void)threads;
    return found->run(job, 0, 1);
}
