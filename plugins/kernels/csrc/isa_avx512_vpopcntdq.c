#if defined(__x86_64__)
#define ISA_AVX512
#define ISA_VPOPCNTDQ
#define ONLY_BINARY
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vpopcntdq"
#define OPERATIONS avx512_vpopcntdq_operations
#include "operations.h"
#endif
