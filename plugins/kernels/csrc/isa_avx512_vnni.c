#if defined(__x86_64__)
#define ISA_AVX512
#define ISA_VNNI
#define ONLY_INT8
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#define OPERATIONS avx512_vnni_operations
#include "operations.h"
#endif
