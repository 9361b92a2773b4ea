#if defined(__x86_64__)
#define ISA_AVX512
#define TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define OPERATIONS avx512_operations
#include "operations.h"
#endif
