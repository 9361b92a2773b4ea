/* Every operation is written once, on the vectors of vectors.h. Each isa_*.c compiles them all
 * for one instruction set, so the library needs no compiler flags and runs on any CPU. */
#include <stdlib.h>
#include <string.h>
#if defined(ISA_NEON)
#include <arm_neon.h>
#elif defined(TARGET)
#include <immintrin.h>
#endif

#include "jobs.h"

#define PRAGMA(text) _Pragma(#text)
#define EXPANDED_PRAGMA(text) PRAGMA(text)
#if defined(TARGET) && defined(__clang__)
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
EXPANDED_PRAGMA(GCC target(TARGET))
#endif

#include "vectors.h"

#include "binary.h"
#include "bit_images.h"
#include "sparse.h"
#include "weight_only.h"

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const NamedOperation OPERATIONS[] = {
    {"binary", binary}, {"stem", stem},       {"pack", pack},
    {"pool", pool},     {"flatten", flatten}, {"linear", linear},
    {"lookup", lookup}, {"sparse", sparse},   {NULL, NULL},
};
