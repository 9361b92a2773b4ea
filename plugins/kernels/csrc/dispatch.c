/* The library's two entry points: which instruction sets this CPU runs, and running a job. */
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "jobs.h"

extern const NamedOperation portable_operations[], avx2_operations[], avx512_operations[],
    avx512_vnni_operations[], avx512_vpopcntdq_operations[], neon_operations[],
    neon_dotprod_operations[];

/* The tables in which an instruction set looks for an operation, in order. Unused ones are null. */
enum { MOST_TABLES = 3 };
typedef struct {
    const NamedOperation *of[MOST_TABLES];
} Tables;

#if defined(__aarch64__)
static int has_dot_products(void) {
#if defined(__ARM_FEATURE_DOTPROD)
    return 1;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) >> 20 & 1; /* HWCAP_ASIMDDP */
#else
    return 0;
#endif
}
#endif

static Tables tables(const char *isa) {
    if (!strcmp(isa, "portable")) return (Tables){{portable_operations}};
#if defined(__x86_64__)
    /* Every CPU with AVX2 and FMA has F16C, which older compilers can't ask for. */
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    int avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl");
    int vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    int vpopcntdq = avx512 && __builtin_cpu_supports("avx512vpopcntdq");
    if (avx2 && !strcmp(isa, "avx2")) return (Tables){{avx2_operations}};
    if (avx512 && !strcmp(isa, "avx512")) return (Tables){{avx512_operations}};
    if (vnni && !strcmp(isa, "avx512_vnni"))
        return (Tables){{avx512_vnni_operations, avx512_operations}};
    if (vpopcntdq && !strcmp(isa, "avx512_vpopcntdq"))
        return (Tables){
            {avx512_vpopcntdq_operations, vnni ? avx512_vnni_operations : NULL, avx512_operations}};
#elif defined(__aarch64__)
    if (!strcmp(isa, "neon")) return (Tables){{neon_operations}};
    if (has_dot_products() && !strcmp(isa, "neon_dotprod"))
        return (Tables){{neon_dotprod_operations, neon_operations}};
#endif
    return (Tables){{NULL}};
}

static const NamedOperation *find(const char *isa, const char *operation) {
    Tables searched = tables(isa);
    for (int i = 0; i < MOST_TABLES; i++)
        for (const NamedOperation *at = searched.of[i]; at && at->name; at++)
            if (!strcmp(at->name, operation)) return at;
    return NULL;
}

int shrink_supports(const char *isa) {
#ifdef _OPENMP
    if (!strcmp(isa, "openmp")) return 1;
#endif
    return tables(isa).of[0] != NULL;
}

/* Returns a status. OpenMP shares torch's thread pool: a pool of our own would compete with torch's
 * idle threads, which spin. */
int shrink_run(const char *isa, const char *operation, const void *job, int threads) {
    const NamedOperation *found = find(isa, operation);
    if (!found) return UNKNOWN_NAME;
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
