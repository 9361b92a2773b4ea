#if defined(__aarch64__)
#define ISA_NEON
#define OPERATIONS neon_operations
#include "operations.h"
#endif
