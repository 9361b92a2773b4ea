#if defined(__x86_64__)
#define ISA_AVX2
#define TARGET "avx2,fma,f16c"
#define OPERATIONS avx2_operations
#include "operations.h"
#endif
