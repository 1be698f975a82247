// A libcuda.so.1 whose every call fails, with the CUresult in BROKEN_DRIVER_RESULT.
#include <cstdlib>
#include <string>

#include "proto/platform/cuda_driver.h"

#define STRING(name) #name
#define FAIL(name)                                                               \
  extern "C" [[gnu::visibility("default")]] int fail_##name() asm(STRING(name)); \
  int fail_##name() { return std::stoi(secure_getenv("BROKEN_DRIVER_RESULT")); }
COMMD_DRIVER_FUNCTIONS(FAIL)
