/* Every operation is written once, on the vectors of vectors.h. Each isa_*.c compiles them all
 * for one instruction set, so the library needs no compiler flags and runs on any CPU. A set that
 * extends another compiles only the family of operations that it speeds up. */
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

#if !defined(ONLY_BINARY) && !defined(ONLY_INT8)
#define EVERYTHING
#endif
#if defined(EVERYTHING) || defined(ONLY_BINARY)
#include "binary.h"
#endif
#if defined(EVERYTHING) || defined(ONLY_INT8)
#include "int8_layers.h"
#endif
#if defined(EVERYTHING)
#include "bit_images.h"
#include "sparse.h"
#include "weight_only.h"
#endif

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

const NamedOperation OPERATIONS[] = {
#if defined(EVERYTHING) || defined(ONLY_BINARY)
    {"binary", binary}, {"stem", stem},
#endif
#if defined(EVERYTHING) || defined(ONLY_INT8)
    {"int8_linear", int8_linear}, {"int8_convolution", int8_convolution},
#endif
#if defined(EVERYTHING)
    {"pack", pack},     {"pool", pool},     {"flatten", flatten},
    {"linear", linear}, {"lookup", lookup}, {"sparse", sparse},
#endif
    {NULL, NULL},
};
