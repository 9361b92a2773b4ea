#if defined(__aarch64__)
#define ISA_NEON
#define ISA_DOTPROD
#define ONLY_INT8
#define OPERATIONS neon_dotprod_operations
#include "operations.h"
#endif
