#define OPERATIONS portable_operations
#include "operations.h"
